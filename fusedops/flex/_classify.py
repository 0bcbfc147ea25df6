"""Finds the class of each block of a mask: by a kernel on Hopper, and by plain operations elsewhere."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._attention.backends.hopper.block_mask import classify as hopper
from .._attention.backends.pytorch import flex as pytorch
from .._attention.functions.lowering import Program
from .._attention.functions.records import Blocks, Function, Sizes
from .._attention.plans import small_operators


def new_grid(sizes: Sizes, blocks: Blocks, device: torch.device) -> Tensor:
    batch, heads, q_len, kv_len = sizes
    shape = (
        batch,
        heads,
        (q_len + blocks.q_size - 1) // blocks.q_size,
        (kv_len + blocks.kv_size - 1) // blocks.kv_size,
    )
    return torch.empty(shape, dtype=torch.uint8, device=device)


def classify(mask: Function, sizes: Sizes, blocks: Blocks, device: torch.device, scoped: str) -> Tensor:
    """A function that does not read the batch or the head is evaluated for one."""
    grid = new_grid(sizes, blocks, device)
    if not grid.numel():
        return grid
    batch, heads, q_len, kv_len = sizes
    distinct = (batch if mask.program.reads("batch") else 1, heads if mask.program.reads("head") else 1, q_len, kv_len)
    own = grid if distinct == sizes else new_grid(distinct, blocks, device)
    run: Callable[..., None] = pytorch.classify
    if isinstance(mask.program, Program):
        plan = functools.partial(hopper.plan, mask.program)
        run = small_operators.on_hopper(("create_block_mask", mask.program), device, scoped, plan, run)
    run(own, mask, distinct, blocks)
    return grid if own is grid else grid.copy_(own)
