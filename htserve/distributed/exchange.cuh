// The protocol of exchanges through pinned host memory, for cards that have no peer-to-peer access.
//
// Macros: SIZE, the number of ranks; LANES, the threads in the largest grid; SHARED_BYTES and EPOCHS_BYTES,
// what exchange.py allocates for those structs.
//
// A cell is two 8-byte words, each 60 bits of data above the last 4 bits of the epoch in which they were written. A
// word arrives whole, so its reader needs no flag and no fence, and every cell has one writer, so there are no atomics.
// Nothing longer is sure to: NCCL's LL protocol assumes the same 8 bytes, and its LL128 is not for PCIe.
//
// Each thread is a lane of its own: it moves a cell an epoch, counts its own epochs in device memory, and meets only
// the same lane of other ranks. Epochs alternate between two buffers, and a lane overwrites epoch e only once it knows
// that every reader is past it. A lane that a message leaves out counts no epoch. So whatever the sizes of earlier
// messages, a cell is within two epochs of the one awaited, and 4 bits tell them apart.
#pragma once
#include "cuda/prelude.cuh"

typedef ulonglong2 Cell;

struct Outbox { Cell buffers[2][LANES]; };
struct Link {
  Outbox outbox;
  Cell receipts[LANES];  // the receiver's: the last epoch that it has read
};

struct Shared {
  Cell missed[LANES];  // [rank], set once it has given up waiting; the rest keeps the buffers aligned
  Outbox to_all[SIZE];
  Link links[SIZE][SIZE];  // [sender][receiver]
};
static_assert(sizeof(Shared) == SHARED_BYTES);

struct Epochs { u32 to_all[LANES], sent[SIZE][LANES], received[SIZE][LANES]; };
static_assert(sizeof(Epochs) == EPOCHS_BYTES);

constexpr u64 MILLISECOND = 1000000;
constexpr int EPOCH_BITS = 4;

DEV int lane() { return blockIdx.x * blockDim.x + threadIdx.x; }

DEV Cell stamped(Cell data, u32 epoch) {
  const u32 stamp = epoch % (1 << EPOCH_BITS);
  return make_ulonglong2(data.x << EPOCH_BITS | stamp, data.y << EPOCH_BITS | stamp);
}

DEV bool reached(Cell cell, u32 epoch) {  // the top bit of a difference of stamps is its sign
  return !((u32(cell.x) - epoch | u32(cell.y) - epoch) & 1 << (EPOCH_BITS - 1));
}

#define GROUP_PARAMETERS Shared *shared, Epochs *epochs, int rank, int deadline_ms
#define GROUP Group{shared, epochs, rank, deadline_ms}

// The ranks, as one lane of one of them sees them.
struct Group {
  Shared* shared;
  Epochs* epochs;
  int rank, deadline_ms;

  // Polls a cell, last read as `seen`, until it reaches the epoch, and gives its data. Once this rank has missed a
  // deadline, its later waits give up quickly, so that the rest of a graph drains and the host can report the failure.
  DEV Cell await(const Cell* cell, Cell seen, u32 epoch) const {
    if (!reached(seen, epoch)) {
      Cell* missed = shared->missed + rank;
      const u64 start = nanoseconds();
      while (!reached(seen = load_from_host(cell), epoch)) {
        const i64 waited = nanoseconds() - start;
        if (waited > (i64)MILLISECOND && (waited > i64(deadline_ms * MILLISECOND) || load_from_host(missed).x)) {
          store_to_host(missed, make_ulonglong2(1, 1));
          break;
        }
      }
    }
    return make_ulonglong2(seen.x >> EPOCH_BITS, seen.y >> EPOCH_BITS);
  }

  DEV Cell await(const Cell* cell, u32 epoch) const { return await(cell, load_from_host(cell), epoch); }

  // Every rank offers a cell in every epoch, and ends the epoch only once it knows that all have. Whoever has offered
  // e + 1 has finished reading e, so the data doubles as the receipts.
  DEV Cell* offer_of(int r, u32 epoch) const { return &shared->to_all[r].buffers[epoch % 2][lane()]; }
  DEV void offer(Cell data, u32 epoch) const { store_to_host(offer_of(rank, epoch), stamped(data, epoch)); }

  DEV void collect(Cell (&all)[SIZE], Cell mine, u32 epoch) const {
    UNROLL for (int r = 0; r < SIZE; r++)  // all reads cross the bus together
      all[r] = r == rank ? stamped(mine, epoch) : load_from_host(offer_of(r, epoch));
    UNROLL for (int r = 0; r < SIZE; r++) all[r] = await(offer_of(r, epoch), all[r], epoch);
  }
};
