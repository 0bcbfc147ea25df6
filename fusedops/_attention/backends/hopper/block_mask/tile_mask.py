"""Launches `csrc/fmha/tile_mask/`, which turns blocks and a mask function into what an attention kernel reads.

This happens before every pass. A mask function may read tensors, and nothing says reliably whether they have changed.
"""

from __future__ import annotations

import ctypes as C
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....._runtime import launch, params
from ....._runtime.arithmetic import ceil_div, round_up
from ....._runtime.compiler import Constants, Variant
from ....._runtime.params import INT, POINTER, fields
from ....functions import partial_count
from ....functions.lowering import Program
from ....functions.records import TILE, Blocks, Function, Functions, FunctionsSignature, Lists
from ....mask import FULL
from ....problem import Problem
from ..function_source import mask_header, with_captured
from ..operands import Divisor, Gate

_SLOT_BYTES, _SHARED_SLOTS, _JOB_BYTES = 512, 5, 48
_CELL_WARPS, _JOB_WARPS = 8, 4


class TileMask(C.Structure):
    _fields_ = fields(
        cells=POINTER,
        bits=POINTER,
        seen=POINTER,
        lists=POINTER,
        visits=POINTER,
        unsorted=POINTER,
        by_work=POINTER,
        heads_per_mask=Divisor,
        batch_step=INT,
        jobs=INT,
        pitch=INT,
        key_pitch=INT,
    )
    POINTERS = tuple(f"mask.{name}" for name in ("cells", "bits", "seen", "lists", "visits", "unsorted", "by_work"))


class BlockLists(C.Structure):
    _fields_ = fields(counts=POINTER, columns=POINTER, width=INT, padding=INT)

    @classmethod
    def of(cls, lists: Lists | None) -> BlockLists:
        return (
            cls() if lists is None else cls(lists.counts.data_ptr(), lists.columns.data_ptr(), lists.columns.shape[3])
        )


_CELL_FIELDS = fields(
    mask=TileMask,
    slots_taken=POINTER,
    partial=BlockLists,
    full=BlockLists,
    list_batch_step=INT,
    list_head_step=INT,
    block_rows=INT,
    tiles_down=INT,
    tiles_across=INT,
    heads=INT,
    q_len=INT,
    kv_len=INT,
    splits=INT,
    slots=INT,
    bit_rows=POINTER,
    bit_row_count=INT,
    padding=INT,
    gate=Gate,
)


class _JobParams(C.Structure):
    _fields_ = fields(mask=TileMask, all_jobs=INT, stream_tiles=INT)


ORDER = Variant("fmha/tile_mask/order.cu", "fusedops_mask_order", (), (params.header(_JobParams),))


class _CellArguments(NamedTuple):
    """What changes from call to call. A launch remembers the last of these, so they hold addresses and no tensor."""

    problem: Problem
    partial: BlockLists
    full: BlockLists
    list_shape: tuple[int, ...] | None
    block_tiles: tuple[int, int]
    slots: int


@functools.lru_cache(1024)
def cells_variant(program: Program | None, groups: int, over_keys: bool, has_bits: bool = False) -> Variant:
    captured, header = mask_header(program)
    constants: Constants = (("GROUPS", groups), ("OVER_KEYS", over_keys), ("HAS_FUNCTION", program is not None))
    constants += (("HAS_BITS", has_bits),)
    headers = (params.header(with_captured(_CELL_FIELDS, captured)), header)
    return Variant("fmha/tile_mask/cells.cu", "fusedops_mask_cells", constants, headers)


@functools.cache
def lists_variant(groups: int, over_keys: bool, step_tiles: int, is_sorted: bool) -> Variant:
    constants = (("GROUPS", groups), ("OVER_KEYS", over_keys), ("STEP_TILES", step_tiles), ("SORTED", is_sorted))
    return Variant("fmha/tile_mask/lists.cu", "fusedops_mask_lists", constants, (params.header(_JobParams),))


def _offsets(**sizes: int) -> tuple[dict[str, int], int]:
    """Returns the offsets of the parts of one buffer, and its size."""
    starts = [0, *itertools.accumulate(round_up(size, 128) for size in sizes.values())]
    return dict(zip(sizes, starts, strict=False)), starts[-1]


def mask_steps(batch: int, heads: int) -> tuple[int, int]:
    return heads if batch > 1 else 0, 1 if heads > 1 else 0


def from_bits(bits: Tensor) -> Functions:
    """`bits` is contiguous int64 `[batch or 1, heads or 1, queries or 1, tiles of keys]`, with zeros past the keys."""
    return Functions(None, Function("", (bits,)), Blocks())


def with_bits(problem: Problem, shape: Sequence[int], fills_band: bool = False) -> Problem:
    """Returns the problem that the kernels see, when bits of this shape take the place of its band and its bias."""
    signature = FunctionsSignature(masks=(shape[0], shape[1]), bit_rows=shape[2])
    signature = signature._replace(filled_band=problem.band) if fills_band else signature
    return problem._replace(band=FULL, modifiers=problem.modifiers._replace(bias=None, functions=signature))


class Builder:
    """Builds the mask for one pass of a length bucket. The forward kernel gives `step_tiles`, to get sorted lists."""

    def __init__(self, problem: Problem, groups: int, over_keys: bool, step_tiles: int = 0) -> None:
        signature, device = problem.functions, problem.device.ordinal
        assert signature is not None and signature.masks is not None
        assert signature.mask is None or isinstance(signature.mask, Program)
        batch, heads = signature.masks
        self._masks = masks = batch * heads
        self._query_tiles, self._key_tiles = tiles = ceil_div(problem.q_len, TILE), ceil_div(problem.kv_len, TILE)
        fixed_tiles, stream_tiles = tiles[::-1] if over_keys else tiles
        jobs, pitch, key_pitch = ceil_div(fixed_tiles, groups), stream_tiles + 1, self._key_tiles + groups
        self.arguments = TileMask(
            heads_per_mask=Divisor.of(problem.heads // heads),
            batch_step=mask_steps(batch, heads)[0],
            jobs=jobs,
            pitch=pitch,
            key_pitch=key_pitch,
        )

        self._zeroed, self._zeroed_bytes = _offsets(
            slots_taken=4,
            cells=4 * masks * jobs * groups * pitch,
            seen=8 * masks * key_pitch,
            visits=4 * masks * pitch,
        )
        job_bytes = _JOB_BYTES * masks * jobs
        self._written, self._written_bytes = _offsets(
            lists=4 * masks * jobs * pitch, unsorted=job_bytes, by_work=job_bytes, bits=0
        )

        self._bit_rows = signature.bit_rows
        self._captured = mask_header(signature.mask)[0]
        self._cells = launch.Launch(
            launch.load(cells_variant(signature.mask, groups, over_keys, self._bit_rows > 0), device),
            with_captured(_CELL_FIELDS, self._captured)(mask=self.arguments, heads=heads, bit_row_count=self._bit_rows),
            threads=32 * _CELL_WARPS,
            pointers=(*TileMask.POINTERS, "slots_taken", "bit_rows", "gate.gate", *self._captured.paths),
            fit=self._fit_cells,
        )
        self._lists, self._order = (
            launch.Launch(
                launch.load(variant, device),
                _JobParams(self.arguments, masks * jobs, stream_tiles),
                blocks=ceil_div(masks * jobs, _JOB_WARPS),
                threads=32 * _JOB_WARPS,
                pointers=TileMask.POINTERS,
                dependent=True,
            )
            for variant in (lists_variant(groups, over_keys, max(step_tiles, 1), step_tiles > 0), ORDER)
        )

    def _tiles_of(self, blocks: Blocks) -> tuple[int, int]:
        """Down and across a block."""
        return min(blocks.q_size // TILE, self._query_tiles), min(blocks.kv_size // TILE, self._key_tiles)

    def _partial_tiles(self, blocks: Blocks, q: Tensor) -> int:
        """A bound on them."""
        if self._bit_rows == 1:  # a tile of keys has one slot for whole tiles of queries, and one for the last
            return self._masks * 2 * self._key_tiles
        if blocks.partial is None:
            return self._masks * self._query_tiles * self._key_tiles
        counts, columns = blocks.partial
        down, across = self._tiles_of(blocks)
        for_each_block = down * across * self._masks // (counts.shape[0] * counts.shape[1])
        most = columns.numel() * for_each_block
        if partial_count.room_is_cheap(most * _SLOT_BYTES, q):
            return most
        return min(partial_count.of(blocks.partial) * for_each_block, most)

    def _fit_cells(self, cells: launch.Launch, call: _CellArguments) -> None:
        arguments, problem = cells.arguments, call.problem
        arguments.partial, arguments.full = call.partial, call.full
        if call.list_shape is not None:
            batch, heads, arguments.block_rows = call.list_shape
            arguments.list_batch_step, arguments.list_head_step = mask_steps(batch, heads)
        arguments.tiles_down, arguments.tiles_across = call.block_tiles
        arguments.q_len, arguments.kv_len, arguments.slots = problem.q_len, problem.kv_len, call.slots
        rows = self._masks * self._query_tiles
        wanted = ceil_div(4 * problem.device.multiprocessors, rows)
        arguments.splits = splits = min(wanted, ceil_div(self._key_tiles, _CELL_WARPS))
        cells.set_blocks(rows * splits)

    def __call__(
        self, problem: Problem, functions: Functions, q: Tensor, stream: int, addresses: dict[str, int]
    ) -> tuple[Tensor, Tensor]:
        """Adds the mask to `addresses`. The result must be held until the attention kernel is queued."""
        blocks = functions.blocks
        assert blocks is not None
        slots = _SHARED_SLOTS + (0 if functions.mask is None else self._partial_tiles(blocks, q))
        zeroed = q.new_zeros(self._zeroed_bytes, dtype=torch.uint8)
        written = q.new_empty(self._written_bytes + slots * _SLOT_BYTES, dtype=torch.uint8)
        for buffer, parts in ((zeroed, self._zeroed), (written, self._written)):
            base = buffer.data_ptr()
            for name, offset in parts.items():
                addresses[name] = base + offset
        partial, full = BlockLists.of(blocks.partial), BlockLists.of(blocks.full)
        list_shape = None if blocks.partial is None else blocks.partial.counts.shape
        arguments = _CellArguments(problem, partial, full, list_shape, self._tiles_of(blocks), slots)
        addresses["bit_rows"] = functions.mask.tensors[0].data_ptr() if functions.mask and self._bit_rows else 0
        self._cells(stream, addresses | self._captured.words(functions.mask), arguments)
        self._lists(stream, addresses)
        self._order(stream, addresses)
        return zeroed, written
