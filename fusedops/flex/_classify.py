"""Finds the class of each block of a mask: by a kernel on Hopper, and by plain operations elsewhere."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._attention import planning
from .._attention.backends import BACKENDS
from .._attention.backends.hopper import classify as hopper
from .._attention.backends.pytorch import classify as pytorch
from .._attention.functions.lowering import Program
from .._attention.functions.records import Blocks, Function, Sizes
from .._runtime.dispatch import Override, Selection, Served


def new_grid(sizes: Sizes, blocks: Blocks, device: torch.device) -> Tensor:
    batch, heads, q_len, kv_len = sizes
    shape = (
        batch,
        heads,
        (q_len + blocks.q_size - 1) // blocks.q_size,
        (kv_len + blocks.kv_size - 1) // blocks.kv_size,
    )
    return torch.empty(shape, dtype=torch.uint8, device=device)


def _served(program: Program, device: torch.device, scoped: str) -> Callable[..., None]:
    """An override that leaves `hopper` out means plain operations, since no other backend has a kernel for this."""
    key = ("classify", program, device, scoped, planning.ATTENTION.environment())
    if (served := planning.PLANS.get(key)) is None:
        card, override = planning.describe(device), planning.ATTENTION.override(scoped)
        names = (
            ("hopper", "torch")
            if override.allows("hopper") and not BACKENDS["hopper"].unavailable(card)
            else ("torch",)
        )
        selection = Selection(lambda: f"create_block_mask on {card}", names, Override(), lambda name: [])
        served = Served(selection, lambda name: hopper.plan(program, card) if name == "hopper" else pytorch.classify)
        planning.PLANS.add(key, served)
    return served.run  # type: ignore[no-any-return]


def classify(mask: Function, sizes: Sizes, blocks: Blocks, device: torch.device, scoped: str) -> Tensor:
    """A function that does not read the batch or the head is evaluated for one."""
    grid = new_grid(sizes, blocks, device)
    if not grid.numel():
        return grid
    batch, heads, q_len, kv_len = sizes
    distinct = (batch if mask.program.reads("batch") else 1, heads if mask.program.reads("head") else 1, q_len, kv_len)
    own = grid if distinct == sizes else new_grid(distinct, blocks, device)
    run = _served(mask.program, device, scoped) if isinstance(mask.program, Program) else pytorch.classify
    run(own, mask, distinct, blocks)
    return grid if own is grid else grid.copy_(own)
