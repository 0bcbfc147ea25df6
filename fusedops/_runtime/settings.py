"""The user's say in which backend runs: `fusedops.backend(...)` and the environment."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch

FAMILIES = {
    "fmha": ("hopper", "triton", "flash3", "cudnn", "flash2", "cutlass", "ck", "torch"),
    "sparse24": ("hopper", "cusparselt", "torch"),
    "indexing": ("triton", "torch"),
    "layers": ("triton", "torch"),
}
"""The backend names of each operator family."""

KNOWN = tuple(dict.fromkeys(name for names in FAMILIES.values() for name in names))


def parse_names(text: str, source: str, known: Iterable[str] = KNOWN) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(text.replace(",", " ").lower().split()))
    for name in names:
        if name not in known:
            raise ValueError(f"{source}: unknown backend {name!r}; the known ones are {', '.join(known)}")
    return names


class _ThreadScope(threading.local):
    def __init__(self) -> None:
        self.names = ""


_scope = _ThreadScope()
_open_scopes: list[backend] = []


class backend:
    """Within the block, run only the named backends, tried in the order given.

    If none of them can serve a call, it raises with their reasons and does not fall back. The
    choice belongs to the calling thread, and a backward pass keeps the one its forward pass had.
    """

    def __init__(self, *names: str) -> None:
        if not all(isinstance(name, str) for name in names):
            raise TypeError(f"fusedops.backend takes backend names as strings, got {names!r}")
        self._names = ",".join(parse_names(",".join(names), "fusedops.backend"))
        if not self._names:
            raise ValueError(f"fusedops.backend needs at least one of {', '.join(KNOWN)}")
        self._outer: list[str] = []

    def __enter__(self) -> None:
        self._outer.append(_scope.names)
        _scope.names = self._names
        if not torch.compiler.is_compiling():
            _open_scopes.append(self)

    def __exit__(self, *exception: object) -> None:
        _scope.names = self._outer.pop()
        if not torch.compiler.is_compiling():
            _open_scopes.remove(self)


def scoped_names() -> str:
    """The names of the innermost `fusedops.backend` block, joined by commas."""
    if _scope.names or torch.compiler.is_compiling() or not _open_scopes:
        return _scope.names
    # Activation checkpointing repeats a forward pass on one of autograd's own threads.
    on_autograd_thread = torch._C._current_graph_task_id() != -1
    return next((scope._names for scope in reversed(_open_scopes) if on_autograd_thread), "")


def _variables(family: str) -> tuple[str, str, str]:
    return f"FUSEDOPS_{family.upper()}_BACKEND", "FUSEDOPS_BACKEND", "FUSEDOPS_DISABLE"


def environment_reader(family: str) -> Callable[[], Hashable]:
    """A cheap function whose value changes whenever the family's variables do, for plan keys."""
    # os.environ.get raises and catches a KeyError for each unset name, about 1 us apiece.
    raw = getattr(os.environ, "_data", None)
    get = os.environ.get if raw is None else raw.get
    own, general, disable = (name if raw is None else os.environ.encodekey(name) for name in _variables(family))
    return lambda: (get(own), get(general), get(disable))


class Override(NamedTuple):
    forced: tuple[str, ...] = ()
    source: str = ""
    disabled: tuple[str, ...] = ()


def resolve(family: str, scoped: str) -> Override:
    """The strongest override that names one of the family's backends."""
    known = FAMILIES[family]
    if forced := tuple(name for name in scoped.split(",") if name in known):
        return Override(forced, "fusedops.backend")
    own, general, disable = _variables(family)
    disabled = parse_names(os.environ.get(disable, ""), disable)
    for variable, allowed in ((own, known), (general, KNOWN)):
        if forced := tuple(
            name for name in parse_names(os.environ.get(variable, ""), variable, allowed) if name in known
        ):
            return Override(forced, variable, disabled)
    return Override(disabled=disabled)


def triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def logging_enabled() -> bool:
    return os.environ.get("FUSEDOPS_LOG", "").strip().lower() not in ("", "0", "false", "no", "off")
