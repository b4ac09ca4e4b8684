// Makes the input of a product on the CPU.
#include "cpu/kernel.h"

// A card's tiled fp16 activations -> fp32 rows, as activations.cuh lays them out and `Activations.to_float` reads them.
// `mean_unit` is what a count of `squares` adds to the mean square.
void untile(Tensor<u16, 2> x, float scale, Tensor<i64> squares, float mean_unit, float eps, Tensor<float, 2> rows) {
  parallel(rows.shape[0], rows.shape[1], [&](int token) {
    const float factor = squares ? scale / __builtin_sqrtf(squares[token] * mean_unit + eps) : scale;
    const u16* own = x[token & ~7] + (token & 7) * 32;
    for (int c = 0; c < rows.shape[1]; c += LANES) {
      const u16* run = own + (c & ~255) * 8 + (c & 56) * 32 + (c & 192) / 8;
      Halves halves;
      halves.lo = load<Vector<u16, 8>>(run), halves.hi = load<Vector<u16, 8>>(run + 256);
      store(rows[token] + c, widen(halves) * factor);
    }
  });
}
KERNEL(untile)

void clear(Tensor<float, 2> rows) {
  for (int token = 0; token < rows.shape[0]; token++) __builtin_memset(rows[token], 0, 4 * rows.shape[1]);
}
KERNEL(clear)
