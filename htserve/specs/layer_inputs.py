"""Per-layer embeddings: each block also gets a short vector of the token's own, from a table and from its embedding."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from htserve.specs.reader import TensorReader
from htserve.specs.tensors import TensorGroup


class LayerInput(Struct, frozen=True):
    """A block's last step: x = (x + post_norm(proj(gelu(inp_gate x) * its input))) * stream_scale."""

    width: int
    stream_scale: str | None = None

    def groups(self, tensors: TensorReader) -> Iterator[TensorGroup]:
        """They are small, so every rank holds them whole."""
        yield tensors.norms({"post_norm": tensors.n_embd} | ({self.stream_scale: 1} if self.stream_scale else {}))
        gate = tensors.whole("inp_gate", self.width, tensors.n_embd)
        proj = tensors.whole("proj", tensors.n_embd, self.width)
        yield tensors.replicated({"inp_gate": [gate], "proj": [proj]})

    def embedding_groups(self, top: TensorReader, n_layers: int, n_vocab: int) -> Iterator[TensorGroup]:
        """What makes all blocks' inputs. It lies with the first block."""
        n_values = n_layers * self.width
        yield top.vocabulary("embedding", "per_layer_token_embd", n_vocab, n_columns=n_values)
        projection = top.replicated({"per_layer_model_proj": [top.whole("per_layer_model_proj", n_values, top.n_embd)]})
        for group in projection, top.norms({"per_layer_proj_norm": self.width}):
            yield replace(group, block=0)
