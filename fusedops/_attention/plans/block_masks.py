"""Finds the class of each block of a mask: by a kernel on Hopper, and by plain operations elsewhere."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..backends.hopper.block_mask import classify as hopper
from ..backends.pytorch import flex as pytorch
from ..functions.records import Blocks, Function, Opaque, ScoreShape
from . import small_operators


def new_grid(sizes: ScoreShape, blocks: Blocks, device: torch.device) -> Tensor:
    batch, heads, q_len, kv_len = sizes
    rows = (q_len + blocks.q_size - 1) // blocks.q_size
    columns = (kv_len + blocks.kv_size - 1) // blocks.kv_size
    return torch.empty((batch, heads, rows, columns), dtype=torch.uint8, device=device)


def classify(mask: Function, sizes: ScoreShape, blocks: Blocks, device: torch.device, scoped: str) -> Tensor:
    """A function that does not read the batch or the head is evaluated for one."""
    mask = mask.lowered("mask_mod", sizes)
    program = mask.program

    def planners() -> small_operators.Planners:
        refusal = isinstance(program, Opaque) and f"cannot compile mask_mod, which uses {program.cause}"
        return {"hopper": refusal or functools.partial(hopper.plan, program), "torch": lambda _: pytorch.classify}

    run = small_operators.choose("create_block_mask", program, device, scoped, planners)
    grid = new_grid(sizes, blocks, device)
    if not grid.numel():
        return grid
    batch, heads, q_len, kv_len = sizes
    distinct = (batch if program.reads("batch") else 1, heads if program.reads("head") else 1, q_len, kv_len)
    own = grid if distinct == sizes else new_grid(distinct, blocks, device)
    run(own, mask, distinct, blocks)
    return grid if own is grid else grid.copy_(own)
