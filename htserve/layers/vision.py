"""The vision tower. It runs once for an image and outside any graph, so between the matmuls it is torch's own."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, interpolate, linear

from htserve.layers.context import RankContext
from htserve.layers.encoder import LayerNorm, attend, rotate_halves
from htserve.layers.quantization.gguf import Activations
from htserve.specs import vision as specs

Function = Callable[[Tensor], Tensor]


class Tower:
    """Patches are ordered square by square, so those of one token are neighbouring rows."""

    def __init__(self, ctx: RankContext, spec: specs.Tower) -> None:
        self._spec, self._positions, device = spec, ctx.weights.vector(specs.POSITIONS), ctx.requests.device
        self._mean, self._std = (255 * torch.tensor(values, device=device) for values in (spec.mean, spec.std))
        self._stem, self._projector = _Transforms(ctx, spec, spec.stem), _Transforms(ctx, spec, spec.projector)
        self._deepstack = {index: _Transforms(ctx, spec, transforms) for index, transforms in spec.deepstack.items()}
        layers = spec.layers
        self._blocks = [BLOCKS[layers.kind](ctx, spec, layers, it) for it in layers.prefixes()] if layers else []

    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 [height, width, 3] to fp32 [tokens, planes, the target's n_embd]."""
        grid = pixels.shape[0] // self._spec.patch_side, pixels.shape[1] // self._spec.patch_side
        axes = torch.meshgrid(*(torch.arange(n, device=pixels.device) for n in grid), indexing="ij")
        places = self._by_squares(torch.stack(axes, -1))  # each patch's row and column
        x = self._stem(self._patches(pixels, grid)).add_(self._position_rows(grid, places))
        angles, deep = self._angles(places), []
        for index, block in enumerate(self._blocks):
            block(x, angles)
            if index in self._deepstack:
                deep.append(self._deepstack[index](x))
        return torch.stack([self._projector(x), *deep], 1)

    def _patches(self, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        side = self._spec.patch_side
        patches = (pixels - self._mean).div_(self._std).view(grid[0], side, grid[1], side, 3)
        return self._by_squares(patches.permute(0, 2, 4, 1, 3)).flatten(1)

    def _position_rows(self, grid: tuple[int, int], places: Tensor) -> Tensor:
        if self._spec.positions == "axial":
            return self._positions[0, places[:, 1]].add_(self._positions[1, places[:, 0]])
        n_trained = self._spec.framing.piece_side // self._spec.patch_side
        table = self._positions.view(1, n_trained, n_trained, -1).permute(0, 3, 1, 2)
        return self._by_squares(interpolate(table, grid, mode="bilinear", align_corners=True)[0].permute(1, 2, 0))

    def _angles(self, places: Tensor) -> Tensor | None:
        """[patches, 2, a quarter of a head]: half of the pairs turn by the row, and half by the column."""
        layers = self._spec.layers
        if not (layers and layers.rope_base):
            return None
        n_pairs = self._spec.n_embd // layers.n_heads // 4
        return places[:, :, None] * torch.pow(layers.rope_base, -torch.arange(n_pairs, device=places.device) / n_pairs)

    def _by_squares(self, x: Tensor) -> Tensor:
        """[rows, columns, ...] to [patches, ...]."""
        merge = self._spec.merge
        return x.view(len(x) // merge, merge, -1, merge, *x.shape[2:]).transpose(1, 2).flatten(0, 3)


class _Block:
    def __init__(self, ctx: RankContext, tower: specs.Tower, layers: specs.Layers, prefix: str) -> None:
        self._head_dim = tower.n_embd // layers.n_heads
        parts = ["qkv"] if prefix + "attn_qkv" in ctx.weights else "qkv"
        self._qkv = [_Affine(ctx, f"{prefix}attn_{part}") for part in parts]
        self._out, self._up, self._down = (_Affine(ctx, prefix + name) for name in ("attn_out", *layers.mlp))

    def _heads(self, x: Tensor) -> list[Tensor]:
        """Queries, keys and values: [patches, heads, dim]."""
        parts = (part for project in self._qkv for part in project(x).split(x.shape[1], 1))
        return [part.unflatten(1, (-1, self._head_dim)) for part in parts]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        return self._out(attend(q[None], k[None], v[None], scale)[0].flatten(1))


class _SiglipBlock(_Block):
    def __init__(self, ctx: RankContext, tower: specs.Tower, layers: specs.Layers, prefix: str) -> None:
        super().__init__(ctx, tower, layers, prefix)
        self._ln1, self._ln2 = (LayerNorm(ctx, prefix + name, tower.eps) for name in ("ln1", "ln2"))

    def __call__(self, x: Tensor, angles: Tensor | None) -> None:
        x += self._mix(self._ln1(x), angles)
        x += self._down(_gelu_in_place(self._up(self._ln2(x))))

    def _mix(self, x: Tensor, angles: Tensor | None) -> Tensor:
        q, k, v = self._heads(x)
        if angles is not None:
            q, k = (rotate_halves(each, angles.flatten(1)) for each in (q, k))
        return self._attend(q, k, v, self._head_dim**-0.5)


class _GemmaBlock(_Block):
    def __init__(self, ctx: RankContext, tower: specs.Tower, layers: specs.Layers, prefix: str) -> None:
        super().__init__(ctx, tower, layers, prefix)
        names = "ln1", "attn_q_norm", "attn_k_norm", "attn_v_norm", "attn_post_norm", "ln2", "ffn_post_norm"
        self._norms = {name: _rms_norm(ctx, prefix + name, tower.eps) for name in names}
        self._gate = _Affine(ctx, prefix + "ffn_gate")

    def __call__(self, x: Tensor, angles: Tensor | None) -> None:
        assert angles is not None
        x += self._norms["attn_post_norm"](self._mix(self._norms["ln1"](x), angles))
        x += self._norms["ffn_post_norm"](self._mlp(self._norms["ln2"](x)))

    def _mix(self, x: Tensor, angles: Tensor) -> Tensor:
        """A head's first half turns by the column, and its second by the row, each as if it were a head."""
        q, k, v = (self._norms[f"attn_{name}_norm"](part) for name, part in zip("qkv", self._heads(x), strict=True))
        q, k = (rotate_halves(each.unflatten(2, (2, -1)), angles.flip(1)).flatten(2) for each in (q, k))
        return self._attend(q, k, v, 1.0)

    def _mlp(self, x: Tensor) -> Tensor:
        return self._down(_gelu_in_place(self._gate(x)).mul_(self._up(x)))


BLOCKS: dict[str, type[_SiglipBlock | _GemmaBlock]] = {"siglip": _SiglipBlock, "gemma": _GemmaBlock}


class _Affine:
    """Rows go through cuBLAS however few they are, so that an image's bits depend on nothing else."""

    def __init__(self, ctx: RankContext, name: str) -> None:
        self._gpu, self._linear, self._bias = ctx.gpu, ctx.weights.linear(name), ctx.optional_vector(f"{name}.bias")
        bounds = [ctx.optional_vector(f"{name}.{bound}") for bound in specs.CLAMPS]
        self._before, self._after = (pair if pair[0] is not None else None for pair in (bounds[:2], bounds[2:]))

    def __call__(self, x: Tensor) -> Tensor:
        x = x.clamp(*self._before) if self._before else x
        (y,) = self._linear(Activations.of(self._gpu, x.contiguous(), tiled=False))
        y = y if self._bias is None else y.add_(self._bias)
        return y.clamp_(*self._after) if self._after else y


class _Transforms:
    def __init__(self, ctx: RankContext, spec: specs.Tower, transforms: specs.Transforms) -> None:
        self._functions = [_function(ctx, spec, step) for step in transforms]

    def __call__(self, x: Tensor) -> Tensor:
        for function in self._functions:
            x = function(x)
        return x


def _function(ctx: RankContext, spec: specs.Tower, step: specs.Transform) -> Function:
    name, eps = step.tensor, step.eps or spec.eps
    match step.kind:
        case "convolution":
            kernels = [ctx.weights.vector(it) for end in specs.KERNELS if (it := f"{name}.{end}") in ctx.weights]
            bias = ctx.optional_vector(f"{name}.bias")
            return lambda x: linear(x, functools.reduce(torch.add, kernels).flatten(1), bias)
        case "linear":
            return _Affine(ctx, name)
        case "transposed":
            weight = ctx.weights.vector(f"{name}.weight")
            return lambda x: x @ weight
        case "layer_norm":
            return LayerNorm(ctx, name, eps)
        case "rms_norm":
            return _rms_norm(ctx, name, eps)
        case "standardize":
            mean, scale = (ctx.optional_vector(f"{name}_{end}") for end in ("bias", "scale"))
            return lambda x: (x * spec.n_embd**0.5 - (0 if mean is None else mean)) * (1 if scale is None else scale)
        case "gelu":
            return gelu
        case "join":
            return lambda x: x.reshape(-1, spec.merge**2 * x.shape[1])
        case "average":
            return lambda x: x.unflatten(0, (-1, spec.merge**2)).mean(1)


def _rms_norm(ctx: RankContext, name: str, eps: float) -> Function:
    weight = ctx.optional_vector(f"{name}.weight")
    return lambda x: torch.rms_norm(x, x.shape[-1:], weight, eps)


def _gelu_in_place(x: Tensor) -> Tensor:
    torch.ops.aten.gelu_(x, approximate="tanh")
    return x
