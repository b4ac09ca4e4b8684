"""A rank's slow imports."""

import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

# The shape functions of torch.compile and of the meta device, which a rank never uses: 30% of importing torch.
DEFERRED = "torch._meta_registrations"
# What only that imports. Some of torch's functions, such as `broadcast_shapes`, take these to be there.
ITS_IMPORTS = "_decomp", "_prims", "_prims_common", "_refs"


def import_rank() -> None:
    torch = find_spec("torch")
    if torch and (spec := PathFinder.find_spec(DEFERRED, torch.submodule_search_locations)):
        placeholder = module_from_spec(spec)
        vars(placeholder)["__getattr__"] = _import_after_all
        sys.modules.setdefault(DEFERRED, placeholder)
    importlib.import_module("htserve.runtime.loop")
    imported_on_first_use: set[str] = getattr(sys.modules.get("torch"), "_lazy_modules", set())
    imported_on_first_use.update(ITS_IMPORTS)


def _import_after_all(name: str) -> object:
    if name.startswith("__"):  # as `inspect` asks of every module
        raise AttributeError(name)
    if "__getattr__" in vars(sys.modules[DEFERRED]):
        del sys.modules[DEFERRED]
    return getattr(importlib.import_module(DEFERRED), name)
