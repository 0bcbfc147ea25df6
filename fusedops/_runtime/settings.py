"""The user's say in which backend runs: `fusedops.backend(...)` and the environment."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable

import torch

from . import torch_private

BACKEND_NAMES = {
    "fmha": ("hopper", "triton", "flash3", "flash4", "cudnn", "flash2", "cutlass", "ck", "torch"),
    "sparse24": ("hopper", "cusparselt", "torch"),
    "indexing": ("triton", "torch"),
    "layers": ("triton", "torch"),
}
"""Each operator family has these backends."""

KNOWN = tuple(dict.fromkeys(name for names in BACKEND_NAMES.values() for name in names))


def parse_names(text: str, source: str, known: Iterable[str] = KNOWN) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(text.replace(",", " ").lower().split()))
    for name in names:
        if name not in known:
            raise ValueError(f"{source}: unknown backend {name!r}; the known ones are {', '.join(known)}")
    return names


class _ThreadScope(threading.local):
    def __init__(self) -> None:
        self.names = ""
        self.outer: tuple[str, ...] = ()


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

    def __enter__(self) -> None:
        _scope.outer = (*_scope.outer, _scope.names)
        _scope.names = self._names
        if not torch.compiler.is_compiling():
            _open_scopes.append(self)

    def __exit__(self, *exception: object) -> None:
        _scope.names = _scope.outer[-1]
        _scope.outer = _scope.outer[:-1]
        if not torch.compiler.is_compiling():
            _open_scopes.remove(self)


def scoped_names() -> str:
    """The names of the innermost `fusedops.backend` block, joined by commas."""
    if _scope.names or torch.compiler.is_compiling() or not _open_scopes:
        return _scope.names
    # Activation checkpointing repeats a forward pass on one of autograd's own threads.
    innermost = _open_scopes[-1:]
    return innermost[0]._names if innermost and torch_private.in_backward_pass() else ""


def triton_is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def logging_enabled() -> bool:
    return os.environ.get("FUSEDOPS_LOG", "").strip().lower() not in ("", "0", "false", "no", "off")
