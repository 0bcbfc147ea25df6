"""Reaches PyTorch's own attention kernels, also while `compat/_aten` has put ours behind its operators."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch.nn.attention import current_flash_attention_impl

OUR_IMPLEMENTATION = "fusedops"
"""Our name for `torch.nn.attention.activate_flash_attention_impl`."""


class _Request(threading.local):
    is_open = False


_request = _Request()


def are_wanted() -> bool:
    return _request.is_open


def unreplaced(operator: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that runs the operator, and any that it calls in turn, on PyTorch's kernels."""

    def call(*arguments: Any, **options: Any) -> Any:
        was_open, _request.is_open = _request.is_open, True
        try:
            return operator(*arguments, **options)
        finally:
            _request.is_open = was_open

    return call


def foreign_replacement() -> str | None:
    """The name of another library's kernels, if they are behind PyTorch's FlashAttention."""
    name = current_flash_attention_impl()
    return None if name == OUR_IMPLEMENTATION else name
