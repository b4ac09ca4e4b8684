// Follows a kernel's source, and exports the kernel named by EMULATED_KERNEL in the form that the scheduler calls.
#pragma once

namespace emulator {

// The letters of htserve.cuda.kernel.Function.check.
template <class T> constexpr char letter = sizeof(T) == 4 ? 'i' : sizeof(T) == 8 ? 'q' : '?';
template <class T> constexpr char letter<T*> = 'P';
template <> constexpr char letter<float> = 'f';
template <> constexpr char letter<double> = 'd';

template <class... Parameters> const char* signature_of(void (*)(Parameters...)) {
  static const char letters[] = {letter<Parameters>..., 0};
  return letters;
}

template <class... Parameters> void call(void (*kernel)(Parameters...), void** values) {
  struct InOrder {  // braces evaluate from left to right
    InOrder(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
  };
  InOrder{kernel, *(Parameters*)*values++...};
}

}  // namespace emulator

#pragma GCC visibility push(default)
extern "C" void emulated_entry(void** values) { emulator::call(EMULATED_KERNEL, values); }
extern "C" const char* emulated_signature() { return emulator::signature_of(EMULATED_KERNEL); }
extern "C" char* emulated_shared_anchor() {
  __shared__ char anchor;
  return &anchor;
}
#pragma GCC visibility pop
