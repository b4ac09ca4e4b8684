// Runs a launch on one CPU thread: block after block, with a fiber for each of a block's threads.
//
// A warp runs as far as it can before the next one starts, and odd blocks run their threads in reverse, so that a
// missing barrier shows. Shared memory starts as 0xff bytes, which are NaN in fp16 and in fp32.

#include "scheduler.h"

#include <link.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

#include <deque>
#include <vector>

namespace emulator {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 256 << 10, SHARED_BYTES = 128 << 10, POISON = 0xff;

uint3 threadIdx, blockIdx, blockDim, gridDim;
bool waited_for_previous_kernel;
alignas(128) unsigned char dynamic_shared_bytes[SHARED_BYTES];

namespace {

struct Copy {
  void* target;
  unsigned char bytes[16];
  int group;
};

struct Thread {
  jmp_buf context;
  bool has_context;  // false until its fiber exists, and again after a failure has left the fiber mid-kernel
  char* stack;
  unsigned mask;  // these three are set while it waits for its warp
  Collective operation;
  void* operands;
  std::vector<Copy> copies;
  int n_groups;
};

struct Warp { unsigned alive, waiting; };

Thread threads[MAX_THREADS];
Warp warps[MAX_THREADS / 32];
std::deque<int> ready;
std::vector<int> at_barrier;
int n_alive;
void (*kernel)(void**);
void** arguments;
jmp_buf block_ended;
char failure[512];

void run_thread();

[[noreturn]] void run_next() {
  if (ready.empty()) {
    if (n_alive) fail("a barrier or a warp operation never completes");
    _longjmp(block_ended, 1);
  }
  Thread& next = threads[threadIdx.x = ready.front()];
  ready.pop_front();
  if (next.has_context) _longjmp(next.context, 1);
  // ucontext makes a system call for each switch, so it only gives birth to a fiber.
  if (!next.stack)
    next.stack = (char*)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  static ucontext_t birth;
  getcontext(&birth);
  birth.uc_stack = {next.stack, 0, size_t(STACK_BYTES - threadIdx.x % 64 * 64)};  // spreads stacks over cache sets
  makecontext(&birth, run_thread, 0);
  setcontext(&birth);
  __builtin_unreachable();
}

void suspend() {
  Thread& self = threads[threadIdx.x];
  self.has_context = true;
  if (!_setjmp(self.context)) run_next();
}

bool reversed() { return (blockIdx.x + blockIdx.y + blockIdx.z) % 2; }

void release_warp_if_complete(int index, unsigned mask) {
  Warp& warp = warps[index];
  const unsigned expected = mask & warp.alive;
  if ((warp.waiting & expected) != expected) return;
  Thread* lanes = threads + 32 * index;
  const Collective operation = lanes[__builtin_ctz(expected)].operation;
  void* operands[32] = {};
  for (int lane = 0; lane < 32; lane++) {
    if (!(expected >> lane & 1)) continue;
    if (lanes[lane].mask != mask) return;  // it is in another operation first
    if (lanes[lane].operation != operation) fail("the lanes of a warp are in different warp operations");
    operands[lane] = lanes[lane].operands;
  }
  operation(operands);
  warp.waiting &= ~expected;
  for (int i = 0; i < 32; i++)
    if (int lane = reversed() ? i : 31 - i; expected >> lane & 1) ready.push_front(32 * index + lane);
}

void release_block_if_complete() {
  if ((int)at_barrier.size() < n_alive) return;
  ready.insert(ready.end(), at_barrier.begin(), at_barrier.end());
  at_barrier.clear();
}

void run_thread() {
  for (;;) {
    kernel(arguments);
    threads[threadIdx.x].copies.clear();
    const int index = threadIdx.x / 32;
    warps[index].alive &= ~(1u << threadIdx.x % 32);
    n_alive--;
    for (int lane = 0; lane < 32 && warps[index].waiting >> lane; lane++)
      if (warps[index].waiting >> lane & 1) release_warp_if_complete(index, threads[32 * index + lane].mask);
    release_block_if_complete();
    suspend();
  }
}

void run_block() {
  n_alive = blockDim.x;
  for (unsigned i = 0; i < blockDim.x; i++) {
    ready.push_back(reversed() ? blockDim.x - 1 - i : i);
    warps[i / 32].alive |= 1u << i % 32;
  }
  if (!_setjmp(block_ended)) run_next();
}

void abandon_block() {
  for (Thread& thread : threads) thread.has_context = false, thread.copies.clear();
  for (Warp& warp : warps) warp = {};
  ready.clear();
  at_barrier.clear();
}

// `__shared__` means `thread_local`, so a kernel's static shared memory is its library's thread-local segment.
struct Segment { char* start; size_t n_bytes; };

Segment segment_around(char* address) {
  Segment segment = {address, 0};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* result) {
        Segment& segment = *(Segment*)result;
        char* start = (char*)library->dlpi_tls_data;
        for (int i = 0; start && i < library->dlpi_phnum; i++) {
          const auto& header = library->dlpi_phdr[i];
          if (header.p_type == PT_TLS && size_t(segment.start - start) < header.p_memsz) {
            segment = {start, header.p_memsz};
            return 1;
          }
        }
        return 0;
      },
      &segment);
  return segment;
}

struct SourceLocation { const char* file; unsigned line; };

[[noreturn]] void fail_at(const SourceLocation* location, const char* what) {
  char reason[400];
  snprintf(reason, sizeof reason, "%s at %s:%u", what, location->file, location->line);
  fail(reason);
}

}  // namespace

void fail(const char* reason) {
  snprintf(failure, sizeof failure, "%s (block %u,%u,%u, thread %u)", reason, blockIdx.x, blockIdx.y, blockIdx.z,
           threadIdx.x);
  _longjmp(block_ended, 1);
}

void join_warp(unsigned mask, Collective operation, void* operands) {
  if (!(mask >> threadIdx.x % 32 & 1)) fail("a lane is missing from its own mask");
  Thread& self = threads[threadIdx.x];
  self.mask = mask, self.operation = operation, self.operands = operands;
  warps[threadIdx.x / 32].waiting |= 1u << threadIdx.x % 32;
  release_warp_if_complete(threadIdx.x / 32, mask);
  suspend();
}

void join_block() {
  at_barrier.push_back(threadIdx.x);
  release_block_if_complete();
  suspend();
}

void let_others_run() {
  if (threadIdx.x % 256 == 0 || ready.size() < 32) sched_yield();
  ready.push_back(threadIdx.x);
  suspend();
}

void start_copy(void* target, const void* source) {
  Thread& self = threads[threadIdx.x];
  self.copies.push_back({target, {}, self.n_groups});
  if (source) memcpy(self.copies.back().bytes, source, 16);
  memset(target, POISON, 16);
}

void commit_copies() { threads[threadIdx.x].n_groups++; }

void wait_copies(int n_pending_groups) {
  Thread& self = threads[threadIdx.x];
  auto copy = self.copies.begin();
  for (; copy != self.copies.end() && copy->group < self.n_groups - n_pending_groups; copy++)
    memcpy(copy->target, copy->bytes, 16);
  self.copies.erase(self.copies.begin(), copy);
}

unsigned long long nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

// The handlers that -fsanitize=alignment,bounds calls.
extern "C" void __ubsan_handle_type_mismatch_v1_abort(const SourceLocation* at) { fail_at(at, "a misaligned access"); }
extern "C" void __ubsan_handle_out_of_bounds_abort(const SourceLocation* at) { fail_at(at, "an index out of bounds"); }

extern "C" size_t static_shared_bytes(char* (*shared_anchor)()) { return segment_around(shared_anchor()).n_bytes - 1; }

// Gives null, or why the launch failed.
extern "C" const char* launch(void (*entry)(void**), char* (*shared_anchor)(), unsigned x, unsigned y, unsigned z,
                              unsigned n_threads, unsigned shared_bytes, void** values) {
  kernel = entry, arguments = values, gridDim = {x, y, z}, blockDim = {n_threads, 1, 1};
  waited_for_previous_kernel = false;
  failure[0] = 0;
  const Segment static_shared = segment_around(shared_anchor());
  constexpr int GUARD_BYTES = 16 << 10;
  unsigned char* guard = (unsigned char*)memset(dynamic_shared_bytes + shared_bytes, POISON, GUARD_BYTES);

  struct sigaction on_fault = {}, before;
  on_fault.sa_handler = [](int) { fail("an access to unmapped memory"); };
  on_fault.sa_flags = SA_NODEFER;
  sigaction(SIGSEGV, &on_fault, &before);
  for (size_t block = 0; block < size_t(x) * y * z && !failure[0]; block++) {
    blockIdx = {unsigned(block % x), unsigned(block / x % y), unsigned(block / x / y)};
    memset(static_shared.start, POISON, static_shared.n_bytes);
    memset(dynamic_shared_bytes, POISON, shared_bytes);
    run_block();
  }
  sigaction(SIGSEGV, &before, nullptr);

  if (failure[0]) return abandon_block(), failure;
  if (guard[0] != POISON || memcmp(guard, guard + 1, GUARD_BYTES - 1))
    return "a write beyond the dynamic shared memory";
  return waited_for_previous_kernel ? nullptr : "no thread called wait_for_previous_kernel()";
}

}  // namespace emulator
