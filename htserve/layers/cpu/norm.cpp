#include "layers/cpu/rows.h"

// x += delta, if there is one; then y = rms(x) * weight. All are [rows, columns].
void rms_norm(Tensor<float, 2> x, Tensor<float, 2> delta, Tensor<float> weight, float eps, Tensor<float, 2> y) {
  const int n = x.shape[1];
  parallel(x.shape[0], n, [&](int row) {
    if (delta)
      for (int c = 0; c < n; c += LANES) store(x[row] + c, load(x[row] + c) + load(delta[row] + c));
    norm_or_copy(x[row], weight, eps, n, y[row]);
  });
}
KERNEL(rms_norm)

// x = (x + rms(delta) * weight) * scale, which is one number or None.
void add_normed(Tensor<float, 2> x, Tensor<float, 2> delta, Tensor<float> weight, float eps, Tensor<float> scale) {
  const int n = x.shape[1];
  parallel(x.shape[0], n, [&](int row) {
    const float factor = inverse_rms(delta[row], n, eps), after = scale ? scale[0] : 1;
    for (int c = 0; c < n; c += LANES)
      store(x[row] + c, (load(x[row] + c) + load(delta[row] + c) * factor * load(&weight[c])) * after);
  });
}
KERNEL(add_normed)
