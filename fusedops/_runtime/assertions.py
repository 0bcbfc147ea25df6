"""Checks of values that lie on a device."""

from __future__ import annotations

import torch
from torch import Tensor

from .torch_private import assert_async, functorch_is_active
from .tracing import needs_operator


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
