"""Launches `csrc/fmha/guard.cu`, which makes a bias readable and finds the harmful keys that it or lists hide."""

from __future__ import annotations

import ctypes as C
import math

import torch
from torch import Tensor

from ...._runtime import launch, params
from ...._runtime.arithmetic import ceil_div, round_up
from ...._runtime.compiler import Variant
from ...._runtime.params import INT, INT64, POINTER, fields
from ...functions.records import TILE
from ...problem import Problem
from ...strides import Operand, broadcast_strides
from .block_mask.tile_mask import TileMask
from .operands import ELEMENTS, Divisor, Gate, Strided
from .schedule import keys_ahead

_THREADS, _ROWS_PER_WARP, _RUN = 256, 4, 256
_MOST_JOB_KEYS = 192


class _Params(C.Structure):
    _fields_ = fields(
        v=Strided,
        k=Strided,
        seen=POINTER,
        bias=POINTER,
        bias_copy=POINTER,
        bias_strides=INT64 * 4,
        bias_sizes=INT * 3,
        bias_pitch=INT,
        value_dim=INT,
        head_dim=INT,
        key_pitch=INT,
        key_blocks=INT,
        batch=INT,
        q_rows=INT,
        kv_rows=INT,
        kv_heads=INT,
        heads_per_kv=INT,
        keys_ahead=INT,
        gate=Gate,
    )


def variant(dtype: torch.dtype, boolean: bool, listed: bool = False) -> Variant:
    constants = (("ELEMENT", ELEMENTS[dtype]), ("BOOLEAN", boolean), ("LISTED", listed))
    return Variant("fmha/guard.cu", "fusedops_fmha_guard", constants, (params.header(_Params),))


def mask_of(problem: Problem) -> TileMask:
    """Returns the layout of `seen`, which reaches as far past the keys as a job may."""
    key_pitch = ceil_div(problem.kv_len + _MOST_JOB_KEYS, TILE)
    return TileMask(heads_per_mask=Divisor.of(1), batch_step=problem.kv_heads, key_pitch=key_pitch)


def is_needed(problem: Problem) -> bool:
    return problem.bias is not None or problem.lists is not None


class Guard:
    """The forward kernel selects the scores that the bias hides, so it needs no clean K."""

    def __init__(self, problem: Problem, with_k: bool) -> None:
        self.inner = problem
        self._copy_shape: tuple[int, ...] | None = None
        mask = mask_of(problem)
        self._words = problem.batch * problem.kv_heads * mask.key_pitch
        _, k, v = problem.operands
        arguments = _Params(
            v=Strided.of(v.strides),
            k=Strided.of(k.strides),
            value_dim=problem.value_dim,
            head_dim=problem.head_dim,
            key_pitch=mask.key_pitch * TILE,
            key_blocks=ceil_div(self._words * TILE, _THREADS),
            batch=problem.batch,
            q_rows=problem.q_len,
            kv_rows=problem.kv_len,
            kv_heads=problem.kv_heads,
            heads_per_kv=problem.heads // problem.kv_heads,
            keys_ahead=keys_ahead(problem),
            gate=Gate.of(has_bias=True),
        )
        copying_blocks = 0
        if problem.lists is None:
            copying_blocks = self._plan_bias(problem, arguments)
        else:  # they are a bias of single bits, for each key head
            entry, row, head = (32 * words for words in problem.lists.bit_strides)
            arguments.bias_strides, arguments.heads_per_kv = (entry, head, row, 1), 1
        is_boolean = problem.bias is not None and problem.bias.dtype == torch.bool
        self._launch = launch.Launch(
            launch.load(variant(problem.dtype, is_boolean, problem.lists is not None), problem.device.ordinal),
            arguments,
            blocks=arguments.key_blocks + copying_blocks,
            threads=_THREADS,
            pointers=("v.data", *["k.data"] * with_k, "seen", "bias", "bias_copy", "gate.gate"),
            sources=None if problem.lists is None else {"bias": "listed"},
        )

    def _plan_bias(self, problem: Problem, arguments: _Params) -> int:
        """Returns the blocks that copy it."""
        bias = problem.bias
        assert bias is not None
        arguments.bias_strides = bias.strides
        if bias.dtype != torch.bool and bias.has_aligned_rows:
            return 0
        full = (problem.batch, problem.heads, problem.q_len)
        sizes = tuple(size if stride else 1 for size, stride in zip(full, bias.strides, strict=False))
        pitch = round_up(problem.kv_len, 16)
        arguments.bias_sizes, arguments.bias_pitch = sizes, pitch
        self._copy_shape = shape = (*sizes, pitch)
        strides = broadcast_strides(shape, Operand.contiguous(shape).strides)
        self.inner = problem.with_bias(bias._replace(dtype=problem.dtype, strides=strides, aligned=True))
        warps = math.prod(sizes[:2]) * ceil_div(sizes[2], _ROWS_PER_WARP) * ceil_div(pitch, _RUN)
        return ceil_div(warps, _THREADS // 32)

    def __call__(self, q: Tensor, stream: int, addresses: dict[str, int]) -> tuple[Tensor, Tensor | None]:
        """Adds `seen` and the readable bias to `addresses`. The result must be held until attention is queued."""
        seen = q.new_empty(self._words, dtype=torch.int64)
        copy = None if self._copy_shape is None else q.new_empty(self._copy_shape)
        addresses |= launch.addresses_of({"seen": seen, "bias_copy": copy})
        self._launch(stream, addresses)
        if copy is not None:
            addresses["bias"] = addresses["bias_copy"]
        return seen, copy
