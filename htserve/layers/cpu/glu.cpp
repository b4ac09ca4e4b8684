#include "cpu/kernel.h"

// All are [rows, columns].
template <class Unit> void gate_rows(Tensor<float, 2> gate, Tensor<float, 2> up, Tensor<float, 2> y, Unit unit) {
  constexpr int RUN = 2048;
  const int n_columns = y.shape[1], n_runs = ceil_div(n_columns, RUN);
  parallel(y.shape[0] * n_runs, 4 * min(RUN, n_columns), [&](int task) {
    const int row = task / n_runs, first = task % n_runs * RUN;
    for (int c = first, n; n = n_columns - c, c < min(first + RUN, n_columns); c += LANES)
      store(y[row] + c, unit(load(gate[row] + c, n), load(up[row] + c, n)), n);
  });
}

void swiglu(Tensor<float, 2> gate, Tensor<float, 2> up, Tensor<float, 2> y) {
  gate_rows(gate, up, y, [](Floats gate, Floats up) INLINED { return silu(gate) * up; });
}
KERNEL(swiglu)

void geglu(Tensor<float, 2> gate, Tensor<float, 2> up, Tensor<float, 2> y) {
  gate_rows(gate, up, y, [](Floats gate, Floats up) INLINED {  // (1 + tanh(x)) / 2 is sigmoid(2 x)
    return gate * sigmoid(1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
  });
}
KERNEL(geglu)

void clamped_swiglu(Tensor<float, 2> gate, Tensor<float, 2> up, Tensor<float, 2> y) {
  gate_rows(gate, up, y, [](Floats gate, Floats up) INLINED {
    return silu(1.702f * min(gate, Floats(7))) / 1.702f * (min(max(up, Floats(-7)), Floats(7)) + 1);
  });
}
KERNEL(clamped_swiglu)
