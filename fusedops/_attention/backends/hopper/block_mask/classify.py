"""Launches `csrc/fmha/tile_mask/classify.cu`, which finds the class of every block of a mask."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ....._runtime import launch, params, torch_private
from ....._runtime.arithmetic import ceil_div
from ....._runtime.compiler import Variant
from ....._runtime.device import Device
from ....._runtime.params import INT, INT64, POINTER, fields
from ....functions.lowering import Program
from ....functions.records import Blocks, Function, ScoreShape
from ..function_source import mask_header, with_captured

_WARPS = 8
_FIELDS = fields(
    classes=POINTER, blocks=INT64, heads=INT, rows=INT, columns=INT, q_len=INT, kv_len=INT, q_size=INT, kv_size=INT
)


def variant(program: Program) -> Variant:
    captured, header = mask_header(program)
    headers = (params.header(with_captured(_FIELDS, captured)), header)
    return Variant("fmha/tile_mask/classify.cu", "fusedops_mask_classify", (("OVER_KEYS", False),), headers)


def _fit(start: launch.Launch, call: tuple[torch.Size, ScoreShape, tuple[int, int]]) -> None:
    shape, sizes, block_size = call
    arguments = start.arguments
    arguments.blocks = shape.numel()
    _, arguments.heads, arguments.rows, arguments.columns = shape
    _, _, arguments.q_len, arguments.kv_len = sizes
    arguments.q_size, arguments.kv_size = block_size
    start.set_blocks(ceil_div(shape.numel(), _WARPS))


def plan(program: Program, device: Device) -> Callable[[Tensor, Function, ScoreShape, Blocks], None]:
    """A function that fills a grid."""
    captured = mask_header(program)[0]
    start = launch.Launch(
        launch.load(variant(program), device.ordinal),
        with_captured(_FIELDS, captured)(),
        threads=32 * _WARPS,
        pointers=("classes", *captured.paths),
        fit=_fit,
    )

    def run(grid: Tensor, function: Function, sizes: ScoreShape, blocks: Blocks) -> None:
        addresses = captured.words(function) | {"classes": grid.data_ptr()}
        start(torch_private.current_stream(device.ordinal), addresses, (grid.shape, sizes, blocks[:2]))

    return run
