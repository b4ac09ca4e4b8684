// Exchanges between ranks through pinned host memory, for cards that have no peer-to-peer access.
//
// Macros: SIZE, the number of ranks; LANES, the threads in the largest grid; SHARED_BYTES and EPOCHS_BYTES,
// what exchange.py allocates for those structs.
//
// A cell is two 8-byte words, each 32 bits of data beside the epoch in which they were written. A word arrives whole,
// so its reader needs no flag and no fence, and every cell has one writer, so there are no atomics.
//
// Each thread is a lane of its own: it moves a cell an epoch, counts its own epochs in device memory, and meets only
// the same lane of other ranks. Epochs alternate between two buffers, and a lane overwrites epoch e only once it has
// seen that every reader is past it.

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

DEV int lane() { return blockIdx.x * blockDim.x + threadIdx.x; }
DEV Cell stamped(uint2 data, u32 epoch) {
  return make_ulonglong2((u64)epoch << 32 | data.x, (u64)epoch << 32 | data.y);
}
DEV uint2 data_of(Cell cell) { return make_uint2(cell.x, cell.y); }
DEV bool reached(Cell cell, u32 epoch) { return int((cell.x >> 32) - epoch) >= 0 && int((cell.y >> 32) - epoch) >= 0; }

// A tensor is `n` 32-bit words, and need not be a whole number of cells.
DEV uint2 read_pair(const u32* x, int i, int n) { return make_uint2(x[i], i + 1 < n ? x[i + 1] : 0); }

DEV void write_pair(u32* x, int i, int n, uint2 pair) {
  x[i] = pair.x;
  if (i + 1 < n) x[i + 1] = pair.y;
}

// Polls a cell, last read as `seen`, until it reaches the epoch. Once this rank has missed a deadline, its later waits
// give up quickly, so that the rest of a graph drains and the host can report the failure.
DEV Cell await(const Cell* cell, Cell seen, u32 epoch, Cell* missed, int deadline_ms) {
  if (reached(seen, epoch)) return seen;
  const u64 start = nanoseconds();
  while (!reached(seen = load_from_host(cell), epoch)) {
    const i64 waited = nanoseconds() - start;
    if (waited > (i64)MILLISECOND && (waited > i64(deadline_ms * MILLISECOND) || load_from_host(missed).x)) {
      store_to_host(missed, make_ulonglong2(1, 1));
      break;
    }
  }
  return seen;
}

// Offers x to all, and calls `take(i, pairs)` with every rank's words i and i + 1. A rank that has written epoch e + 1
// has finished reading e, so the data doubles as the receipts.
template <class Take>
DEV void swap_with_all(Shared* shared, Epochs* epochs, int rank, int deadline_ms, const u32* x, int n, Take take) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  u32 epoch = epochs->to_all[lane()];
  for (int i = 2 * lane(); i < n; i += 2 * LANES) {
    epoch++;
    const auto cell = [&](int of) { return &shared->to_all[of].buffers[epoch % 2][lane()]; };
    const Cell mine = stamped(read_pair(x, i, n), epoch);
    store_to_host(cell(rank), mine);
    Cell seen[SIZE];  // all reads cross the bus together
    UNROLL for (int r = 0; r < SIZE; r++) seen[r] = r == rank ? mine : load_from_host(cell(r));
    uint2 pairs[SIZE];
    UNROLL for (int r = 0; r < SIZE; r++)
      pairs[r] = data_of(await(cell(r), seen[r], epoch, shared->missed + rank, deadline_ms));
    take(i, pairs);
  }
  epochs->to_all[lane()] = epoch;
}

extern "C" __global__ void all_reduce(Shared* shared, Epochs* epochs, int rank, int deadline_ms, u32* x, int n) {
  swap_with_all(shared, epochs, rank, deadline_ms, x, n, [&](int i, const uint2 (&pairs)[SIZE]) {
    float2 sum = make_float2(__uint_as_float(pairs[0].x), __uint_as_float(pairs[0].y));
    UNROLL for (int r = 1; r < SIZE; r++) sum.x += __uint_as_float(pairs[r].x), sum.y += __uint_as_float(pairs[r].y);
    write_pair(x, i, n, make_uint2(__float_as_uint(sum.x), __float_as_uint(sum.y)));
  });
}

extern "C" __global__ void all_gather(Shared* shared, Epochs* epochs, int rank, int deadline_ms, const u32* x, int n,
                                      u32* gathered) {
  swap_with_all(shared, epochs, rank, deadline_ms, x, n, [&](int i, const uint2 (&pairs)[SIZE]) {
    UNROLL for (int r = 0; r < SIZE; r++) write_pair(gathered + (size_t)r * n, i, n, pairs[r]);
  });
}

extern "C" __global__ void send_to(Shared* shared, Epochs* epochs, int rank, int deadline_ms, const u32* x, int n,
                                   int to) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Link& link = shared->links[rank][to];
  const Cell* receipt = link.receipts + lane();
  u32 epoch = epochs->sent[to][lane()];
  for (int i = 2 * lane(); i < n; i += 2 * LANES) {
    epoch++;
    await(receipt, load_from_host(receipt), epoch - 2, shared->missed + rank, deadline_ms);
    store_to_host(&link.outbox.buffers[epoch % 2][lane()], stamped(read_pair(x, i, n), epoch));
  }
  epochs->sent[to][lane()] = epoch;
}

extern "C" __global__ void receive_from(Shared* shared, Epochs* epochs, int rank, int deadline_ms, u32* x, int n,
                                        int source) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Link& link = shared->links[source][rank];
  u32 epoch = epochs->received[source][lane()];
  for (int i = 2 * lane(); i < n; i += 2 * LANES) {
    epoch++;
    const Cell* cell = &link.outbox.buffers[epoch % 2][lane()];
    write_pair(x, i, n, data_of(await(cell, load_from_host(cell), epoch, shared->missed + rank, deadline_ms)));
    store_to_host(link.receipts + lane(), stamped(make_uint2(0, 0), epoch));
  }
  epochs->received[source][lane()] = epoch;
}
