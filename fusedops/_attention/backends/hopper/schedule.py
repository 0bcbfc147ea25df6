"""The host side of `csrc/fmha/schedule.cuh`: how jobs are counted, ordered and dealt."""

from __future__ import annotations

import ctypes as C
from typing import NamedTuple

import torch
from torch import Tensor

from ...._runtime import job_counters, launch, params
from ...._runtime.arithmetic import ceil_div
from ...._runtime.compiler import Variant
from ...._runtime.params import INT, POINTER, fields
from ...mask import Mask
from ...problem import Problem
from . import check_sequences, tuning
from .check_sequences import SequenceCheck
from .operands import NO_BOUND, BandBounds, Gate

_TABLE_ROW_INTS = 8
_TABLE_THREADS = 1024


class Order(NamedTuple):
    """See `locate` in the kernel. By default, one head follows the other."""

    section_tiles: int = 0
    last_section_tiles: int = 0
    run_tiles: int = 1

    @classmethod
    def in_sections(cls, problem: Problem, tile_bytes: int) -> Order:
        """Each has as many jobs as stream half of L2."""
        return cls(tuning.L2_SECTION_BYTES // max(tile_bytes, 1024), 3 * problem.device.multiprocessors)


def keys_ahead(problem: Problem) -> int:
    """In a dense batch, query i sees keys up to i plus this."""
    return BandBounds.of(problem.band).right + problem.band.shift(problem.q_len, problem.kv_len)


class Schedule(C.Structure):
    _fields_ = fields(
        table=POINTER,
        counter=POINTER,
        gate=Gate,
        batch=INT,
        heads=INT,
        q_rows=INT,
        kv_rows=INT,
        tiles=INT,
        section_tiles=INT,
        last_section_tiles=INT,
        run_tiles=INT,
        jobs_per_claim=INT,
        claim_ahead=INT,
        claims_first=INT,
        band=BandBounds,
    )

    def fit(self, problem: Problem) -> None:
        self.q_rows, self.kv_rows = problem.q_len, problem.kv_len


class _TableParams(C.Structure):
    _fields_ = fields(
        table=POINTER,
        q_start=POINTER,
        kv_start=POINTER,
        kv_len=POINTER,
        sequences=INT,
        q_rows=INT,
        kv_rows=INT,
        most_keys=INT,
        capacity=INT,
        tile_rows=INT,
        over_keys=INT,
        lists_hidden_keys=INT,
        tiny_rows=INT,
        padding=INT,
        band=BandBounds,
        check=SequenceCheck,
    )


TABLE = Variant("fmha/table.cu", "fusedops_fmha_table", (), (params.header(_TableParams), check_sequences.HEADER))


def most_keys(problem: Problem) -> int:
    """The kernels clip a sequence to this, so that they stay within K until the check of its length stops them."""
    return problem.max_kv_len if problem.uses_cache else problem.kv_len


def _fit_table(table: launch.Launch, problem: Problem) -> None:
    arguments = table.arguments
    arguments.sequences = problem.sequences
    arguments.q_rows = problem.q_len
    arguments.kv_rows = problem.kv_len
    arguments.most_keys = most_keys(problem)
    arguments.check.fit(problem)


class Jobs:
    """The jobs of one launch: for each of `heads`, the tiles of every sequence's queries or keys.

    `tile_rows` of 0 makes each sequence one job. `uneven` jobs are long and unequal, so each is claimed as late as
    can be. `ordered` jobs wait for earlier ones, which must then belong to a running block. `problem` has
    the bounds of a length bucket, and `prepare` takes any problem in that bucket. With `follows_own_kernel`, an earlier
    kernel of the call has waited for the lengths, so their table is made beside it.
    """

    POINTERS = ("schedule.table", "schedule.counter")
    GATE = "schedule.gate.gate"

    def __init__(
        self,
        problem: Problem,
        kernel: launch.LoadedKernel,
        *,
        heads: int,
        tile_rows: int,
        over_keys: bool,
        order: Order,
        uneven: bool,
        ordered: bool = False,
        follows_own_kernel: bool = False,
    ) -> None:
        rows, longest = (problem.kv_len, problem.max_kv_len) if over_keys else (problem.q_len, problem.max_q_len)
        tiles = ceil_div(rows, tile_rows) if tile_rows else 1
        # A packed batch ends on its shortest sequences anyway.
        last_section = max(order.section_tiles, order.last_section_tiles) if problem.packing is None else 0
        self.schedule = Schedule(
            gate=Gate.of(problem.bias is not None),
            batch=problem.batch,
            heads=heads,
            tiles=tiles,
            section_tiles=order.section_tiles,
            last_section_tiles=last_section,
            run_tiles=order.run_tiles,
            band=BandBounds.of(problem.band),
        )
        self._device = job_counters.device_of(kernel.device)
        self._table = None
        if problem.packing is not None:
            # Gappy keys may overlap, so their tiles are bounded only sequence by sequence.
            spaced = over_keys and problem.uses_cache and tile_rows
            tiles = 2 + (problem.sequences * ceil_div(longest, tile_rows) if spaced else problem.sequences + tiles)
            lists_hidden_keys = over_keys and problem.hides_packed_keys and not problem.uses_cache
            tiles += problem.sequences * lists_hidden_keys
            arguments = _TableParams(
                capacity=tiles,
                lists_hidden_keys=lists_hidden_keys,
                tile_rows=tile_rows,
                tiny_rows=tuning.TINY_JOB_ROWS,
                over_keys=over_keys,
                band=self.schedule.band,
                check=SequenceCheck.of(problem),
            )
            self._table_ints = (tiles + 1) * _TABLE_ROW_INTS
            self._table = launch.Launch(
                launch.load(TABLE, kernel.device),
                arguments,
                blocks=max(check_sequences.count_blocks(problem, _TABLE_THREADS), 1),
                threads=_TABLE_THREADS,
                pointers=("table", "q_start", "kv_start", "kv_len", *SequenceCheck.POINTERS),
                dependent=follows_own_kernel,
                fit=_fit_table,
            )
        self.most = tiles * problem.batch * heads

        waves = self.most // problem.device.multiprocessors
        streamed = problem.max_q_len if over_keys else problem.max_kv_len
        self._counters = (
            job_counters.of(kernel) if uneven or ordered or waves >= tuning.LEAST_WAVES_FOR_A_COUNTER else None
        )
        # In a packed batch, the table says which jobs are tiny.
        may_be_tiny = problem.packing is not None or (streamed <= tuning.TINY_JOB_ROWS and not uneven)
        self.schedule.jobs_per_claim = min(waves // tuning.LEAST_CLAIMS + 1, 32) if may_be_tiny and not ordered else 1
        self.schedule.claim_ahead = 2 if uneven or streamed >= tuning.LONG_JOB_ROWS else NO_BOUND
        self.schedule.claims_first = ordered or (
            streamed >= tuning.LONG_JOB_ROWS and waves >= tuning.LEAST_WAVES_FOR_A_COUNTER
        )

    def prepare(self, problem: Problem, mask: Mask, stream: int, addresses: dict[str, int]) -> Tensor | None:
        """Adds the table and the counter to `addresses`. The result must be held until the launch is queued."""
        addresses["table"] = addresses["counter"] = 0
        if self._table is not None and (seqs := mask.seqs) is not None:
            table = torch.empty(self._table_ints, dtype=torch.int32, device=self._device)
            addresses["table"] = table.data_ptr()
            addresses["q_start"] = seqs.q_start.data_ptr()
            addresses["kv_start"] = seqs.kv_start.data_ptr()
            addresses["kv_len"] = 0 if seqs.kv_len is None else seqs.kv_len.data_ptr()
            addresses["pages"] = 0
            self._table(stream, addresses, problem)
            if self._counters is not None:  # the table starts with one
                addresses["counter"] = addresses["table"]
            return table
        if self._counters is None:
            return None
        addresses["counter"], held = self._counters.take(stream)
        return held
