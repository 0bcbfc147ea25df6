"""Launches `csrc/fmha/ragged/visible.cu`, which turns a bias or a block mask into bits."""

from __future__ import annotations

import ctypes as C
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ....._runtime import launch, params
from ....._runtime.arithmetic import ceil_div, power_of_two, round_up
from ....._runtime.compiler import Variant
from ....._runtime.params import INT, POINTER, fields
from ....adapters import Adapter
from ....call import Call
from ....functions.lowering import Program
from ....functions.records import Blocks
from ....problem import Problem
from ....strides import Operand, broadcast_strides, without_expansion
from ..block_mask.tile_mask import BlockLists, mask_steps
from ..function_source import mask_header, with_captured
from ..modifiers import StridedBias
from ..operands import BandBounds, Divisor

_BIAS_KINDS = {None: 0, torch.bool: 1, torch.float16: 2, torch.bfloat16: 3}
_MOST_WARPS, _MOST_ROWS_AT_ONCE = 8, 8
_NO_BLOCKS = Blocks()


class Visibility(C.Structure):
    _fields_ = fields(
        scores=POINTER, keys=POINTER, tiles=POINTER, batch_step=INT, head_step=INT, rows=INT, tile_pitch=INT
    )
    POINTERS = ("visibility.scores", "visibility.keys", "visibility.tiles")


_FIELDS = fields(
    visibility=Visibility,
    bias=StridedBias,
    partial=BlockLists,
    full=BlockLists,
    list_batch_step=INT,
    list_head_step=INT,
    block_rows=INT,
    block_keys=INT,
    group=Divisor,
    kv_heads=INT,
    q_len=INT,
    kv_len=INT,
    warps=INT,
    band=BandBounds,
)


@functools.lru_cache(1024)
def variant(program: Program | None, bias_dtype: torch.dtype | None, keys: int, at_once: int) -> Variant:
    captured, header = mask_header(program)
    constants = (("KEYS", keys), ("BIAS_KIND", _BIAS_KINDS[bias_dtype]), ("AT_ONCE", at_once))
    headers = (params.header(with_captured(_FIELDS, captured)), header)
    return Variant("fmha/ragged/visible.cu", "fusedops_fmha_visible", constants, headers)


class BiasInPairs(Adapter):
    """Copies an additive bias unless its keys lie in aligned pairs."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if (bias := problem.bias) is None or bias.dtype == torch.bool:
            return
        *outer_strides, key_stride = bias.strides
        if key_stride != 1 or not bias.aligned or any(size % 2 for size in (*outer_strides, problem.kv_len)):
            outer = (size if stride else 1 for size, stride in zip(bias.shape, outer_strides, strict=False))
            self._shape = (*outer, round_up(problem.kv_len, 2))
            strides = broadcast_strides(self._shape, Operand.contiguous(self._shape).strides)
            self.inner = problem.with_bias(bias._replace(strides=strides, aligned=True))

    def inputs(self, call: Call) -> Call:
        bias = call.modifiers.bias
        assert bias is not None
        return call.with_bias(bias.new_empty(self._shape)[..., : self.problem.kv_len].copy_(without_expansion(bias)))


def _masks(problem: Problem) -> tuple[int, int]:
    """Counts the different masks over the batch, and over the query heads."""
    if problem.bias is not None:
        batch_stride, head_stride, _, _ = problem.bias.strides
        return problem.batch if batch_stride else 1, problem.heads if head_stride else 1
    assert problem.functions is not None and problem.functions.masks is not None
    return problem.functions.masks


class _Sizes(NamedTuple):
    """What changes from call to call. A launch remembers the last of these, so they hold addresses and no tensor."""

    problem: Problem
    partial: BlockLists
    full: BlockLists
    list_shape: tuple[int, ...] | None
    block_keys: int


class Builder:
    """Builds the bits for any problem of a length bucket."""

    def __init__(self, problem: Problem, keys: int) -> None:
        batch, heads = _masks(problem)
        kv_heads = problem.kv_heads if heads > 1 else 1
        self._masks, self._keys, self._group = batch * kv_heads, keys, heads // kv_heads
        self._steps = mask_steps(batch, kv_heads)
        program = None if problem.functions is None else problem.functions.mask
        assert program is None or isinstance(program, Program)
        self._captured = mask_header(program)[0]
        rows = problem.q_len * self._group
        at_once = 1 if problem.bias is None else min(power_of_two(rows), _MOST_ROWS_AT_ONCE)
        warps = min(ceil_div(rows, at_once), _MOST_WARPS)
        arguments = with_captured(_FIELDS, self._captured)(
            kv_heads=kv_heads, group=Divisor.of(self._group), warps=warps, band=BandBounds.of(problem.band)
        )
        self._launch = launch.Launch(
            launch.load(variant(program, problem.bias and problem.bias.dtype, keys, at_once), problem.device.ordinal),
            arguments,
            threads=32 * warps,
            pointers=(*Visibility.POINTERS, "bias.data", *self._captured.paths),
            fit=self._fit,
        )

    def arguments(self, problem: Problem) -> Visibility:
        tile_pitch = round_up(ceil_div(problem.kv_len, self._keys), 16)
        return Visibility(None, None, None, *self._steps, problem.q_len * self._group, tile_pitch)

    def _fit(self, kernel: launch.Launch, sizes: _Sizes) -> None:
        arguments, problem = kernel.arguments, sizes.problem
        arguments.visibility, arguments.bias = self.arguments(problem), StridedBias.of(problem)
        arguments.partial, arguments.full, arguments.block_keys = sizes.partial, sizes.full, sizes.block_keys
        if sizes.list_shape is not None:
            batch, heads, arguments.block_rows = sizes.list_shape
            arguments.list_batch_step, arguments.list_head_step = mask_steps(batch, heads)
        arguments.q_len, arguments.kv_len = problem.q_len, problem.kv_len
        kernel.set_blocks(self._masks * arguments.visibility.tile_pitch)

    def __call__(self, problem: Problem, call: Call, stream: int, addresses: dict[str, int]) -> Tensor:
        """Adds the bits to `addresses`, which has the bias. The result must be held until attention is queued."""
        layout = self.arguments(problem)
        tiles = self._masks * layout.tile_pitch
        row_bytes = tiles * self._keys // 8
        bits = call.q.new_empty(tiles + (1 + layout.rows) * row_bytes, dtype=torch.uint8)
        addresses["tiles"] = bits.data_ptr()
        addresses["keys"] = addresses["tiles"] + tiles
        addresses["scores"] = addresses["keys"] + row_bytes
        functions = call.modifiers.functions
        blocks = _NO_BLOCKS if functions is None or functions.blocks is None else functions.blocks
        list_shape = None if blocks.partial is None else blocks.partial.counts.shape
        sizes = _Sizes(problem, BlockLists.of(blocks.partial), BlockLists.of(blocks.full), list_shape, blocks.kv_size)
        self._launch(stream, addresses | self._captured.words(functions and functions.mask), sizes)
        return bits
