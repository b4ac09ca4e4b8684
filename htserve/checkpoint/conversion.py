"""Converts a safetensors model to a GGUF file, once, a tensor at a time and without torch."""

import json
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import msgspec
import numpy as np
import platformdirs
import xxhash
from gguf import GGMLQuantizationType as Type
from gguf import PoolingType
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from htserve.checkpoint.choosing import (
    CONVERTED_QUANTS,
    IMAGE_SETTINGS,
    POOLING_SETTINGS,
    SETTINGS,
    has_all_weights,
    list_files,
    weight_files,
)
from htserve.checkpoint.conversion_tables import ENCODERS, PROCESSOR, SEEING, Description, classifies, describe
from htserve.checkpoint.tokenizer_conversion import add_tokenizer
from htserve.errors import UserError

VERSION = 1  # part of a cached file's key: raise it when the output changes
SOURCE_TYPES = {"F32": Type.F32, "F16": Type.F16, "BF16": Type.BF16}
UNQUANTIZED = ("position_embd", "v.position_embd", "token_types", "cls")  # small, and loaded as fp32 anyway
POOLINGS = {  # by sentence-transformers' older names, and its newer
    **dict.fromkeys(["mean_tokens", "mean"], PoolingType.MEAN),
    **dict.fromkeys(["cls_token", "cls"], PoolingType.CLS),
    "lasttoken": PoolingType.LAST,
}
PLAIN_MODULES = ("Transformer", "Pooling", "Normalize")
# Only its name tells it from a chat model, to llama.cpp's converter too. It was trained to answer this prompt.
QWEN_RERANKER = "qwen3-reranker"
QWEN_RERANK_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    values: Callable[[], NDArray[np.float32]]


def converted(folder: Path, name: str, quant: str) -> Path:
    """The cached conversion of `folder`, made now if need be. It appears whole or not at all."""
    with _refusing(name):
        _check_quant(quant)
        files = (folder / file for file in (*SETTINGS, *weight_files(list_files(folder))))
        inputs = [file.resolve() for file in files if file.exists()]
        key = repr([VERSION, *((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in inputs)])
        cache = platformdirs.user_cache_path("htserve") / "converted"
        type = _matrix_type(folder, quant)
        target = cache / xxhash.xxh3_64_hexdigest(key.encode()) / f"{name}-{type.name}.gguf"
        if not target.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as private:
                draft = Path(private, target.name)
                _convert(folder, name, draft, type)
                target.parent.mkdir(exist_ok=True)
                for mmproj in set(Path(private).iterdir()) - {draft}:
                    mmproj.replace(target.with_name(mmproj.name))
                draft.replace(target)
        return target


def check_convertible(folder: Path, name: str, quant: str) -> None:
    """Refuses what the settings alone rule out, so that no weights are downloaded for nothing."""
    with _refusing(name):
        _check_quant(quant)
        _writer(folder, name, _describe(folder, name))


def _lacks_pooling(folder: Path, name: str) -> bool:
    """Whether it is an embedding model without sentence-transformers' files, which transformers does not download."""
    with suppress(OSError, UserError):
        fields = _read_json(folder / "config.json")
        embeds = "embedding" in name.lower() or (fields.get("model_type") in ENCODERS and not classifies(fields))
        return embeds and not (folder / POOLING_SETTINGS).exists()
    return False


def lacks_settings(folder: Path, name: str) -> bool:
    """Whether a download by transformers has left out a file that the conversion needs."""
    with suppress(OSError, UserError):
        if _read_json(folder / "config.json").get("model_type") in SEEING:
            return not (folder / IMAGE_SETTINGS).exists()
    return _lacks_pooling(folder, name)


def pooling_type(folder: Path, name: str) -> int:
    """GGUF's, for an embedding model or a reranker that can be converted, as far as its config says. Otherwise 0."""
    with suppress(UserError), _refusing(name):
        return int(_describe(folder, name).keys.get("pooling_type") or 0)
    return 0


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


def _matrix_type(folder: Path, quant: str) -> Type:
    """Encoders are small, and have outliers that a CPU's 8-bit products with Q8_0 would blur."""
    return Type.F16 if not quant and _read_json(folder / "config.json")["model_type"] in ENCODERS else Type.Q8_0


def _read_json(file: Path) -> dict[str, Any]:
    with _parsing(file):
        return msgspec.convert(json.loads(file.read_text(encoding="utf-8")), dict[str, Any])


def _describe(folder: Path, name: str) -> Description:
    fields = _read_json(folder / "config.json")
    if fields.get("model_type") in SEEING:
        fields[PROCESSOR] = _read_json(folder / IMAGE_SETTINGS)
    description = describe(fields)
    if _lacks_pooling(folder, name):
        raise ValueError(f"it has no {POOLING_SETTINGS} to say how its tokens become one vector")
    if QWEN_RERANKER in name.lower():
        description.keys["pooling_type"] = PoolingType.RANK.value
    elif (folder / POOLING_SETTINGS).exists() and not description.keys.get("pooling_type"):
        description.keys["pooling_type"] = _pooling(folder).value
    return description


def _pooling(folder: Path) -> PoolingType:
    with _parsing(folder / "modules.json"):
        modules = [module["type"] for module in json.loads((folder / "modules.json").read_bytes())]
    if others := [module for module in modules if not module.endswith(PLAIN_MODULES)]:
        raise ValueError(f"it has the module {others[0]}")
    settings = _read_json(folder / POOLING_SETTINGS)
    modes = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
    mode = "+".join(modes) or str(settings["pooling_mode"])
    if mode not in POOLINGS:
        raise ValueError(f"it pools by {mode}")
    return POOLINGS[mode]


def _writer(folder: Path, name: str, description: Description) -> gguf.GGUFWriter:
    """A writer with all the metadata, and no path yet."""
    writer = _with_keys(name, description)
    for file in folder / "tokenizer_config.json", folder / "chat_template.json":
        if file.exists():
            _read_json(file)  # the gguf package is about to read it, and would not name it if it were damaged
    add_tokenizer(writer, folder, _read_json(folder / "tokenizer.json"), description.n_vocab)
    if QWEN_RERANKER in name.lower():
        writer.add_string("tokenizer.chat_template.rerank", QWEN_RERANK_PROMPT)
    return writer


def _with_keys(name: str, description: Description) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, description.architecture)
    writer.add_name(name)
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, str: writer.add_string}
    for key, value in description.keys.items():
        if value is not None:
            add = writer.add_array if isinstance(value, list) else adders[type(value)]
            add(f"{description.architecture}.{key}", value)  # type: ignore[operator]
    return writer


def _convert(folder: Path, name: str, path: Path, type: Type) -> None:
    description = _describe(folder, name)
    writer, tensors = _writer(folder, name, description), _tensors(folder, description)
    if QWEN_RERANKER in name.lower():
        vocabulary = _read_json(folder / "tokenizer.json")["model"]["vocab"]
        head, answers = tensors.pop("output.weight", tensors["token_embd.weight"]), ["yes", "no"]
        rows = [vocabulary[answer] for answer in answers]
        tensors["cls.output.weight"] = _Tensor((len(rows), head.shape[1]), lambda: head.values()[rows])
    _write(writer, tensors, name, path, type)
    if tower := description.tower:
        mmproj = path.with_name(f"mmproj-{name}-F16.gguf")
        _write(_with_keys(name, tower), _tensors(folder, tower), f"{name}'s vision tower", mmproj, Type.F16)


def _write(writer: gguf.GGUFWriter, tensors: dict[str, _Tensor], name: str, path: Path, matrix_type: Type) -> None:
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{matrix_type.name}"])
    types = {}
    for name_in_file, (shape, _) in tensors.items():
        is_matrix = len(shape) == 2 and not name_in_file.startswith(UNQUANTIZED)
        type = types[name_in_file] = matrix_type if is_matrix else Type.F32
        if type == Type.Q8_0 and shape[-1] % 32:
            raise ValueError(f"{name_in_file} has rows of {shape[-1]}, which is no multiple of 32")
        n_bytes = math.prod(gguf.quant_shape_to_byte_shape(shape, type))
        writer.add_tensor_info(name_in_file, shape, np.dtype(np.float32), n_bytes, type)
    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name_in_file, tensor in track(tensors.items(), f"Converting {escape(name)}", console=Console(stderr=True)):
            writer.write_tensor_data(gguf.quantize(tensor.values().reshape(tensor.shape), types[name_in_file]))


def _tensors(folder: Path, description: Description) -> dict[str, _Tensor]:
    """By their GGUF names."""
    architecture = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == description.architecture)
    n_blocks = description.keys.get("block_count") or description.keys["vision.block_count"]
    names = gguf.get_tensor_name_map(architecture, n_blocks)
    files = weight_files(list_files(folder))
    if not has_all_weights(files):
        raise UserError(f"{folder} lacks some parts of the model's safetensors. Download them all.")
    tensors = {}
    for name, tensor in (item for file in files for item in _read_tensors(folder / file).items()):
        for pattern, replacement in description.renames.items():
            name = re.sub(pattern, replacement, name)
        if not name:
            continue
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if renamed is None or tensor.dtype not in SOURCE_TYPES:
            raise ValueError(f"it has the {tensor.dtype} tensor {name}")
        head_size = description.interleaved_head if renamed.split(".")[-2] in ("attn_q", "attn_k") else 0
        tensors[renamed] = _Tensor(tensor.shape, partial(_values, tensor, head_size))
    if first := description.first_position:
        (n_rows, width), table = tensors["position_embd.weight"]
        tensors["position_embd.weight"] = _Tensor((n_rows - first, width), lambda: table()[first:])
    return tensors | {name: _Tensor(values.shape, values.copy) for name, values in description.extras.items()}


def _read_tensors(file: Path) -> dict[str, LocalTensor]:
    with _parsing(file):
        tensors = SafetensorsLocal(file).tensors
        if any(tensor.data_range.offset + tensor.data_range.size > file.stat().st_size for tensor in tensors.values()):
            raise ValueError("it ends inside a tensor")
    return tensors


def _values(tensor: LocalTensor, interleaved_head: int) -> NDArray[np.float32]:
    rows = np.asarray(tensor.mmap_bytes()).reshape(*tensor.shape[:-1], -1)
    values = gguf.dequantize(rows, SOURCE_TYPES[tensor.dtype])
    if not interleaved_head:
        return values
    return values.reshape(-1, 2, interleaved_head // 2, *tensor.shape[1:]).swapaxes(1, 2)
