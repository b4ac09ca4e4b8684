"""Sorts a file's tensors into groups, under the names that the layers look up, and checks every shape.

A fused tensor yields the same sources as separate ones, with other rows, so nothing later sees the file's layout.
"""

import math
from collections.abc import Iterator, Sequence

from htserve.checkpoint import Checkpoint, TensorInfo
from htserve.checkpoint.blocks import BLOCKS
from htserve.checkpoint.tiles import TILE_COLUMNS
from htserve.errors import UserError
from htserve.planning.architectures import ARCHITECTURES, LANES
from htserve.planning.config import GdnConfig, LatentConfig, ModelConfig, MoeConfig
from htserve.planning.groups import Cut, Kind, Source, TensorGroup, UnitSlice
from htserve.planning.hyperparameters import Hyperparameters
from htserve.planning.plan import Span
from htserve.planning.rope import FACTORS_TENSOR

VOCAB_STEP = 32  # the tokens in one word of a grammar's mask
MIN_FFN_TILES = 8  # an FFN with fewer is cut inside tiles, where its type allows: padding costs less than imbalance


def read_groups(checkpoint: Checkpoint, config: ModelConfig, with_mtp: bool) -> list[TensorGroup]:
    """The groups in the order of the forward pass, the MTP layer's last."""
    if config.has_mtp and "blk.0.attn_norm.weight" not in checkpoint.tensors:
        raise UserError(f"{checkpoint.files[0]} holds only an MTP layer. Put it beside its model, and name the model.")
    top = _Reader(checkpoint, config, None)
    head = "output" if top.has("output.weight") else "token_embd"
    groups = [top.vocabulary("embedding", "token_embd", "token_embd")]
    for index in range(config.n_layers):
        groups += _Reader(checkpoint, config, index).block()
    groups += [top.copies(output_norm=config.n_embd), top.vocabulary("head", "output", head)]
    if with_mtp:
        groups += _Reader(checkpoint, config, config.n_layers).mtp_block()

    known = {FACTORS_TENSOR, *(name for group in groups for name in group.tensors)}
    n_blocks = max(top.keys.count("block_count"), config.n_layers + config.has_mtp)
    unloaded = tuple(f"blk.{index}." for index in range(config.n_layers + with_mtp, n_blocks))
    for name in checkpoint.tensors:
        if name not in known and not name.startswith(unloaded):
            raise top.keys.unsupported(f"the tensor {name!r}")
    return groups


class _Reader:
    """Reads the tensors of one block, or those outside the blocks. Names are given without the block's prefix."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, index: int | None) -> None:
        self.tensors = checkpoint.tensors
        self.keys = Hyperparameters(checkpoint.metadata)
        self.config = config
        self.architecture = ARCHITECTURES[config.architecture]
        self.n_embd = config.n_embd
        self.index = index
        self.prefix = "" if index is None else f"blk.{index}."

    def block(self) -> Iterator[TensorGroup]:
        config = self.config
        yield self.copies(attn_norm=self.n_embd, **{self.architecture.ffn_norm: self.n_embd})
        if config.gdn and self.index in config.recurrent_layers:
            yield from self.gdn(config.gdn)
        elif config.latent:
            yield from self.latent_attention(config.latent)
        else:
            yield from self.attention()
        if config.moe and not self.has("ffn_down.weight"):
            yield from self.experts(config.moe)
        else:
            yield self.ffn("")

    def mtp_block(self) -> Iterator[TensorGroup]:
        norms = ["nextn.enorm", "nextn.hnorm"]
        if self.has("nextn.shared_head_norm.weight"):
            norms.append("nextn.shared_head_norm")
        yield self.copies(**dict.fromkeys(norms, self.n_embd))
        yield self.group("copy", 1, 1, {"nextn.eh_proj": [self.whole("nextn.eh_proj", self.n_embd, 2 * self.n_embd)]})
        yield from self.block()
        if self.has("nextn.embed_tokens.weight"):
            yield self.vocabulary("embedding", "nextn.embed_tokens", "nextn.embed_tokens")
        if self.has("nextn.shared_head_head.weight"):
            yield self.vocabulary("head", "nextn.shared_head_head", "nextn.shared_head_head")

    def vocabulary(self, kind: Kind, name: str, tensor: str) -> TensorGroup:
        n_vocab = self.config.n_vocab
        return self.group(kind, n_vocab, VOCAB_STEP, {name: [self.by_rows(tensor, n_vocab, 1, self.n_embd)]})

    def attention(self) -> Iterator[TensorGroup]:
        """A unit is a KV head with its query heads."""
        attention = self.config.attention
        n_units, dim = attention.n_kv_heads, attention.head_dim
        queries = attention.n_heads // n_units * dim
        cuts = {
            "attn_q": [UnitSlice(queries * (1 + attention.gated))],
            "attn_k": [UnitSlice(dim)],
            "attn_v": [UnitSlice(dim)],
        }
        qkv = self.fusable("attn_qkv", cuts, n_units, ".weight", self.n_embd)
        biases = {}
        if self.architecture.qkv_bias and (self.has("attn_q.bias") or self.has("attn_qkv.bias")):
            biases = self.fusable("attn_qkv", cuts, n_units, ".bias")
        output = self.by_columns("attn_output", n_units, queries)
        matrices = {"attn_qkv": list(qkv.values()), "attn_output": [output]}
        yield self.group("attention", n_units, _step(output, queries), matrices, biases)
        if self.architecture.qk_norm:
            yield self.copies(attn_q_norm=dim, attn_k_norm=dim)

    def latent_attention(self, latent: LatentConfig) -> Iterator[TensorGroup]:
        """A unit is a query head. Every rank that has one computes the whole latent."""
        n_heads, query_dim = self.config.attention.n_heads, latent.nope_dim + latent.rope_dim
        compress = self.whole("attn_kv_a_mqa", latent.kv_rank + latent.rope_dim, self.n_embd)
        if latent.q_rank:
            matrices = {
                "attn_a": [self.whole("attn_q_a", latent.q_rank, self.n_embd), compress],
                "attn_q_b": [self.by_rows("attn_q_b", n_heads, query_dim, latent.q_rank)],
            }
            yield self.copies(attn_q_a_norm=latent.q_rank)
        else:
            matrices = {"attn_a": [self.by_rows("attn_q", n_heads, query_dim, self.n_embd), compress]}
        if self.has("attn_k_b.weight"):
            matrices["attn_k_b"] = [self.stack("attn_k_b", n_heads, latent.kv_rank, latent.nope_dim)]
            matrices["attn_v_b"] = [self.stack("attn_v_b", n_heads, latent.value_dim, latent.kv_rank)]
        else:
            width = latent.nope_dim + latent.value_dim
            matrices["attn_kv_b"] = [self.by_rows("attn_kv_b", n_heads, width, latent.kv_rank)]
        output = self.by_columns("attn_output", n_heads, latent.value_dim)
        yield self.group("attention", n_heads, _step(output, latent.value_dim), matrices | {"attn_output": [output]})
        yield self.copies(attn_kv_a_norm=latent.kv_rank)

    def gdn(self, gdn: GdnConfig) -> Iterator[TensorGroup]:
        """A unit is a key head. Value head j belongs to key head j % n_key_heads, so the values lie in R runs."""
        n_units, dim = gdn.n_key_heads, gdn.head_dim
        n_runs = gdn.n_value_heads // n_units
        mixed, values, scalars = (
            [UnitSlice(width, run * n_units * width) for run in range(count)]
            for count, width in ((2 + n_runs, dim), (n_runs, dim), (n_runs, 1))
        )
        inputs = {
            **self.fusable("attn_qkv_gate", {"attn_qkv": mixed, "attn_gate": values}, n_units, ".weight", self.n_embd),
            **self.fusable(
                "ssm_beta_alpha", {"ssm_beta": scalars, "ssm_alpha": scalars}, n_units, ".weight", self.n_embd
            ),
        }
        tensor = self.tensor("ssm_out.weight", self.n_embd, gdn.n_value_heads * dim)
        output = Source(tensor, _all(self.n_embd), tuple(values))
        vectors = {
            "ssm_conv1d.weight": self.cut("ssm_conv1d.weight", mixed, n_units, gdn.n_taps),
            "ssm_a": self.cut("ssm_a", scalars, n_units),
            "ssm_dt.bias": self.cut("ssm_dt.bias", scalars, n_units),
        }
        step = _step(output, dim)
        if n_units % step:  # a quant block straddles two runs
            step = n_units
        yield self.group("gdn", n_units, step, {"ssm_in": list(inputs.values()), "ssm_out": [output]}, vectors)
        yield self.copies(ssm_norm=dim)

    def ffn(self, suffix: str) -> TensorGroup:
        """A unit is one column of the down projection."""
        width = self.ffn_width(f"ffn_down{suffix}")
        down = self.by_columns(f"ffn_down{suffix}", width, 1)
        gate_up = [self.by_rows(f"ffn_{part}{suffix}", width, 1, self.n_embd) for part in ("gate", "up")]
        step = TILE_COLUMNS if width >= MIN_FFN_TILES * TILE_COLUMNS else max(LANES, _step(down, 1))
        return self.group("ffn", width, step, {f"ffn_gate_up{suffix}": gate_up, f"ffn_down{suffix}": [down]})

    def experts(self, moe: MoeConfig) -> Iterator[TensorGroup]:
        n_experts, width, shared = moe.n_experts, self.ffn_width("ffn_down_exps"), self.architecture.shared_expert
        router, vectors = [self.whole("ffn_gate_inp", n_experts, self.n_embd)], {}
        if self.architecture.latent and self.has("exp_probs_b.bias"):
            vectors["exp_probs_b.bias"] = self.vector("exp_probs_b.bias", n_experts)
        if shared == "gated":
            router.append(self.one_row("ffn_gate_inp_shexp.weight"))
        yield self.group("copy", 1, 1, {"ffn_gate_inp": router}, vectors)

        if self.has("ffn_gate_up_exps.weight"):
            fused = self.tensor("ffn_gate_up_exps.weight", n_experts, 2 * width, self.n_embd)
            gate_up = [Source(fused, (Span(start, start + width),), _all(self.n_embd), True) for start in (0, width)]
        else:
            gate_up = [self.stack(f"ffn_{part}_exps", n_experts, width, self.n_embd) for part in ("gate", "up")]
        down = self.stack("ffn_down_exps", n_experts, self.n_embd, width)
        yield self.group("experts", n_experts, 1, {"ffn_gate_up_exps": gate_up, "ffn_down_exps": [down]})
        if shared == "gated" or (shared == "plain" and self.keys.count("expert_shared_count", 0, least=0)):
            yield self.ffn("_shexp")

    def ffn_width(self, down: str) -> int:
        width = self.find(f"{down}.weight").shape[-1]
        if width % LANES:
            raise self.keys.unsupported(f"an FFN of width {width}, which is no multiple of {LANES}")
        return width

    def copies(self, **norms: int) -> TensorGroup:
        vectors = {f"{name}.weight": self.vector(f"{name}.weight", size) for name, size in norms.items()}
        return self.group("copy", 1, 1, {}, vectors)

    def group(
        self,
        kind: Kind,
        n_units: int,
        step: int,
        matrices: dict[str, list[Source]],
        vectors: dict[str, Source] | None = None,
    ) -> TensorGroup:
        named_matrices = {self.prefix + name: tuple(sources) for name, sources in matrices.items()}
        named_vectors = {self.prefix + name: source for name, source in (vectors or {}).items()}
        return TensorGroup(kind, self.index, n_units, step, named_matrices, named_vectors)

    def fusable(
        self, fused: str, cuts: dict[str, list[UnitSlice]], n_units: int, suffix: str, *n_columns: int
    ) -> dict[str, Source]:
        """Tensors that the file holds apart, or one after another in the rows of `fused`."""
        if not self.has(fused + suffix):
            return {name + suffix: self.cut(name + suffix, runs, n_units, *n_columns) for name, runs in cuts.items()}
        tensor = self.tensor(fused + suffix, sum(_extent(runs, n_units) for runs in cuts.values()), *n_columns)
        sources, first_row = {}, 0
        for name, runs in cuts.items():
            rows = tuple(UnitSlice(run.width, first_row + run.start) for run in runs)
            sources[name + suffix] = Source(tensor, rows, _all(*n_columns))
            first_row += _extent(runs, n_units)
        return sources

    def cut(self, name: str, rows: Sequence[UnitSlice], n_units: int, *n_columns: int) -> Source:
        return Source(self.tensor(name, _extent(rows, n_units), *n_columns), tuple(rows), _all(*n_columns))

    def by_rows(self, name: str, n_units: int, width: int, n_columns: int) -> Source:
        return self.cut(f"{name}.weight", [UnitSlice(width)], n_units, n_columns)

    def by_columns(self, name: str, n_units: int, width: int) -> Source:
        return Source(
            self.tensor(f"{name}.weight", self.n_embd, n_units * width), _all(self.n_embd), (UnitSlice(width),)
        )

    def whole(self, name: str, n_rows: int, n_columns: int) -> Source:
        return Source(self.tensor(f"{name}.weight", n_rows, n_columns), _all(n_rows), _all(n_columns))

    def stack(self, name: str, n_units: int, n_rows: int, n_columns: int) -> Source:
        return Source(self.tensor(f"{name}.weight", n_units, n_rows, n_columns), _all(n_rows), _all(n_columns), True)

    def one_row(self, name: str) -> Source:
        shape = (1, self.n_embd)[-len(self.find(name).shape) :]  # llama-quantize drops the 1
        return Source(self.tensor(name, *shape), _all(1), _all(self.n_embd))

    def vector(self, name: str, size: int) -> Source:
        return Source(self.tensor(name, size), _all(size), ())

    def tensor(self, name: str, *shape: int) -> TensorInfo:
        tensor = self.find(name)
        if tensor.shape != shape:
            raise self.keys.damaged(f"{tensor.name} is {list(tensor.shape)}, where its metadata implies {list(shape)}")
        return tensor

    def find(self, name: str) -> TensorInfo:
        if not self.has(name):
            raise self.keys.damaged(f"it lacks the tensor {self.prefix}{name}")
        return self.tensors[self.prefix + name]

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors


def _all(*size: int) -> Cut:
    return tuple(Span(0, n) for n in size)


def _extent(runs: Sequence[UnitSlice], n_units: int) -> int:
    return n_units * sum(run.width for run in runs)


def _step(source: Source, width: int) -> int:
    """The fewest units, of `width` columns each, that end on a border of the source's quant blocks."""
    return math.lcm(BLOCKS[source.tensor.type].size, width) // width
