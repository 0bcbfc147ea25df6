"""Launches `csrc/fmha/guard.cu`, which makes a bias readable and the keys that it hides harmless."""

from __future__ import annotations

import ctypes as C
import functools
import math

import torch

from ...._runtime import launch, params, torch_private
from ...._runtime.arithmetic import ceil_div, round_up
from ...._runtime.compiler import Variant
from ...._runtime.params import INT, INT64, POINTER, fields
from ...adapters import Adapter
from ...call import Call
from ...problem import Problem
from ...strides import Operand, broadcast_strides
from .operands import ELEMENTS, Strided
from .schedule import keys_ahead

_THREADS, _KEYS_PER_BLOCK, _ROWS_PER_WARP, _RUN = 256, 32, 4, 256


class _Params(C.Structure):
    _fields_ = fields(
        v=Strided,
        k=Strided,
        v_copy=POINTER,
        k_copy=POINTER,
        bias=POINTER,
        bias_copy=POINTER,
        bias_strides=INT64 * 4,
        bias_sizes=INT * 3,
        bias_pitch=INT,
        value_dim=INT,
        head_dim=INT,
        key_blocks=INT,
        batch=INT,
        q_rows=INT,
        kv_rows=INT,
        kv_heads=INT,
        heads_per_kv=INT,
        keys_ahead=INT,
    )


def variant(dtype: torch.dtype, boolean: bool) -> Variant:
    constants = (("ELEMENT", ELEMENTS[dtype]), ("BOOLEAN", boolean))
    return Variant("fmha/guard.cu", "fusedops_fmha_guard", constants, (params.header(_Params),))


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
        self.inner = problem.with_bias(bias)._replace(operands=(q, new_k if with_k else k, new_v))

        key_blocks = ceil_div(problem.batch * problem.kv_len * problem.kv_heads, _KEYS_PER_BLOCK)
        warps = 0 if readable else math.prod(sizes[:2]) * ceil_div(sizes[2], _ROWS_PER_WARP) * ceil_div(pitch, _RUN)
        arguments = _Params(
            v=Strided.of(v.strides),
            k=Strided.of(k.strides),
            bias_strides=given.strides,
            bias_sizes=sizes,
            bias_pitch=pitch,
            value_dim=problem.value_dim,
            head_dim=problem.head_dim,
            key_blocks=key_blocks,
            batch=problem.batch,
            q_rows=problem.q_len,
            kv_rows=problem.kv_len,
            kv_heads=problem.kv_heads,
            heads_per_kv=problem.heads // problem.kv_heads,
            keys_ahead=keys_ahead(problem),
        )
        self._launch = launch.Launch(
            launch.load(variant(problem.dtype, given.dtype == torch.bool), problem.device.ordinal),
            arguments,
            blocks=key_blocks * (1 + with_k) + ceil_div(warps, _THREADS // 32),
            threads=_THREADS,
            pointers=("v.data", "k.data", "v_copy", "k_copy", "bias", "bias_copy"),
        )

    def inputs(self, call: Call) -> Call:
        q, k, v = call.operands
        v_copy = v.new_empty(v.shape)
        k_copy = k.new_empty(k.shape) if self._with_k else None
        bias_copy = None if self._copy_shape is None else q.new_empty(self._copy_shape)
        sources = {"v": v, "k": k if self._with_k else None, "bias": call.modifiers.bias}
        copies = {"v_copy": v_copy, "k_copy": k_copy, "bias_copy": bias_copy}
        self._launch(torch_private.current_stream(self.problem.device.ordinal), launch.addresses_of(sources | copies))
        call = call.with_operands(q, k if k_copy is None else k_copy, v_copy)
        return call if bias_copy is None else call.with_bias(bias_copy)


GuardValues = functools.partial(_Guard, with_k=False)
"""This serves the forward kernel, which selects the scores that the bias hides and so needs no clean K."""
GuardKeysAndValues = functools.partial(_Guard, with_k=True)
