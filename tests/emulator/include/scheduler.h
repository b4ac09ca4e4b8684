// What a compiled kernel and the scheduler (scheduler.cpp) know of each other.
#pragma once

struct uint3 { unsigned x, y, z; };

#pragma GCC visibility push(default)
namespace emulator {

extern uint3 threadIdx, blockIdx, blockDim, gridDim;
extern bool waited_for_previous_kernel;
extern unsigned char dynamic_shared_bytes[];

// Runs once for a whole warp. It gets each lane's operands, or null for a lane that is not taking part.
using Collective = void (*)(void* const* lanes);

void join_warp(unsigned mask, Collective operation, void* operands);
void join_block();
void let_others_run();
void start_copy(void* target, const void* source);  // a null source gives zeros
void commit_copies();
void wait_copies(int n_pending_groups);
unsigned long long nanoseconds();
[[noreturn]] void fail(const char* reason);

}  // namespace emulator
#pragma GCC visibility pop
