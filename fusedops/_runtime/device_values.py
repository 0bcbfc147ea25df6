"""Sends small tensors to a device, and checks values there, without waiting for it."""

from __future__ import annotations

import array
from collections.abc import Sequence

import torch
from torch import Tensor

from .torch_private import assert_async, functorch_is_active
from .tracing import is_capturing, needs_operator


class InvalidValues(ValueError, RuntimeError):
    """A tensor holds values that are not allowed. PyTorch raises a RuntimeError for the same fault in compiled code."""


def require(condition: Tensor, message: str) -> None:
    """Fails unless the scalar `condition` is true.

    An NVIDIA or AMD GPU fails a device assertion, so the host never waits for it. Any other device is read by the host,
    because PyTorch has no such assertion for all of them.
    """
    if functorch_is_active() and not torch.compiler.is_compiling():
        condition = torch.func.debug_unwrap(condition).all()  # `vmap` has no rule for an assertion
    if condition.is_cuda or condition.is_meta:
        assert_async(condition, message)
    elif needs_operator(condition):
        assert_async(condition.cpu(), message)
    elif not condition:
        raise InvalidValues(message)


_ALIGNMENT = 4
"""This counts elements. Triton compiles anew for a pointer that is not on a 16-byte boundary."""


def send(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`x` on `device`, with the values that it has now, even if the caller writes to it next."""
    if not (x.is_cpu and device.type == "cuda") or needs_operator(x):
        return x.to(device, dtype)
    # The GPU reads pinned memory only when the copy's turn comes. In a CUDA graph that is wanted: each replay reads it.
    if x.is_pinned() and not is_capturing(device.index):
        x = torch.empty(x.shape, dtype=dtype or x.dtype, device="cpu", pin_memory=True).copy_(x)
    return x.to(device, dtype, non_blocking=True)


def index_tensors(lists: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, ...]:
    """An int32 tensor for each list, from one copy. Some list must not be empty."""
    words, sizes = array.array("i"), []
    for values in lists:
        gap = -len(values) % _ALIGNMENT
        words.extend(values)
        words.extend([0] * gap)
        sizes += [len(values), gap]
    whole = torch.frombuffer(words, dtype=torch.int32)
    if device.type == "cuda":
        whole = whole.pin_memory()
    return whole.to(device, non_blocking=device.type == "cuda").split_with_sizes(sizes)[::2]
