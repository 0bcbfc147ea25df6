"""Gives `FlopCounterMode` the formulas of our operators."""

from __future__ import annotations

import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_COUNTER = "torch.utils.flop_counter"
_waiting: dict[Any, Callable[..., Any]] = {}


def _hand_over(counter: ModuleType) -> None:
    while _waiting:
        operator, formula = _waiting.popitem()
        counter.register_flop_formula(operator, get_raw=True)(formula)


class _WhenImported(importlib.abc.MetaPathFinder):
    """The counter imports Triton, which we must not do before the user has set it up. So our formulas wait for it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _hand_over(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register(operator: Any, formula: Callable[..., Any]) -> None:
    """`formula` takes the operator's own arguments."""
    _waiting[operator] = lambda *arguments, out_val=None: formula(*arguments)
    if _COUNTER in sys.modules:
        _hand_over(sys.modules[_COUNTER])


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _WhenImported())
