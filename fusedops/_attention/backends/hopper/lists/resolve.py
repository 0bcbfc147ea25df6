"""Launches `csrc/fmha/lists/resolve.cu`."""

from __future__ import annotations

import ctypes as C

import torch
from torch import Tensor

from ....._runtime import launch, params, torch_private
from ....._runtime.compiler import Variant
from ....._runtime.params import INT, INT64, POINTER, fields
from ....lists.rows import BAD_INDEX
from ....mask import ListsSignature, Mask
from ....problem import Problem
from .. import check_sequences
from ..check_sequences import SequenceCheck, sequence_addresses
from ..operands import NO_BOUND, BandBounds, Divisor

MOST_WINDOW_WORDS = 4096
_FAULTS = ("generated/list_faults.cuh", f'#define BAD_INDEX "{BAD_INDEX}"\n')


class _Params(C.Structure):
    _fields_ = fields(
        indices=POINTER,
        lists=POINTER,
        lengths=POINTER,
        index_strides=INT64 * 4,
        batch=SequenceCheck,
        band=BandBounds,
        block_size=Divisor,
        first_list=INT,
        heads=INT,
        places=INT,
        pitch=INT,
        entry_rows=INT,
        as_row_bits=INT,
        padding=INT,
    )


def _threads_and_loads(lists: ListsSignature, as_bits: bool) -> tuple[int, int]:
    """Every thread first finds its query, so few threads with many indices each make the fewest instructions."""
    if lists.places <= 64:
        return (32 if as_bits else 64), 1
    return (64, 4) if lists.places <= 256 else (128, 16) if as_bits else (256, 8)


def variant(lists: ListsSignature, as_bits: bool) -> Variant:
    threads, at_once = _threads_and_loads(lists, as_bits)
    constants = (
        ("WIDE_INDICES", lists.dtype == torch.int64),
        ("AS_BITS", as_bits),
        ("MARKS_RUNS", as_bits and lists.block_size > 1),
        ("THREADS", threads),
        ("AT_ONCE", at_once),
        ("WINDOW_WORDS", min(max(16 * threads, 1024), MOST_WINDOW_WORDS)),
    )
    headers = (params.header(_Params), check_sequences.HEADER, _FAULTS)
    return Variant("fmha/lists/resolve.cu", "fusedops_lists_resolve", constants, headers)


def _fit(start: launch.Launch, call: tuple[range, tuple[int, ...]]) -> None:
    span, start.arguments.index_strides[:] = call
    start.arguments.first_list = span.start
    start.set_blocks(len(span))


class Resolver:
    """Each list becomes `pitch` words of bits, or with `entry_rows` a table of so many rows of K."""

    def __init__(self, problem: Problem, pitch: int, entry_rows: int | None = None, as_row_bits: bool = False) -> None:
        lists, self._device = problem.lists, problem.device.ordinal
        assert lists is not None
        arguments = _Params(
            batch=SequenceCheck.of(problem),
            band=BandBounds.of(problem.band),
            heads=lists.heads,
            places=lists.places,
            block_size=Divisor.of(min(lists.block_size, NO_BOUND)),
            pitch=pitch,
            entry_rows=entry_rows or 0,
            as_row_bits=as_row_bits,
        )
        arguments.batch.fit(problem)
        self._launch = launch.Launch(
            launch.load(variant(lists, entry_rows is None), self._device),
            arguments,
            threads=_threads_and_loads(lists, entry_rows is None)[0],
            pointers=("indices", "lists", "lengths", "batch.q_start", "batch.kv_start", "batch.kv_len", "batch.pages"),
            fit=_fit,
        )

    def __call__(self, mask: Mask, span: range, into: Tensor, lengths: Tensor | None = None) -> None:
        """`span` counts the lists by batch entry, head and query."""
        assert mask.lists is not None
        indices = mask.lists.indices
        addresses = launch.addresses_of({"indices": indices, "lists": into, "lengths": lengths})
        stream = torch_private.current_stream(self._device)
        self._launch(stream, addresses | sequence_addresses(mask.seqs), (span, indices.stride()))
