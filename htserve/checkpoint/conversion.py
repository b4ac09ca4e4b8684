"""Converts a llama-family safetensors model to a Q8_0 GGUF file, once, a tensor at a time and without torch."""

import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import gguf
import msgspec
import numpy as np
import platformdirs
import xxhash
from gguf import GGMLQuantizationType as Type
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from htserve.checkpoint.choosing import CONVERTED_QUANTS, SETTINGS, has_all_weights, list_files, weight_files
from htserve.checkpoint.tokenizer_conversion import add_tokenizer
from htserve.errors import UserError

VERSION = 1  # part of a cached file's key: raise it when the output changes
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}  # by model_type
SOURCE_TYPES = {"F32": Type.F32, "F16": Type.F16, "BF16": Type.BF16}

Count = Annotated[int, msgspec.Meta(gt=0, lt=1 << 32)]


class _Config(msgspec.Struct):
    model_type: str
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    rms_norm_eps: float
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    sliding_window: Count | None = None
    use_sliding_window: bool | None = None
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # since transformers 5, in place of the two above

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def converted(folder: Path, name: str, quant: str) -> Path:
    """The cached conversion of `folder`, made now if need be. It appears whole or not at all."""
    with _refusing(name):
        _check_quant(quant)
        names = list_files(folder)
        inputs = [(folder / file).resolve() for file in (*SETTINGS, *weight_files(names)) if file in names]
        key = repr([VERSION, *((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in inputs)])
        cache = platformdirs.user_cache_path("htserve") / "converted"
        target = cache / xxhash.xxh3_64_hexdigest(key.encode()) / f"{name}-Q8_0.gguf"
        if not target.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as private:
                draft = Path(private, target.name)
                _write(folder, name, draft)
                target.parent.mkdir(exist_ok=True)
                draft.replace(target)
        return target


def check_convertible(folder: Path, name: str, quant: str) -> None:
    """Refuses what the settings alone rule out, so that no weights are downloaded for nothing."""
    with _refusing(name):
        _check_quant(quant)
        _writer(folder, name, _read_config(folder))


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot convert {name}: {error}. Check its files and the free disk space.") from error
    except (ValueError, LookupError, TypeError, ArithmeticError, msgspec.DecodeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"Cannot convert {name}: {cause}. Use a GGUF release of it.") from error


@contextmanager
def _parsing(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.ValidationError) as error:
        raise UserError(f"{file} is damaged or incomplete ({error}). Download it again.") from error


def _check_quant(quant: str) -> None:
    if quant.upper() not in CONVERTED_QUANTS:
        raise ValueError(f"it has only safetensors, which become Q8_0 and not {quant}")


def _read_json(file: Path) -> dict[str, Any]:
    with _parsing(file):
        return msgspec.convert(json.loads(file.read_text(encoding="utf-8")), dict[str, Any])


def _read_config(folder: Path) -> _Config:
    fields = _read_json(folder / "config.json")
    if fields["model_type"] not in ARCHITECTURES:
        raise ValueError(f"it is a {fields['model_type']!r} model, and htserve converts {', '.join(ARCHITECTURES)}")
    if fields.get("quantization_config"):
        raise ValueError("it is already quantized")
    config = msgspec.convert(fields, _Config)
    if config.hidden_act != "silu":
        raise ValueError(f"its activation is {config.hidden_act!r}")
    return config


def _writer(folder: Path, name: str, config: _Config) -> gguf.GGUFWriter:
    """A writer with all the metadata, and no path yet."""
    writer = gguf.GGUFWriter(None, ARCHITECTURES[config.model_type])
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads or config.num_attention_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if config.sliding_window and (config.use_sliding_window or config.model_type == "mistral"):
        writer.add_sliding_window(config.sliding_window)
    _add_rope(writer, config)
    for file in folder / "tokenizer_config.json", folder / "chat_template.json":
        if file.exists():
            _read_json(file)  # the gguf package is about to read it, and would not name it if it were damaged
    add_tokenizer(writer, folder, _read_json(folder / "tokenizer.json"), config.vocab_size)
    return writer


def _rope(config: _Config) -> tuple[str, dict[str, Any]]:
    settings = {"rope_theta": config.rope_theta, **(config.rope_parameters or config.rope_scaling or {})}
    return settings.get("rope_type") or settings.get("type") or "default", settings


def _add_rope(writer: gguf.GGUFWriter, config: _Config) -> None:
    kind, settings = _rope(config)
    plain = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
    if kind not in ("default", "llama3", "linear", "yarn") or (kind != "llama3" and set(settings) - plain):
        raise ValueError(f"its RoPE is {settings}")
    writer.add_rope_freq_base(settings["rope_theta"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(settings["factor"])
        original = settings.get("original_max_position_embeddings", config.max_position_embeddings)
        writer.add_rope_scaling_orig_ctx_len(original)


def _llama3_divisors(settings: dict[str, Any], head_size: int) -> NDArray[np.float32]:
    """Pairs that turn often within the original context keep their frequency, and slow ones are stretched in full."""
    frequencies = settings["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    n_turns = settings["original_max_position_embeddings"] * frequencies / math.tau
    kept = np.interp(n_turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept + (1 - kept) / settings["factor"]), np.float32)


def _write(folder: Path, name: str, path: Path) -> None:
    config = _read_config(folder)
    writer = _writer(folder, name, config)
    sources = _sources(folder, writer.arch, config.num_hidden_layers)
    types = {name: Type.Q8_0 if len(source.shape) == 2 else Type.F32 for name, source in sources.items()}
    for name_in_file, source in sources.items():
        if source.shape[-1] % 32:
            raise ValueError(f"{name_in_file} has rows of {source.shape[-1]}, which is no multiple of 32")
        n_bytes = math.prod(gguf.quant_shape_to_byte_shape(source.shape, types[name_in_file]))
        writer.add_tensor_info(name_in_file, source.shape, np.dtype(np.float32), n_bytes, types[name_in_file])
    kind, settings = _rope(config)
    extras = {"rope_freqs.weight": _llama3_divisors(settings, config.head_size)} if kind == "llama3" else {}
    for name_in_file, values in extras.items():
        writer.add_tensor_info(name_in_file, values.shape, values.dtype, values.nbytes)

    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name_in_file, source in track(sources.items(), f"Converting {escape(name)}", console=Console(stderr=True)):
            values = _values(source)
            if writer.arch == "llama" and name_in_file.split(".")[-2] in ("attn_q", "attn_k"):
                # In GGUF's llama a rotated pair is two neighbouring rows, not rows half a head apart.
                values = values.reshape(-1, 2, config.head_size // 2, *source.shape[1:]).swapaxes(1, 2)
            writer.write_tensor_data(gguf.quantize(values.reshape(source.shape), types[name_in_file]))
        for values in extras.values():
            writer.write_tensor_data(values)


def _sources(folder: Path, architecture: str, n_layers: int) -> dict[str, LocalTensor]:
    """The checkpoint's tensors by their GGUF names."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], n_layers)
    files = weight_files(list_files(folder))
    if not has_all_weights(files):
        raise UserError(f"{folder} lacks some parts of the model's safetensors. Download them all.")
    sources = {}
    for file in files:
        for name, tensor in _read_tensors(folder / file).items():
            if name.endswith("rotary_emb.inv_freq"):
                continue
            renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if renamed is None or tensor.dtype not in SOURCE_TYPES:
                raise ValueError(f"it has the {tensor.dtype} tensor {name}")
            sources[renamed] = tensor
    return sources


def _read_tensors(file: Path) -> dict[str, LocalTensor]:
    with _parsing(file):
        tensors = SafetensorsLocal(file).tensors
        if any(tensor.data_range.offset + tensor.data_range.size > file.stat().st_size for tensor in tensors.values()):
            raise ValueError("it ends inside a tensor")
    return tensors


def _values(tensor: LocalTensor) -> NDArray[np.float32]:
    rows = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
    return gguf.dequantize(rows, SOURCE_TYPES[tensor.dtype])
