"""Gives `FlopCounterMode` the formulas of our operators.

Its module imports Triton, which we must not do before the user has set Triton up. So the formulas wait until the user
has imported that module, and are handed over when one of our operators is next traced.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .torch_private import active_flop_registries

_waiting: dict[Any, Callable[..., Any]] = {}


def hand_over() -> None:
    if not _waiting or (counter := sys.modules.get("torch.utils.flop_counter")) is None:
        return
    while _waiting:
        operator, formula = _waiting.popitem()
        counter.register_flop_formula(operator, get_raw=True)(formula)
        for registry in active_flop_registries():  # a counter copies the formulas when it is made
            registry.setdefault(operator, formula)


def register(operator: Any, formula: Callable[..., Any]) -> None:
    """`formula` takes the operator's own arguments."""
    _waiting[operator] = lambda *arguments, out_val=None: formula(*arguments)
    hand_over()
