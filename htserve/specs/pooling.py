"""The two ends of a model that gives one vector for a text: BERT's way in, and the pooling that replaces the head."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from htserve.specs.header import Header
from htserve.specs.reader import TensorReader
from htserve.specs.tensors import Source, TensorGroup

Rows = Literal["mean", "first", "last"]
POOLED_ROWS: dict[int, Rows] = {1: "mean", 2: "first", 3: "last"}  # by pooling_type, whose 0 is none
RANK = 4
POOLER, CLASSIFIER = "cls", "cls.output"
PROJECTIONS = ("dense_2", "dense_3")  # sentence-transformers' Dense modules


class Pooling(Struct, frozen=True):
    """A text's rows become one, which then goes through `layers`. BERT's pooler alone has an activation, tanh."""

    rows: Rows
    layers: tuple[str, ...]
    n_values: int
    ranks: bool  # the text is a query and a document, and the values are a logit, or those of "yes" and "no"

    def group(self, tensors: TensorReader) -> TensorGroup:
        names = [f"{layer}.{part}" for layer in self.layers for part in ("weight", "bias")]
        return tensors.replicated({}, {name: _table(tensors, name) for name in names if tensors.has(name)})


class BertInput(Struct, frozen=True):
    """A token's embedding gains those of its segment and, without RoPE, of its position. A LayerNorm follows."""

    n_positions: int
    separator: int | None  # the token after which a pair's second segment starts

    def group(self, tensors: TensorReader) -> TensorGroup:
        n_embd = tensors.n_embd
        vectors = {name: tensors.vector(name, n_embd) for name in ("token_embd_norm.weight", "token_embd_norm.bias")}
        if self.n_positions:
            vectors["position_embd.weight"] = tensors.vector("position_embd.weight", self.n_positions, n_embd)
        if tensors.has("token_types.weight"):
            _count_rows(tensors, "token_types", n_embd)
            vectors["token_types.weight"] = _table(tensors, "token_types.weight")
        return replace(tensors.replicated({}, vectors), block=0)  # which puts it on the first stage


def read_pooling(gguf: Header, *, is_encoder: bool) -> Pooling | None:
    """None for a model that generates. An encoder cannot, so one whose file names no pooling gets the usual."""
    tensors = TensorReader(gguf, "target")
    classifies = tensors.has(f"{CLASSIFIER}.weight")
    kind = gguf.count("pooling_type", 0, least=0, most=RANK) or (RANK if classifies else int(is_encoder))
    if not kind:
        return None
    ranks = kind == RANK
    if ranks and is_encoder and not tensors.has(f"{POOLER}.weight"):
        raise gguf.unsupported("no pooler before its classifier (the safetensors have it, and llama.cpp drops it)")
    names = (POOLER, CLASSIFIER) if ranks else PROJECTIONS
    layers = tuple(name for name in names if tensors.has(f"{name}.weight"))
    n_values = gguf.n_embd
    for layer in layers:
        n_values = _count_rows(tensors, layer, n_values)
        if tensors.has(f"{layer}.bias"):
            tensors.tensor(f"{layer}.bias", n_values)
    if ranks and n_values > 2:
        raise gguf.unsupported(f"{n_values} labels, where a reranker has one or two")
    return Pooling(("first" if is_encoder else "last") if ranks else POOLED_ROWS[kind], layers, n_values, ranks)


def _count_rows(tensors: TensorReader, matrix: str, n_columns: int) -> int:
    *rows, _ = tensors.find(f"{matrix}.weight").shape[-2:]  # llama-quantize drops a 1
    tensors.tensor(f"{matrix}.weight", *rows, n_columns)
    return rows[0] if rows else 1


def _table(tensors: TensorReader, name: str) -> Source:
    """In whatever shape the file has it."""
    return tensors.vector(name, *tensors.find(name).shape)
