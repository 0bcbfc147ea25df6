"""Launches `csrc/fmha/guard.cu`, which makes a bias readable and the keys that it hides harmless."""

from __future__ import annotations

import ctypes as C
import functools
import math

import torch
from torch import Tensor

from ...._runtime import launch
from ...._runtime.arithmetic import ceil_div, round_up
from ...._runtime.compiler import Variant
from ...adapters.shapes import Adapter, Inputs
from ...mask import Mask
from ...problem import Operand, Problem, broadcast_strides
from .modifiers import addresses
from .operands import ELEMENTS, Strided
from .schedule import reach

_THREADS, _KEYS_PER_BLOCK, _ROWS_PER_WARP, _RUN = 256, 32, 4, 256


class _Params(C.Structure):
    _fields_ = (
        *((name, Strided) for name in ("v", "k")),
        *((name, C.c_void_p) for name in ("v_copy", "k_copy", "bias", "bias_copy")),
        ("bias_strides", C.c_int64 * 4),
        ("bias_sizes", C.c_int * 3),
        *((name, C.c_int) for name in ("bias_pitch", "value_dim", "head_dim", "key_blocks", "batch", "q_rows")),
        *((name, C.c_int) for name in ("kv_rows", "kv_heads", "heads_per_kv", "reach", "unused")),
    )


def variant(dtype: torch.dtype, boolean: bool) -> Variant:
    constants = (("ELEMENT", ELEMENTS[dtype]), ("BOOLEAN", boolean), launch.params_bytes(_Params))
    return Variant("fmha/guard.cu", "fusedops_fmha_guard", constants)


class _Guard(Adapter):
    def __init__(self, problem: Problem, with_k: bool) -> None:
        super().__init__(problem)
        if (given := problem.bias) is None:
            return
        bias, (*outer, last) = given, given.strides
        readable = bias.dtype != torch.bool and bias.aligned and last == 1 and not any(stride % 8 for stride in outer)
        full = (problem.batch, problem.heads, problem.q_len)
        sizes = tuple(size if stride else 1 for size, stride in zip(full, outer, strict=True))
        pitch = round_up(problem.kv_len, 16)
        self._with_k, self._copy_shape = with_k, None if readable else (*sizes, pitch)
        if not readable:
            strides = broadcast_strides((*sizes, pitch), Operand.contiguous((*sizes, pitch)).strides)
            bias = bias._replace(dtype=problem.dtype, strides=strides, aligned=True)
        (q, k, v), (_, new_k, new_v) = problem.operands, problem.with_contiguous_operands().operands
        self.inner = problem._replace(operands=(q, new_k if with_k else k, new_v), bias=bias)

        key_blocks = ceil_div(problem.batch * problem.kv_len * problem.kv_heads, _KEYS_PER_BLOCK)
        warps = 0 if readable else math.prod(sizes[:2]) * ceil_div(sizes[2], _ROWS_PER_WARP) * ceil_div(pitch, _RUN)
        params = _Params(
            Strided.of(v.strides), Strided.of(k.strides), None, None, None, None, given.strides, sizes, pitch,
            problem.value_dim, problem.head_dim, key_blocks, problem.batch, problem.q_len, problem.kv_len,
            problem.kv_heads, problem.heads // problem.kv_heads, reach(problem),
        )  # fmt: skip
        self._launch = launch.Launch(
            launch.load(variant(problem.dtype, given.dtype == torch.bool), problem.device.ordinal),
            params,
            blocks=key_blocks * (1 + with_k) + ceil_div(warps, _THREADS // 32),
            threads=_THREADS,
            pointers=("v.data", "k.data", "v_copy", "k_copy", "bias", "bias_copy"),
        )

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Inputs:
        new_v, new_k = v.new_empty(v.shape), k.new_empty(k.shape) if self._with_k else None
        copy = None if self._copy_shape is None else q.new_empty(self._copy_shape)
        stream = launch.current_stream(self.problem.device.ordinal)
        self._launch(stream, addresses(v, k if self._with_k else None, new_v, new_k, mask.bias, copy))
        return q, k if new_k is None else new_k, new_v, mask if copy is None else mask._replace(bias=copy)


GuardValues = functools.partial(_Guard, with_k=False)
"""For the forward kernel, which selects the scores that the bias hides and so needs no clean K."""
GuardKeysAndValues = functools.partial(_Guard, with_k=True)
