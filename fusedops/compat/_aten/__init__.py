"""Serves PyTorch's attention from inside its own CUDA operators.

All that lies above them therefore works as it does without us: autograd, checkpointing policies, `DTensor`, nested
tensors, compiled code, and functions that were imported by name.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.library import Library

from ..._runtime import pytorch_kernels
from . import flash, sdpa

NAME = pytorch_kernels.OUR_IMPLEMENTATION
_DISPATCH_KEY = "CUDA"

Serve = Callable[..., Any]
"""Takes an operator's arguments, and returns its results, or None to leave the call to PyTorch."""

_backward_libraries: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_awaiting_backward: weakref.WeakKeyDictionary[torch.UntypedStorage, Library] = weakref.WeakKeyDictionary()
"""PyTorch's kernels cannot repeat our dropout pattern. So each living seed keeps our backward passes in place."""


def _with_fallback(serve: Serve, original: Any) -> Callable[..., Any]:
    call_original = pytorch_kernels.unreplaced(original.call_boxed)

    def kernel(keys: Any, *arguments: Any, **options: Any) -> Any:
        results = None if pytorch_kernels.are_wanted() else serve(*arguments, **options)
        return call_original(keys, *arguments, **options) if results is None else results

    return kernel


def _replace(operators: Mapping[str, Serve]) -> Library:
    """The operators are ours until the result is garbage. One that this PyTorch lacks is left out."""
    library = Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, serve in operators.items():
            if hasattr(torch.ops.aten, name.partition(".")[0]):
                original = torch.library.get_kernel(f"aten::{name}", _DISPATCH_KEY)
                library.impl(name, _with_fallback(serve, original), _DISPATCH_KEY, with_keyset=True)
    return library


def _keep_backward_passes(seed: torch.Tensor) -> None:
    _awaiting_backward[seed.untyped_storage()] = _backward_libraries[NAME]


@dataclass
class Activation:
    libraries: list[Library]

    def remove(self) -> None:
        self.libraries.clear()


def activate() -> Activation:
    """`torch.nn.attention.activate_flash_attention_impl` calls this, and keeps the result."""
    if _DISPATCH_KEY == "CUDA" and not torch.backends.cuda.is_built():
        return Activation([])
    backward = _backward_libraries.get(NAME) or _replace(sdpa.BACKWARD | flash.BACKWARD)
    _backward_libraries[NAME] = backward
    return Activation([backward, _replace(sdpa.forward_operators(_keep_backward_passes) | flash.FORWARD)])


def install() -> None:
    torch.nn.attention.activate_flash_attention_impl(NAME)
