"""xFormers' dispatch functions, which answer with operator classes."""

from __future__ import annotations

import torch

from .._attention.call import BACKWARD, BOTH_PASSES, FORWARD
from .._attention.routes import inquiries
from . import flash3
from .common import AttentionBwOpBase, AttentionFwOpBase, Inputs

__all__ = ["_dispatch_bw", "_dispatch_fw", "_get_use_fa3", "_set_use_fa3", "fa3_available"]


def _set_use_fa3(use_flash_attention3: bool) -> None:
    """Whether dispatch may pick the `flash3` backend by itself. FUSEDOPS_DISABLE=hopper avoids our own kernels."""
    inquiries.set_use_flash3(use_flash_attention3)


def _get_use_fa3() -> bool:
    return inquiries.uses_flash3()


def fa3_available() -> bool:
    """Whether `flash3.FwOp` can run on the current GPU."""
    if not torch.cuda.is_available():
        return False
    return inquiries.is_available(flash3.FwOp._BACKEND, torch.device("cuda", torch.cuda.current_device()))


def _dispatch_fw(inp: Inputs, needs_gradient: bool) -> type[AttentionFwOpBase]:
    return inp._chosen_op(BOTH_PASSES if needs_gradient else FORWARD)


def _dispatch_bw(
    inp: Inputs, varlen_lse_packed: bool | None = None, _forward_backend: str = ""
) -> type[AttentionBwOpBase]:
    """Every backend has one LSE layout, so `varlen_lse_packed` changes nothing."""
    return inp._chosen_op(BACKWARD, _forward_backend)
