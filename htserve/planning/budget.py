"""What a rank needs on its card beside its two pools."""

import functools
import math
from collections.abc import Sequence
from itertools import chain

from htserve.checkpoint.tiles import tiled_bytes
from htserve.planning import figures
from htserve.planning.layout import lay_out_weights
from htserve.planning.plan import Budget, Part, Plan, RankPlan
from htserve.planning.problem import Problem
from htserve.planning.spill import Spiller
from htserve.planning.splits import Assignment, Split, is_expert
from htserve.specs.caches import kv_row_bytes
from htserve.specs.operator import Product, peak_bytes
from htserve.specs.span import Span
from htserve.specs.tensors import TensorGroup


def buckets(max_running: int) -> tuple[int, ...]:
    return (*(1 << power for power in range((max_running - 1).bit_length())), max_running)


def page_tokens(split: Split) -> int:
    return figures.CONTEXT_PARALLEL_PAGE_TOKENS if split.kv_ratio else figures.PAGE_TOKENS


def logprob_rows(plan: Plan) -> int:
    """How many rows' logits fit at once: a decode step's, or what a prefill pass's temporaries leave to its prompts.

    Ranks that share the head must agree on it, so the tightest decides.
    """
    streams = (plan.pass_chunks + 1) * plan.chunk_tokens * 4 * plan.target.stream_values
    spare = min(map(lendable_bytes, plan.ranks)) - streams
    return max(min(spare // logprob_row_bytes(plan), plan.chunk_tokens), plan.max_decoded_rows)


def logprob_row_bytes(plan: Plan) -> int:
    return (1 + figures.LOGPROBS_COPIES) * 4 * plan.target.n_vocab


def lendable_bytes(rank: RankPlan) -> int:
    """Of the memory for a pass's temporaries, what logprobs and a sketch may use. A decode step's lie with graphs."""
    return rank.budget.activations - figures.PREFILL_SPARE_BYTES // 2


class RankNeeds:
    def __init__(self, problem: Problem, split: Split, assignment: Assignment) -> None:
        self.problem = problem
        self.split = split
        self.assignment = assignment
        self.layout = lay_out_weights(assignment, problem.device, problem.options.gguf_kernels == "twins")
        self.n_blocks = len({(group.model, group.block) for group, _ in assignment if group.block is not None})
        if problem.models.draft and any(group.model == "draft" for group, _ in assignment):
            self.n_blocks += problem.models.draft.n_block_runs(problem.max_window - 1)
        self.tapped_bytes = 4 * len(problem.models.taps) * problem.target.n_embd  # of a token
        vision, n_embd = problem.models.vision, problem.target.n_embd
        self.image_bytes = 4 * vision.n_planes * n_embd if vision else 0  # of a token
        has_tower = any(units and group.kind == "vision" for group, units in assignment)
        self.tower_bytes = vision.peak_bytes(n_embd) if vision and has_tower else 0  # it runs between passes
        self.vocab = next((units for group, units in assignment if group.kind in ("embedding", "head")), Span())
        self.workspace_bytes = self._workspace_bytes() if problem.device == "cuda" else 0
        self.partial_bytes = self._partial_bytes()
        self.token_bytes = self._token_bytes()

    @functools.cached_property
    def spill(self) -> Spiller:
        return Spiller(self.problem.models, self.assignment, self.layout)

    def budget(self, chunk_tokens: int, max_running: int, states_bytes: int) -> Budget:
        """With no KV pool yet."""
        problem, on_gpu = self.problem, self.problem.device == "cuda"
        n_decoded = 0 if problem.target.pooling else max_running * problem.max_rows
        logits = n_decoded * 4 * problem.target.n_vocab
        decode_step = n_decoded * (self.token_bytes + figures.MAX_ATTENTION_SPLITS * self.partial_bytes) + logits
        decode_step += logits * (problem.drafting.topk > 1)  # the drafts' logits are kept and copied, to find leaves
        stream_bytes = 4 * problem.target.stream_values + self.tapped_bytes
        waiting = (problem.pass_chunks - 1) * stream_bytes  # the streams of a pass's other chunks
        images = problem.pass_chunks * self.image_bytes
        prefill = max(chunk_tokens * (self.token_bytes + waiting + images), self.tower_bytes)
        prefill += figures.PREFILL_SPARE_BYTES
        activations = max(prefill, decode_step + figures.LOGPROBS_COPIES * logits)
        n_graphs = len(buckets(max_running)) * len(problem.drafting.depths) if n_decoded else 0
        graphs = n_graphs * self.n_blocks * figures.GRAPH_BYTES_PER_LAYER + decode_step if on_gpu else 0
        return Budget(
            weights=self.layout.n_bytes,
            workspace=self.workspace_bytes,
            activations=activations,
            graphs=graphs,
            tables=max_running * self._request_bytes(),
            states=states_bytes,
            kv=0,
            reserve=self._reserve_bytes(activations + graphs),
        )

    def _reserve_bytes(self, transient_bytes: int) -> int:
        if self.problem.options.rank_auto_reserve_mib is not None:
            return self.problem.options.rank_auto_reserve_mib * figures.MIB
        process_bytes = figures.CPU_PROCESS_BYTES
        if self.problem.device == "cuda":
            process_bytes = figures.CUDA_CONTEXT_BYTES
            if len(self.split.cards) > 1:
                process_bytes += figures.NCCL_BYTES + figures.NCCL_SENDING_BYTES * self.split.pipeline_parallel
        return process_bytes + int(figures.ALLOCATOR_SLACK * transient_bytes)

    def _request_bytes(self) -> int:
        context = self.problem.wanted_context
        n_words = context + math.ceil(context / page_tokens(self.split))
        n_sampled = 0 if self.problem.target.pooling else len(self.vocab)
        sampling_bytes = figures.REQUEST_BYTES_PER_VOCAB_ROW * n_sampled
        return 4 * n_words + sampling_bytes + self._leaves_bytes + figures.REQUEST_SPARE_BYTES

    @functools.cached_property
    def _leaves_bytes(self) -> int:
        """Of a request's tree. A leaf keeps a row for each KV head, and what one more draft adds to a state."""
        n_leaves, n_bytes = self.problem.max_rows - self.problem.max_window, 0
        for group, units in self.assignment if n_leaves else ():
            if operator := group.operator:
                kv = operator.cache(group.all_units if self.split.kv_ratio else units, 1)
                n_bytes += len(kv.kv_heads) * kv_row_bytes(kv.row_values, self.problem.options.kv_cache_dtype)
                n_bytes += operator.cache(units, 2).state_bytes - operator.cache(units, 1).state_bytes
        return n_leaves * n_bytes

    def _workspace_bytes(self) -> int:
        """Stacks of experts or heads are multiplied straight from their tiles, and so is the vocabulary.

        That has room all the same, for the slices of a large batch, unless the room would be taken from the weights.
        """
        sizes = {
            name: [tiled_bytes("F16", part.n_rows, part.n_columns) for part in parts if not part.stack]
            for name, parts in self.layout.matrices.items()
        }
        n_bytes = min(max(chain(*sizes.values()), default=0), figures.MAX_WORKSPACE_BYTES)
        if self.problem.spills != "layers":
            return n_bytes
        groups = [group for group, _ in self.assignment if group.kind not in ("embedding", "head")]
        return min(n_bytes, max(sum(sizes.get(name, ())) for group in groups for name in group.matrices))

    def _token_bytes(self) -> int:
        """What one token of a prefill pass has alive at its peak."""
        widest, n_partials = 0, 1
        n_senders = len(self.split.cards) if self.split.dp_attention else 1  # whose rows its experts take
        for group, units in self.assignment:
            if group.operator:
                n_partials = max(n_partials, group.operator.n_partials)
            if units and group.kind in ("sharded", "replicated"):
                products = [_product(self.layout.matrices[name], group) for name in group.matrices]
                n_bytes = group.operator.token_bytes(products) if group.operator else peak_bytes(products)
                widest = max(widest, n_bytes * (n_senders if is_expert(group) else 1))
        if self.split.kv_ratio:  # every rank's is gathered
            n_partials += len(self.split.cards)
        n_embd = self.problem.target.n_embd
        if self.split.dp_attention:
            widest += 4 * figures.DISPATCH_COPIES * n_senders * n_embd
        in_a_block = widest + 4 * figures.RESIDUAL_COPIES * n_embd + n_partials * self.partial_bytes
        layer_inputs = 4 * 2 * self.problem.target.n_layer_inputs  # they are the sum of two such
        taps = figures.TAP_COPIES * self.tapped_bytes
        return max(in_a_block, 4 * figures.MTP_RESIDUAL_COPIES * n_embd) + layer_inputs + taps

    def _partial_bytes(self) -> int:
        """A context-parallel rank attends with all heads."""
        return max(
            group.operator.partial_bytes(group.all_units if self.split.kv_ratio else units)
            for group, units in self.assignment
            if group.operator
        )


def _product(parts: Sequence[Part], group: TensorGroup) -> Product:
    """A token goes through every matrix of a stack of heads. Its experts are counted by their operator."""
    n_matrices = len(parts[0].stack) if parts[0].stack and group.active_share == 1 else 1
    return Product(n_matrices * parts[0].n_columns, n_matrices * sum(part.n_rows for part in parts))
