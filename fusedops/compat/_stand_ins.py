"""Modules and distributions that answer to another project's name."""

from __future__ import annotations

import importlib.metadata
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import fusedops


def refuse_if_imported(packages: Iterable[str]) -> None:
    for name in packages:
        present = sys.modules.get(name)
        # FlashAttention-4 alone makes `flash_attn` a namespace package, which holds nothing to replace.
        is_namespace = hasattr(present, "__path__") and not getattr(present, "__file__", None)
        if present is not None and not is_namespace:
            where = getattr(present, "__file__", None) or "an unknown place"
            raise RuntimeError(
                f"the real {name} is already imported, from {where}; call fusedops.compat.install() first"
            )


def add_module(name: str, attributes: dict[str, Any], folders: list[str] | None = None) -> None:
    """With `folders` it is a package, whose other modules are imported from those."""
    module = ModuleType(name, "Served by fusedops.")
    module.__spec__ = ModuleSpec(name, None, origin=fusedops.__file__)
    vars(module).update(attributes, _served_by_fusedops=True)
    if folders is not None:
        module.__path__ = module.__spec__.submodule_search_locations = folders
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def exported(module: ModuleType) -> dict[str, Any]:
    return {"__all__": list(module.__all__)} | {name: getattr(module, name) for name in module.__all__}


@dataclass(eq=False)
class Distribution(importlib.metadata.Distribution):
    project: str
    release: str
    modules: tuple[str, ...] = ()
    """If it has none, it is found only by name, so that lists of what is installed stay true."""

    def read_text(self, filename: str) -> str | None:
        fields = f"Name: {self.project}\nVersion: {self.release}\nSummary: served by fusedops\n"
        return {"METADATA": f"Metadata-Version: 2.1\n{fields}", "top_level.txt": "\n".join(self.modules)}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(fusedops.__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def __init__(self, distribution: Distribution) -> None:
        self._distribution = distribution

    def find_spec(self, *arguments: Any, **options: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        name, own = getattr(context, "name", None), self._distribution
        if re.sub(r"[-_.]+", "-", name).lower() == own.project if name else own.modules:
            yield own


def add_distribution(distribution: Distribution) -> None:
    sys.meta_path.insert(0, _Finder(distribution))
