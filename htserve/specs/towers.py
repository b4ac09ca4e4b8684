"""The vision towers that htserve runs, by the projector type that their mmproj files name."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from htserve.checkpoint import Metadata
from htserve.checkpoint.projectors import projector_type
from htserve.errors import UserError
from htserve.specs.header import Header
from htserve.specs.vision import Layers, Tower, Transform, Transforms
from htserve.text.framing import Framing
from htserve.text.vocabulary import load_vocabulary

KEY = "clip.vision."
FINAL_NORM, JOIN, AVERAGE = Transform("layer_norm", "v.post_ln"), Transform("join"), Transform("average")
QWEN = Framing("free", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", max_tokens=2048)  # 1080p, unscaled
GEMMA4 = Framing("filling", "<pad>", "<|image>", "<image|>", max_tokens=280)
GEMMA4_EMBEDDER = Transform("rms_norm"), Transform("linear", "mm.input_projection")


def _smolvlm(gguf: Header, mmproj: Metadata) -> Tower:
    fence, longest = "<fake_token_around_image>", _count(mmproj, "preproc_image_size", _count(mmproj, "image_size"))
    framing = Framing("tiles", "<image>", fence, fence, longest_side=longest)
    projector = FINAL_NORM, JOIN, Transform("linear", "mm.model.fc")
    return _tower(mmproj, framing, _count(mmproj, "projector.scale_factor"), _layers(gguf, mmproj), projector)


def _qwen(gguf: Header, mmproj: Metadata) -> Tower:
    """Of Qwen3-VL, and of Qwen3.5 and later, which have no deepstack."""

    def mlp(first: str, second: str) -> Transforms:
        return Transform("linear", first), Transform("gelu"), Transform("linear", second)

    layers, merge = replace(_layers(gguf, mmproj), rope_base=10_000.0), _count(mmproj, "spatial_merge_size", 2)
    deepstack = {
        index: (JOIN, Transform("layer_norm", f"{name}.norm"), *mlp(f"{name}.fc1", f"{name}.fc2"))
        for index in range(layers.count)
        if f"{(name := f'v.deepstack.{index}')}.norm.weight" in gguf.tensors
    }
    sections = gguf.metadata.integers(gguf.full("rope.dimension_sections"))
    if len(sections) < 3 or min(sections) < 0:
        raise gguf.damaged(f"RoPE has the sections {sections}")
    tower = _tower(mmproj, QWEN, merge, layers, (FINAL_NORM, JOIN, *mlp("mm.0", "mm.2")))
    return replace(tower, deepstack=deepstack, rope_sections=(sections[1], sections[2]))


def _gemma3(gguf: Header, mmproj: Metadata) -> Tower:
    framing = Framing("square", "<pad>", "\n\n<start_of_image>", "<end_of_image>\n\n")
    projector = (
        FINAL_NORM,
        AVERAGE,
        Transform("rms_norm", "mm.soft_emb_norm"),
        Transform("transposed", "mm.input_projection"),
    )
    tower = _tower(mmproj, framing, _count(mmproj, "projector.scale_factor", 4), _layers(gguf, mmproj), projector)
    return replace(tower, bidirectional="all")


def _gemma4(gguf: Header, mmproj: Metadata) -> Tower:
    """No key says that the small sizes, which are those with per-layer embeddings, read an image causally."""
    layers = replace(_layers(gguf, mmproj), kind="gemma", rope_base=100.0)
    projector = AVERAGE, Transform("standardize", "v.std"), *GEMMA4_EMBEDDER
    tower = _tower(mmproj, GEMMA4, _count(mmproj, "projector.scale_factor", 3), layers, projector)
    is_small = gguf.count("embedding_length_per_layer_input", 0, least=0)
    halves = (0.5,) * 3  # the model centres the pixels itself, so its file has no mean
    return replace(tower, mean=halves, std=halves, positions="axial", bidirectional=None if is_small else "windows")


def _gemma4_unified(gguf: Header, mmproj: Metadata) -> Tower:
    """It has no transformer: a token's pixels are projected straight into the stream."""
    first, second, third = (Transform("layer_norm", f"v.patch_norm.{number}", 1e-5) for number in (1, 2, 3))
    tower = _tower(mmproj, GEMMA4, _count(mmproj, "projector.scale_factor", 3), None, (third, *GEMMA4_EMBEDDER))
    stem = first, Transform("linear", "v.patch_embd"), second
    return replace(tower, patch_side=tower.framing.token_side, stem=stem, positions="axial", bidirectional="windows")


TOWERS: dict[str, Callable[[Header, Metadata], Tower]] = {
    "qwen3vl_merger": _qwen,
    "gemma3": _gemma3,
    "gemma4v": _gemma4,
    "gemma4uv": _gemma4_unified,
    "idefics3": _smolvlm,
}


def read_tower(gguf: Header) -> Tower | None:
    """Of the model's mmproj file, if it has one."""
    if not gguf.checkpoint.projector:
        return None
    mmproj = gguf.checkpoint.projector.metadata
    if (kind := projector_type(mmproj)) not in TOWERS:
        raise UserError(f"{mmproj.source} is of the type {kind!r:.40}, and htserve runs {', '.join(TOWERS)}.")
    tower = TOWERS[kind](gguf, mmproj)
    framing, literals = tower.framing, load_vocabulary(gguf.metadata).literals
    for marker in framing.pad, framing.before.strip(), framing.after.strip():
        if marker not in literals:
            raise UserError(f"{mmproj.source} is for another model: this one lacks the token {marker}.")
    return tower


def _tower(mmproj: Metadata, framing: Framing, merge: int, layers: Layers | None, projector: Transforms) -> Tower:
    n_embd, patch_side, side = (_count(mmproj, key) for key in ("embedding_length", "patch_size", "image_size"))
    mean, std = (tuple(mmproj.numbers(f"{KEY}image_{name}")) for name in ("mean", "std"))
    framing = replace(framing, token_side=patch_side * merge, piece_side=side)
    n_along, rest = divmod(side, framing.token_side)
    is_odd = (rest and not framing.max_tokens) or (layers and n_embd % (4 * layers.n_heads))
    if is_odd or (len(mean), len(std)) != (3, 3) or not math.prod(std):
        raise UserError(f"{mmproj.source} is damaged: its sizes do not agree. Download or convert it again.")
    framing = replace(framing, max_tokens=framing.max_tokens or n_along**2)
    eps = mmproj.number(KEY + "attention.layer_norm_epsilon")
    return Tower(framing, patch_side, mean, std, n_embd, eps, layers, projector)


def _layers(gguf: Header, mmproj: Metadata) -> Layers:
    """Early converters gave the MLP's two matrices each other's names, and misstated its width."""
    up = gguf.tensors.get("v.blk.0.ffn_up.weight")
    shape = up.shape if up else (_count(mmproj, "feed_forward_length"), _count(mmproj, "embedding_length"))
    layers = Layers("siglip", _count(mmproj, "block_count"), _count(mmproj, "attention.head_count"), shape[0])
    if shape[-1] == _count(mmproj, "embedding_length"):
        return layers
    return replace(layers, n_ff=shape[-1], mlp=("ffn_down", "ffn_up"))


def _count(mmproj: Metadata, key: str, default: int | None = None) -> int:
    if not 0 < (value := mmproj.integer(KEY + key, default)) <= 1 << 14:
        raise UserError(f"{mmproj.source} is damaged: {KEY}{key} is {value:,}. Download or convert it again.")
    return value
