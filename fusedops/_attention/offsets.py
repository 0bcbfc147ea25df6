"""Offsets and lengths that a caller keeps on the device. Nothing here waits for it."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .._runtime.plan_cache import PlanCache
from .._runtime.torch_private import assert_async, functorch_is_active, version
from .._runtime.tracing import is_capturing, needs_operator

_checked: PlanCache[tuple[Tensor | None, ...]] = PlanCache(16)


def check_integers(name: str, x: Any, ndim: int = 1, entries: int | None = None) -> None:
    if not isinstance(x, Tensor) or x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor, got {getattr(x, 'dtype', type(x).__name__)}")
    if x.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimension{'s' * (ndim > 1)}, got shape {list(x.shape)}")
    if entries is not None and x.shape[0] != entries:
        raise ValueError(f"{name} must have {entries} entries, got {x.shape[0]}")


def as_indices(x: Tensor, device: torch.device) -> Tensor:
    """The tensor itself when kernels can read it, so that they see updates in place; else a copy."""
    if x.dtype == torch.int32 and x.device == device and x.is_contiguous():
        return x
    return x.to(device, torch.int32, non_blocking=device.type == "cuda").contiguous()


def longest_bound(name: str, given: Any, rows: int) -> int:
    """A bound on the longest sequence. Where reading the given one would be a sync, the rows are that bound."""
    if given is None or (isinstance(given, Tensor) and (not given.is_cpu or torch.compiler.is_compiling())):
        return rows
    if not isinstance(given, (int, torch.SymInt)):
        try:
            given = operator.index(given)
        except TypeError:
            raise TypeError(f"{name} must be an int, got {given!r:.80}") from None
    return min(given, rows)


def state_of(x: Any) -> Hashable:
    """Changes when PyTorch writes to a GPU's tensor, or starts to record a graph. It is None for any other argument,
    which is to be checked at every call. Whoever keeps it must keep the tensor, so that no other takes its `id`."""
    if type(x) is not Tensor or not _is_checked_once(x) or needs_operator():
        return None
    return id(x), x.is_inference() or version(x), is_capturing(x.get_device())


def _is_checked_once(x: Tensor) -> bool:
    """A model passes the same offsets to every layer, and each check costs a GPU several launches."""
    return x.is_cuda


def _is_new(offsets: Tensor, used: Tensor | None, numbers: Hashable) -> bool:
    states = (state_of(offsets), used is None or state_of(used))
    if None in states:
        return True
    if _checked.get((states, numbers)) is not None:
        return False
    _checked.add((states, numbers), (offsets, used))
    return True


def _require(condition: Tensor, message: str) -> None:
    """`vmap` has no rule for an assertion, so that gets the conditions of all the samples."""
    if functorch_is_active() and not torch.compiler.is_compiling():
        condition = torch.func.debug_unwrap(condition).all()
    assert_async(condition, message)


def check_offsets(side: str, offsets: Tensor, used: Tensor | None, rows: int, longest: int) -> None:
    """Kernels size their grids by `longest`, and would skip the rest of a longer sequence. `side` is "q" or "k"."""
    if not _is_new(offsets, used, (rows, longest)):
        return
    lengths = offsets.diff()
    rises = (lengths >= 0).all() & (offsets[0] == 0) & (offsets[-1] <= rows)
    _require(rises, f"cu_seqlens_{side} must start at 0, never fall, and end within the rows of {side}")
    if used is not None:
        used = used.to(lengths.device)
        fits = ((used >= 0) & (used <= lengths)).all()
        _require(fits, f"seqused_{side} must lie between 0 and each sequence's length")
        lengths = used
    _require((lengths <= longest).all(), f"max_seqlen_{side} is less than the length of a sequence")
