"""Helpers for registries of configurable classes, and for timing."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Item(NamedTuple):
    constructor: type
    config: Any


def import_all_modules(root: str, base_module: str) -> list[str]:
    """Imports the public modules of the package `base_module`, whose folder is `root`, and returns their names."""
    found = [each.name for each in pkgutil.iter_modules([root]) if not each.ispkg and not each.name.startswith("_")]
    return [importlib.import_module(f"{base_module}.{name}").__name__ for name in found]


def get_registry_decorator(
    class_registry: dict[str, Item], name_registry: set[str], reference_class: type, default_config: Any
) -> Callable[..., Callable[[type], type]]:
    """Makes `@register(name, config)`, which enters a subclass of `reference_class` in both registries."""

    def register(name: str, config: Any = default_config) -> Callable[[type], type]:
        def enter(cls: type) -> type:
            if not issubclass(cls, reference_class):
                raise ValueError(f"{cls.__name__} is not a subclass of {reference_class.__name__}")
            if name in class_registry or cls.__name__ in name_registry:
                raise ValueError(f"the name {name!r} or the class {cls.__name__} is already registered")
            class_registry[name] = Item(cls, config)
            name_registry.add(cls.__name__)
            return cls

        return enter

    return register


def generate_matching_config(superset: dict[str, Any], config_class: Any) -> Any:
    """The dataclass, with None for the fields that `superset` lacks."""
    return config_class(**{field.name: superset.get(field.name) for field in dataclasses.fields(config_class)})


def do_bench_cudagraph(fn: Callable[[], Any], rep: int = 20, grad_to_none: list[Tensor] | None = None) -> float:
    """The milliseconds that `fn` takes in a CUDA graph, over about `rep` milliseconds."""
    from triton import testing

    return testing.do_bench_cudagraph(fn, rep, grad_to_none)
