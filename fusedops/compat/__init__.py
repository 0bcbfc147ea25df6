"""Makes `import xformers` resolve to fusedops, for code that cannot be edited."""

from __future__ import annotations

import importlib.metadata
import multiprocessing.spawn
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import fusedops
import fusedops.fmha.merge_training

__all__ = ["XFORMERS_VERSION", "install"]

XFORMERS_VERSION = "0.0.35"
"""The release whose interface fusedops has."""

_OPS_MODULES = {
    "fmha": "fusedops.fmha",
    "indexing": "fusedops.indexing",
    "sp24": "fusedops.sp24",
    "rmsnorm": "fusedops.layers.rmsnorm",
    "swiglu_op": "fusedops.layers.swiglu_op",
    "rope_padded": "fusedops.layers._rope",
    "unbind": "fusedops.layers._stacking",
}


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: xformers\nVersion: {XFORMERS_VERSION}\nSummary: served by fusedops\n"
        return fields if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(fusedops.__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    """Answers only a question about xFormers by name, so that lists of what is installed stay true."""

    def find_spec(self, *arguments: Any, **options: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if (getattr(context, "name", None) or "").lower() == "xformers":
            yield _Distribution()


def _module(name: str, is_package: bool, **attributes: Any) -> ModuleType:
    module = ModuleType(name, "Served by fusedops.")
    module.__spec__ = ModuleSpec(name, None, origin=fusedops.__file__, is_package=is_package)
    vars(module).update(attributes, **({"__path__": []} if is_package else {}))
    return module


class _InstalledOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        return install, ()


def _reach_spawned_processes() -> None:
    """Such a process unpickles this data before it imports the main script again."""
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: prepare(name) | {"fusedops": _InstalledOnArrival()}
    if sys.platform != "win32":  # a fork server would import the script without that data
        from multiprocessing import forkserver

        preloaded = getattr(getattr(forkserver, "_forkserver", None), "_preload_modules", ())
        forkserver.set_forkserver_preload([name for name in preloaded if name != "__main__"])


def install() -> None:
    """Call it before anything imports xFormers or looks for it, as diffusers does when it is imported."""
    if (present := sys.modules.get("xformers")) is not None:
        if getattr(present, "_served_by_fusedops", False):
            return
        where = getattr(present, "__file__", None) or "an unknown place"
        raise RuntimeError(f"the real xformers is already imported, from {where}; call fusedops.compat.install() first")

    exported = {name: getattr(fusedops, name) for name in fusedops.__all__}
    children = {
        "ops": _module("xformers.ops", True, __all__=list(exported), **exported),
        "version": _module("xformers.version", False, __version__=XFORMERS_VERSION),
        "_cpp_lib": _module("xformers._cpp_lib", False, _register_extensions=lambda: None),
    }
    facts = {"__version__": XFORMERS_VERSION, "_has_cpp_library": True, "_served_by_fusedops": True}
    modules = {f"xformers.{name}": module for name, module in children.items()}
    for short, real in _OPS_MODULES.items():
        for name, module in list(sys.modules.items()):
            if name == real or name.startswith(f"{real}."):
                modules[f"xformers.ops.{short}{name.removeprefix(real)}"] = module
    sys.modules.update(modules, xformers=_module("xformers", True, **facts, **children))
    sys.meta_path.insert(0, _Finder())
    _reach_spawned_processes()
