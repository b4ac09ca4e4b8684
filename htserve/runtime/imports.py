"""A rank's slow imports."""

import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

# The shape functions of torch.compile and of the meta device, which a rank never uses: 30% of importing torch.
DEFERRED = "torch._meta_registrations"


def import_rank() -> None:
    torch = find_spec("torch")
    if torch and (spec := PathFinder.find_spec(DEFERRED, torch.submodule_search_locations)):
        placeholder = module_from_spec(spec)
        vars(placeholder)["__getattr__"] = _import_after_all
        sys.modules.setdefault(DEFERRED, placeholder)
    importlib.import_module("htserve.runtime.loop")


def _import_after_all(name: str) -> object:
    if name.startswith("__"):  # as `inspect` asks of every module
        raise AttributeError(name)
    if "__getattr__" in vars(sys.modules[DEFERRED]):
        del sys.modules[DEFERRED]
    return getattr(importlib.import_module(DEFERRED), name)
