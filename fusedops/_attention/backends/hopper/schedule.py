"""The host side of `csrc/fmha/schedule.cuh`: how jobs are counted, ordered and dealt."""

from __future__ import annotations

import ctypes as C
import functools
import itertools

import torch
from torch import Tensor

from ...._runtime import launch
from ...._runtime.arithmetic import ceil_div
from ...._runtime.compiler import Variant
from ...._runtime.launch import params_bytes
from ...mask import Mask
from ...problem import Problem

_NO_BOUND = 1 << 29
_TABLE_ROW_INTS = 8
_TABLE_THREADS = 1024

_L2_BUDGET = 24 << 20


def section_tiles(tile_bytes: int) -> int:
    """As many jobs as stream half of L2."""
    return _L2_BUDGET // max(tile_bytes, 1024)


def reach(problem: Problem) -> int:
    """In a dense batch, query i sees keys up to i plus this."""
    return Band.of(problem).right + problem.band.shift(problem.q_len, problem.kv_len)


class Band(C.Structure):
    _fields_ = (("left", C.c_int), ("right", C.c_int), ("bottom_right", C.c_int))

    @classmethod
    def of(cls, problem: Problem) -> Band:
        left, right, bottom_right = problem.band
        return cls(_NO_BOUND if left is None else left, _NO_BOUND if right is None else right, bottom_right)


class Schedule(C.Structure):
    _fields_ = (
        ("table", C.c_void_p),
        ("counter", C.c_void_p),
        *(
            (name, C.c_int)
            for name in ("batch", "heads", "q_rows", "kv_rows", "tiles", "section_tiles", "last_section_tiles")
        ),
        ("band", Band),
    )


class _TableParams(C.Structure):
    _fields_ = (
        *((name, C.c_void_p) for name in ("table", "q_start", "kv_start", "kv_len")),
        *((name, C.c_int) for name in ("sequences", "q_rows", "kv_rows", "capacity", "tile_rows", "over_keys")),
        ("band", Band),
    )


TABLE = Variant("fmha/table.cu", "fusedops_fmha_table", (params_bytes(_TableParams),))


class _Counters:
    """Hands each stream one of the job counters in a kernel's module. A launch leaves its counter at zero."""

    def __init__(self, kernel: launch.Kernel) -> None:
        address, size = kernel.symbol("fusedops_job_counters")
        self._free, self._end = itertools.count(address, 4), address + size
        self._by_stream: dict[int, int] = {}

    def address(self, stream: int) -> int:
        """Zero once all are taken."""
        if stream not in self._by_stream:
            if (address := next(self._free)) >= self._end:
                return 0
            self._by_stream.setdefault(stream, address)
        return self._by_stream[stream]


_counters = functools.cache(_Counters)


class Jobs:
    """The jobs of one launch: for each of `heads`, the tiles of every sequence's queries or keys.

    `tile_rows` of 0 makes each sequence one job. `dynamic` deals jobs from a counter, which pays when
    they are long and unequal.
    """

    POINTERS = ("schedule.table", "schedule.counter")

    def __init__(
        self,
        problem: Problem,
        kernel: launch.Kernel,
        *,
        heads: int,
        tile_rows: int,
        over_keys: bool,
        section: int,
        dynamic: bool,
    ) -> None:
        rows, longest = (problem.kv_len, problem.max_kv_len) if over_keys else (problem.q_len, problem.max_q_len)
        tiles = ceil_div(rows, tile_rows) if tile_rows else 1
        # A packed batch ends on its shortest sequences anyway.
        last_section = max(section, 3 * problem.device.multiprocessors) if section and problem.packing is None else 0
        self.schedule = Schedule(
            None,
            None,
            problem.batch,
            heads,
            problem.q_len,
            problem.kv_len,
            tiles,
            section,
            last_section,
            Band.of(problem),
        )
        self._device = torch.device("cuda", kernel.device)
        self._counters = _counters(kernel) if dynamic else None
        self._table = None
        if problem.packing is not None:
            # Gappy keys may overlap, so their tiles are bounded only sequence by sequence.
            spaced = over_keys and problem.uses_cache and tile_rows
            tiles = 2 + (problem.sequences * ceil_div(longest, tile_rows) if spaced else problem.sequences + tiles)
            params = _TableParams(
                None,
                None,
                None,
                None,
                problem.sequences,
                problem.q_len,
                problem.table_width * problem.packing.page_size or problem.kv_len,
                tiles,
                tile_rows,
                over_keys,
                Band.of(problem),
            )
            self._table_ints = (tiles + 1) * _TABLE_ROW_INTS
            self._table = launch.Launch(
                launch.load(TABLE, kernel.device),
                params,
                blocks=1,
                threads=_TABLE_THREADS,
                pointers=("table", "q_start", "kv_start", "kv_len"),
            )
        self.most = tiles * problem.batch * heads

    def prepare(self, mask: Mask, stream: int) -> tuple[int, int, Tensor | None]:
        """The addresses of the table and the counter, and a tensor to hold until the launch is queued."""
        if self._table is not None and (seqs := mask.seqs) is not None:
            table = torch.empty(self._table_ints, dtype=torch.int32, device=self._device)
            address, lengths = table.data_ptr(), 0 if seqs.kv_len is None else seqs.kv_len.data_ptr()
            starts = seqs.kv_start.data_ptr() if seqs.page_table is None else 0
            self._table(stream, (address, seqs.q_start.data_ptr(), starts, lengths))
            return address, 0 if self._counters is None else address, table
        if self._counters is None:
            return 0, 0, None
        # A graph may be replayed on any stream, beside other graphs, so it gets a counter of its own.
        if not torch._C._cuda_isCurrentStreamCapturing() and (address := self._counters.address(stream)):
            return 0, address, None
        counter = torch.zeros(1, dtype=torch.int32, device=self._device)
        return 0, counter.data_ptr(), counter
