"""A module's rule for pruning, as a buffer. So a checkpoint carries it, and a plain module's strict load refuses it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._runtime.device_values import require
from ..._runtime.tracing import can_read
from . import sharded
from .operands import version_of

FIXED_IN_ROWS, FIXED_BOTH_WAYS = FIXED = ("a mask that is fixed", "a mask that is fixed, and 2:4 both ways")
RULES = (
    "",
    "largest_values_greedy",
    "largest_abs_values_greedy",
    "causal1122",
    "largest_notranspose",
    "largest_abs_notranspose",
    *FIXED,
)
"""Checkpoints hold a rule's place here, so a new one goes at the end."""
KEY = "pruning_rule"
_STALE = "a 2:4 layer's pruning_rule changed in place under torch.compile; pass the state dict to load_state_dict too"


def stored_rule(stored: Any) -> str | None:
    """It is None unless this release knows the rule."""
    numbers = sharded.local(stored).flatten().tolist() if isinstance(stored, Tensor) else []
    return RULES[int(numbers[0])] if len(numbers) == 1 and numbers[0] in range(len(RULES)) else None


class Ruled(nn.Module):
    """The host needs the rule at every call. It reads the buffer again only when something has written to that."""

    pruning_rule: Tensor
    _known_rule: str
    _read_from: tuple[Tensor, int] | None = None

    @torch.inference_mode(False)
    def _set_rule(self, rule: str, device: torch.device) -> None:
        code = torch.full((1,), RULES.index(rule), device=device)
        self.register_buffer(KEY, sharded.spread_like(code, self._buffers.get(KEY)))
        self._known_rule = rule
        self._read_from = (self.pruning_rule, version_of(self.pruning_rule))

    @property
    def _rule(self) -> str:
        if torch.compiler.is_compiling():
            return self._known_rule
        buffer, known = self._buffers[KEY], self._read_from
        assert buffer is not None
        has_changed = known is None or known[0] is not buffer or known[1] != version_of(buffer)
        if has_changed and sharded.has_values(buffer) and can_read(buffer.device):
            if (rule := stored_rule(buffer)) is None:
                raise RuntimeError(f"{KEY} is {buffer.tolist()}, which this release does not know; upgrade fusedops")
            self._known_rule, self._read_from = rule, (buffer, version_of(buffer))
        return self._known_rule

    def _check_compiled_rule(self) -> None:
        """Compiled code has the rule built in, and cannot see a version."""
        require(sharded.local(self.pruning_rule)[0] == RULES.index(self._known_rule), _STALE)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to_empty` would lose the buffer's value, and `type` its dtype."""
        if KEY not in self._buffers:
            return super()._apply(fn, recurse)
        rule = self._rule
        super()._apply(fn, recurse)
        self._set_rule(rule, self.pruning_rule.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_read_from", None)
        return state
