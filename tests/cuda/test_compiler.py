import pytest
import torch

from htserve.cuda import Gpu, compiler
from htserve.cuda.compiler import CompileError, Unit, cubin
from htserve.errors import UserError


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "PACKAGE_ROOT", tmp_path)
    (tmp_path / "inner.cuh").write_text("constexpr int BASE = 1;")
    (tmp_path / "outer.cuh").write_text('#include "inner.cuh"')
    (tmp_path / "k.cu").write_text('#include "outer.cuh"\nextern "C" __global__ void k(int* p) { *p = BASE + N; }')
    return tmp_path / "k.cu"


def test_the_cache_follows_headers_macros_and_the_card(source, monkeypatch):
    unit = Unit(source, (("N", 1),))
    first = cubin(unit, "sm_86")
    others = [cubin(Unit(source, (("N", 2),)), "sm_86"), cubin(unit, "sm_120")]
    source.with_name("inner.cuh").write_text("constexpr int BASE = 7;")
    assert len({first, *others, cubin(unit, "sm_86")}) == 4

    source.with_name("inner.cuh").write_text("constexpr int BASE = 1;")
    monkeypatch.delattr(compiler, "_compile")
    assert cubin(unit, "sm_86") == first


def test_a_cache_that_cannot_be_written_is_explained(source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    with pytest.raises(UserError, match="XDG_CACHE_HOME"):
        cubin(Unit(source, (("N", 1),)), "sm_86")


def test_a_driver_that_torch_cannot_use_is_explained(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="Update the NVIDIA driver"):
        Gpu()


def test_an_error_carries_the_compilers_log(source):
    with pytest.raises(CompileError, match='identifier "N" is undefined'):
        cubin(Unit(source, ()), "sm_86")
