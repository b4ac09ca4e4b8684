// A program for QEMU, with no libc. It reads one panel and some tokens, and writes their products.
#include "layers/quantization/gguf/panels/format.cpp"
#include "layers/quantization/gguf/panels/matmul.h"

constexpr int N_GROUPS = COLUMNS_READ / GROUP, N_TOKENS = 3;

static void system_call(long number, long first, void* second = nullptr, long third = 0) {
  register long x8 asm("x8") = number, x0 asm("x0") = first, x1 asm("x1") = long(second), x2 asm("x2") = third;
  asm volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
}

extern "C" void* memcpy(void* to, const void* from, u64 n) {
  while (n--) static_cast<volatile u8*>(to)[n] = static_cast<const u8*>(from)[n];
  return to;
}

static void arrange(const float* x, QuantizedGroup& group) { group = quantize(load(x), load(x + LANES)); }
static void arrange(const float* x, FloatGroup& group) { group = load<FloatGroup>(x); }

extern "C" void _start() {
  constexpr int READ = 63, WRITE = 64, EXIT = 93;
  static u8 panel[N_GROUPS / BLOCK_GROUPS * BLOCK_BYTES];
  static float x[N_TOKENS][N_GROUPS][GROUP];
  static Group::Input together[N_GROUPS][N_TOKENS], alone[N_GROUPS];
  static Floats sums[N_TOKENS + 1];
  system_call(READ, 0, panel, sizeof panel), system_call(READ, 0, x, sizeof x);
  for (int group = 0; group < N_GROUPS; group++) {
    for (int t = 0; t < N_TOKENS; t++) arrange(x[t][group], together[group][t]);
    arrange(x[0][group], alone[group]);
  }
  format.multiply(panel, 1, N_GROUPS, together, N_TOKENS, sums);
  format.multiply(panel, 1, N_GROUPS, alone, 1, sums + N_TOKENS);
  system_call(WRITE, 1, sums, sizeof sums), system_call(EXIT, 0);
}
