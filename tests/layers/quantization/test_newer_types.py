"""The types that the published gguf package lacks, and those with a `.scale`, against the converter's own package."""

import numpy as np
import pytest
import torch

from htserve.checkpoint import Checkpoint
from htserve.checkpoint.panels import panel_bytes
from htserve.errors import UserError
from htserve.layers.quantization.gguf import Activations
from htserve.planning.plan import Layout, Part
from htserve.specs.span import Span
from tests import llama_cpp
from tests.comparing import relative_error
from tests.emulator import CONSUMER_ARCHS, CompilingGpu
from tests.layers.quantization.matrices import load, part_bytes, random_rows

pytestmark = pytest.mark.slow

TYPES = ["Q1_0", "Q2_0", "F8_E4M3", "NVFP4"]
ROWS, COLUMNS = Span(3, 40), Span(128, 768)  # a rank's slice, which ends inside a tile both ways
# Random bytes, so that every bit is used, but for NaNs and for scales that no model has.
WRITE = """
import gguf, numpy as np
rng, writer, values = np.random.default_rng(0), gguf.GGUFWriter(folder / "types.gguf", "test"), {}
for name, scale in {"Q1_0": None, "Q2_0": None, "F8_E4M3": 3e-4, "NVFP4": 2e-5, "F8_E4M3.damaged": np.nan}.items():
    kind = gguf.GGMLQuantizationType[name.partition(".")[0]]
    size, n_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (40, 768 // size, n_bytes), np.uint8)
    if scale:
        blocks[blocks & 127 == 127] = 0
        blocks[..., : 4 * (size > 1)] &= 127
        writer.add_tensor(f"{name}.scale", np.float32([scale]))
        writer.add_tensor(f"{name}.input_scale", np.float32([7]))
    else:
        blocks[..., :2] = rng.normal(0, 0.1, (*blocks.shape[:2], 1)).astype(np.float16).view(np.uint8)
    writer.add_tensor(f"{name}.weight", blocks.reshape(40, -1), raw_dtype=kind)
    values[name] = gguf.dequantize(blocks.reshape(40, -1), kind) * np.float32(scale or 1)
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
np.savez(folder / "values.npz", **values)
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    llama_cpp.run_with_gguf_py(WRITE, folder=folder)
    return Checkpoint.from_files([folder / "types.gguf"]), dict(np.load(folder / "values.npz"))


def load_slice(checkpoint, name, gpu, in_panels=False):
    shape = checkpoint.tensors[f"{name}.weight"].held_type, len(ROWS), len(COLUMNS)
    n_bytes = panel_bytes(*shape) if in_panels else part_bytes(gpu, *shape)
    part = Part(f"{name}.weight", shape[0], (ROWS,), (COLUMNS,), 0, n_bytes)
    return load(checkpoint, Layout({"w": (part,)}, {}, n_bytes, in_panels=in_panels), gpu).linear("w")


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("form", ["floats", "tiles", "panels"])
def test_a_slice_has_the_packages_weights_and_products(written, gpu, type, form):
    (checkpoint, values), gpu = written, gpu if form == "tiles" else None
    expected = torch.from_numpy(values[type][ROWS.start : ROWS.stop, COLUMNS.start : COLUMNS.stop])
    linear = load_slice(checkpoint, type, gpu, in_panels=form == "panels")
    assert ((linear.dequantize().cpu() - expected).abs() <= 2e-3 * expected.abs() + 5e-7).all()
    x = random_rows(gpu, 3, len(COLUMNS))
    (y,) = linear(Activations.of(gpu, x, tiled=True))
    assert relative_error(y, x.cpu() @ expected.T) < (2e-2 if form == "panels" else 1e-3)  # a CPU's input is int8


@pytest.mark.parametrize("arch", CONSUMER_ARCHS)
def test_they_compile_for_consumer_cards(written, arch):
    gpu = CompilingGpu(arch)
    for type in TYPES:
        load_slice(written[0], type, gpu)(Activations.of(gpu, torch.zeros(1, len(COLUMNS)), tiled=True))
    gpu.finish()


def test_a_scale_that_is_no_number_is_refused(written):
    with pytest.raises(UserError, match=r"F8_E4M3\.damaged\.weight has a scale outside"):
        load_slice(written[0], "F8_E4M3.damaged", None)
