"""Every figure that planning takes on trust: sizes that only a running rank can measure, defaults, and speeds."""

from typing import NamedTuple

from htserve.planning.plan import Device

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

# Memory beside the weights and the caches

# On an H100 a rank took 750 MiB beside its budget: 1,030 in a tensor split, and up to 1,250 as a stage.
CUDA_CONTEXT_BYTES = 896 * MIB  # with cuBLAS, the kernels and torch's small blocks
NCCL_BYTES, NCCL_SENDING_BYTES = 208 * MIB, 272 * MIB  # only stages send from one rank to another
CPU_PROCESS_BYTES = 384 * MIB
DESKTOP_HEADROOM_BYTES = GIB  # Wayland's programs, and sometimes its compositor, crash on a full card
WSL_HEADROOM_BYTES = 2 * GIB  # there, allocations are reported to fail or to spill with about this much shown free
ALLOCATOR_SLACK = 0.1  # of the activations and graphs
MAX_WORKSPACE_BYTES = 192 * MIB
GRAPH_BYTES_PER_LAYER = 96 * KIB  # for each bucket and draft depth
RESIDUAL_COPIES = 4  # fp32 rows of n_embd that a prefill token has alive in a block
MTP_RESIDUAL_COPIES = 9  # and while the MTP layer joins it with its embedding
DISPATCH_COPIES = 3  # of each rank's row: gathered, as the experts' input, and their sum; counted, not measured
TAP_COPIES = 3  # as the blocks left them, side by side, and normed
LOGPROBS_COPIES = 3  # of the logits, while logprobs are worked out
MAX_ATTENTION_SPLITS = 32  # each leaves a partial result for every decoded position
PREFILL_SPARE_BYTES = 96 * MIB  # cuBLAS's workspace, and the attention splits of a short chunk
GDN_SCRATCH_BYTES = 32 * MIB  # of that, where a layer has a recurrence instead of attention
REQUEST_BYTES_PER_VOCAB_ROW = 8  # a penalty count and a bias
REQUEST_SPARE_BYTES = 4 * KIB

# Pools

PAGE_TOKENS = 64
CONTEXT_PARALLEL_PAGE_TOKENS = 256
STAGE_CHUNK_TOKENS = 1024  # stages overlap sooner, and a chunk crosses several slow cards well within the deadlines
MIN_CONTEXT = 1024  # a plan with room for less is refused, unless the user asked for so little
FIRST_CONTEXT = 12_288  # up to here, context comes before any comfort and before the MTP layer
CPU_CONTEXT = 8192
MAX_CONTEXTS: dict[Device, int] = {"cuda": 8, "cpu": 2}  # the KV pool stops growing at this many whole contexts
# A model with pooling should leave room for a chat model beside it. Its inputs are short, so many share a pass.
POOLING_CONTEXT, POOLING_TOKENS, POOLING_CROWD = 8192, 16_384, 16

RING_POOL_BYTES, LEAST_RING_SLOTS = 3584 * MIB, 4  # a preset's slots are cut down until their rings fit, but no further


class PoolPreset(NamedTuple):
    chunk_tokens: int
    max_running: int
    n_saved_states: int
    enough_tokens: int


# A plan takes the first preset that leaves room for the context, and for its `enough_tokens` or this share of what the
# last would.
TOLERATED_ROOM = 0.8
CEILING = 1.25  # of a preset's `enough_tokens`: where the context stops under the presets after it
POOL_PRESETS: dict[Device, tuple[PoolPreset, ...]] = {
    "cuda": (
        PoolPreset(4096, 8, 24, 262_144),
        PoolPreset(4096, 8, 12, 131_072),
        PoolPreset(2048, 8, 8, 65_536),
        PoolPreset(2048, 8, 4, 49_152),
        PoolPreset(2048, 4, 4, 32_768),
        PoolPreset(1024, 2, 4, 16_384),
        PoolPreset(512, 1, 4, 4096),
        PoolPreset(256, 1, 1, 0),
    ),
    "cpu": (PoolPreset(256, 4, 8, 16_384), PoolPreset(256, 2, 4, 4096), PoolPreset(256, 1, 1, 0)),
}

# Offload

SPARSE_CONTEXT, DENSE_CONTEXT = 32_768, 16_384  # weights are spilled to reach this much, unless the user asks otherwise
# What a pool takes is taken from the weights. Small chunks cost little, since several share a layer's copy.
SPARSE_PRESET, DENSE_PRESET = PoolPreset(1024, 4, 4, 0), PoolPreset(1024, 2, 3, 0)
PASS_CHUNKS = 8
FRONT_RAM_BYTES, RANK_RAM_BYTES = 768 * MIB, 1792 * MIB  # what the processes need beside the pinned weights
SLEEPER_RAM_SHARE = 0.5  # of what is available, for its cache; whatever the cards are freed for needs some too
STANDBY_RAM_BYTES = 384 * MIB  # of a process that has only imported torch, beside the libraries that it shares
AMPLE_CACHED_SHARE = 0.75  # no more experts are offloaded than leave the cache this share of them
# The share of experts cached, and the hit rate of an LRU cache on Qwen3.6-35B-A3B over mixed text, as published in
# github.com/dsc-chiba-u/uma-moe (results/locality).
HIT_RATES = ((0.0, 0.0), (0.05, 0.46), (0.10, 0.62), (0.25, 0.82), (0.50, 0.946), (0.75, 0.989), (1.0, 1.0))

# A CPU stage

CPU_STAGE_GAIN = 1.25  # it takes the cores and rounds in its own way, so streaming must be this much slower for a turn
FAST_LINK = 45e9  # as fast as a desktop's RAM. From here on a stage is not weighed.
HANDOVER_SECONDS = 100e-6  # of a matrix, from the card to the CPU and back: assumed, not measured
RETILING_SHARE = 1 / 16  # of a card's bandwidth, at which it turns panels into tiles: counted, not measured
# For a CPU that has not been measured. RAM is two channels of DDR4-3200. The others are bytes of Q4_K a second on one
# core of an AMD EPYC 7002 with AVX2: for one row, and for each further row.
USUAL_CORES, RAM_BANDWIDTH = 8, 40e9
CORE_BANDWIDTH, CORE_ROW_BANDWIDTH = 14e9, 28e9

# Automatic splits

USEFUL_CONTEXT = 32_768  # a slower split is preferred to one that holds less
SHARE_CONTEXT = 65_536  # a card's share is capped so that its part of this much KV fits
SHARE_STATES = 16  # and of this many recurrent states
SHARE_OVERHEAD_BYTES = 1408 * MIB  # beside the reserve, the workspace and passes, which do not follow the share
KEPT_CONTEXT = 0.5  # of the idle cards' context: their split is given up only to keep this much, or a useful one
TURN_PROMPT_TOKENS, TURN_REPLY_TOKENS = 2000, 500  # splits are compared by the time of such a turn
GAIN_PER_CARD = 1.05  # what one more card must bring
ROOMIER_TRADES = ((1.15, 1.5), (1.32, 2.25))  # a split may take this much longer if it has this much more context

# The cost model

BANDWIDTH_REACHED = 0.8
FLOPS_PER_BYTE = 70  # prefill's fp16 rate over a card's bandwidth: NVML reports only the second
SUBLAYER_SECONDS = 12e-6  # its launches and small kernels
EXCHANGE_SECONDS = 6e-6  # the latency of a decode step's sum, for each rank after the first
DRAFT_ACCEPTANCE = 0.75  # of a draft model; n-grams pay only where the text repeats itself
DRAFT_SHARE = 0.04  # of a plain step, for each token that a draft model drafts
DRAFT_EXCHANGES = 4  # in a tensor split: its embedding, its two sublayers and its choice
EXPERT_IMBALANCE = 1.3  # a token's experts fall unevenly on the ranks
ESTIMATED_PROMPT_TOKENS = 4096  # over which an offloaded model's prefill spreads its copies
STAGE_IDLE = 0.2  # of a prefill, for each stage after the first


def server_ram_bytes(n_ranks: int) -> int:
    return FRONT_RAM_BYTES + n_ranks * RANK_RAM_BYTES
