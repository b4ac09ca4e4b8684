"""A vision tower: a transformer over an image's patches, and the projector that makes the target's rows of them."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from htserve.specs.header import Header
from htserve.specs.reader import TensorReader
from htserve.specs.tensors import Source, TensorGroup
from htserve.text.framing import Framing

POSITIONS = "v.position_embd.weight"
KERNELS = ("weight", "weight.1")  # of a convolution over a video's two frames; a still image is both
CLAMPS = ("input_min", "input_max", "output_min", "output_max")  # that a matrix may have been trained with


class Transform(NamedTuple):
    """A "join" or an "average" makes one row of each square of patches. An "rms_norm" may be without weights."""

    kind: Literal[
        "convolution", "linear", "transposed", "layer_norm", "rms_norm", "standardize", "gelu", "join", "average"
    ]
    tensor: str = ""
    eps: float | None = None  # if it is not the tower's


Transforms = tuple[Transform, ...]


class Layers(Struct, frozen=True):
    """SigLIP's blocks have LayerNorms and a plain MLP. Gemma's are as its language model's."""

    kind: Literal["siglip", "gemma"]
    count: int
    n_heads: int
    n_ff: int
    rope_base: float | None = None  # attention turns by a patch's row and column
    mlp: tuple[str, str] = ("ffn_up", "ffn_down")

    def prefixes(self) -> Iterator[str]:
        return (f"v.blk.{index}." for index in range(self.count))


class Tower(Struct, frozen=True):
    framing: Framing
    patch_side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    n_embd: int
    eps: float
    layers: Layers | None
    projector: Transforms
    stem: Transforms = (Transform("convolution", "v.patch_embd"),)
    positions: Literal["stretched", "axial"] = "stretched"  # a square table, or one for columns and one for rows
    deepstack: dict[int, Transforms] = {}  # by layer: the i-th of these adds to the target's stream after its block i
    rope_sections: tuple[int, int] | None = None  # M-RoPE: how many of the target's pairs turn by row, and by column
    bidirectional: Literal["windows", "all"] | None = None  # the target's layers in which an image sees all of itself

    @property
    def merge(self) -> int:
        """The patches along a token's side."""
        return self.framing.token_side // self.patch_side

    @property
    def n_planes(self) -> int:
        """The target's rows that it makes for each token."""
        return 1 + len(self.deepstack)

    def is_bidirectional_in(self, window: int) -> bool:
        return self.bidirectional == "all" or (self.bidirectional == "windows" and window > 0)

    def peak_bytes(self, n_target_embd: int) -> int:
        """Of its temporaries, for the largest piece: the pixels', or attention's fp32 and fp16 copies, or the MLP's."""
        patch_bytes = 48 * self.patch_side**2 + 16 * self.n_embd
        if layers := self.layers:
            mlp_bytes = 16 * self.n_embd + (11 if layers.kind == "gemma" else 7) * layers.n_ff
            patch_bytes = max(patch_bytes, 52 * self.n_embd, mlp_bytes)
        return self.framing.max_tokens * (self.merge**2 * patch_bytes + 8 * self.n_planes * n_target_embd)

    def group(self, gguf: Header) -> TensorGroup:
        """Checks every shape. A tensor of the mmproj file that this leaves unclaimed makes the file be refused."""
        claims = _Claims(TensorReader(gguf, "vision"), self)
        if claims.transforms(self.stem, 3 * self.patch_side**2) != self.n_embd:
            raise gguf.damaged("its mmproj file embeds patches in another width than it states")
        claims.positions()
        if layers := self.layers:
            for prefix in layers.prefixes():
                claims.block(layers, prefix)
        for projector in self.projector, *self.deepstack.values():
            if claims.transforms(projector, self.n_embd) != gguf.n_embd:
                raise gguf.unsupported("an mmproj file that was made for a model of another width")
        return TensorGroup("vision", "vision", None, claims.matrices, claims.vectors)


class _Claims:
    def __init__(self, tensors: TensorReader, tower: Tower) -> None:
        self._tensors, self._tower = tensors, tower
        self.matrices: dict[str, tuple[Source, ...]] = {}
        self.vectors: dict[str, Source] = {}

    def transforms(self, transforms: Transforms, width: int) -> int:
        """Returns the width of their result."""
        tower = self._tower
        for kind, name, _ in transforms:
            match kind:
                case "join":
                    width *= tower.merge**2
                case "layer_norm" | "rms_norm" if name:
                    self._norm(name, width)
                case "standardize":
                    self._optional([f"{name}_bias", f"{name}_scale"], width)
                case "linear":
                    n_columns, width = width, self._tensors.find(f"{name}.weight").shape[0]
                    self._matrix(name, width, n_columns)
                case "transposed":
                    n_rows, width = width, self._tensors.find(f"{name}.weight").shape[-1]
                    self._table(f"{name}.weight", n_rows, width)
                case "convolution":
                    width = self._tensors.find(f"{name}.weight").shape[0]
                    self._optional([f"{name}.{it}" for it in KERNELS], width, 3, tower.patch_side, tower.patch_side)
                    self._optional([f"{name}.bias"], width)
        return width

    def positions(self) -> None:
        tower = self._tower
        if tower.positions == "stretched":
            self._table(POSITIONS, (tower.framing.piece_side // tower.patch_side) ** 2, tower.n_embd)
        else:
            n_places = max((*self._tensors.find(POSITIONS).shape[1:2], tower.framing.max_tokens * tower.merge))
            self._table(POSITIONS, 2, n_places, tower.n_embd)

    def block(self, layers: Layers, prefix: str) -> None:
        n_embd, (up, down) = self._tower.n_embd, layers.mlp
        norms = {"ln1": n_embd, "ln2": n_embd}
        shapes = {"attn_out": (n_embd, n_embd), up: (layers.n_ff, n_embd), down: (n_embd, layers.n_ff)}
        if self._tensors.has(prefix + "attn_qkv.weight"):
            shapes["attn_qkv"] = 3 * n_embd, n_embd
        else:
            shapes |= dict.fromkeys(["attn_q", "attn_k", "attn_v"], (n_embd, n_embd))
        if layers.kind == "gemma":
            norms |= dict.fromkeys(["attn_post_norm", "ffn_post_norm"], n_embd)
            norms |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], n_embd // layers.n_heads)
            shapes["ffn_gate"] = shapes[up]
        for name, size in norms.items():
            self._norm(prefix + name, size)
        for name, shape in shapes.items():
            self._matrix(prefix + name, *shape)

    def _table(self, name: str, *shape: int) -> None:
        self.vectors[name] = self._tensors.vector(name, *shape)

    def _optional(self, names: list[str], *shape: int) -> None:
        for name in filter(self._tensors.has, names):
            self._table(name, *shape)

    def _norm(self, name: str, size: int) -> None:
        self._table(f"{name}.weight", size)
        self._optional([f"{name}.bias"], size)

    def _matrix(self, name: str, n_rows: int, n_columns: int) -> None:
        self.matrices[name] = (self._tensors.whole(name, n_rows, n_columns),)
        self._optional([f"{name}.bias"], n_rows)
        self._optional([f"{name}.{bound}" for bound in CLAMPS], 1)
