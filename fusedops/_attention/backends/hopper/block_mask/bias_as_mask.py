"""Takes a bias that only hides keys as a tile mask, so that the kernels skip tiles and read no bias.

Whether an additive bias is such a mask is known only on the device. So the kernels for any bias are queued too, with
the same results, and a gate lets one of the two do the work.
"""

from __future__ import annotations

import ctypes as C
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....._runtime import launch, params, torch_private
from ....._runtime.arithmetic import ceil_div, power_of_two
from ....._runtime.compiler import Variant
from ....._runtime.params import INT, INT64, POINTER, fields
from ....call import Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ....functions import partial_count
from ....functions.records import TILE
from ....mask import FULL, MOST_DECODED_QUERIES
from ....problem import Problem
from .. import tuning
from ..backward.tiles import Form, possible_forms
from ..modifiers import Flags
from ..operands import ELEMENTS
from ..schedule import keys_ahead
from . import tile_mask

_KEYS_PER_THREAD, _MOST_THREADS = 32, 256


class _Params(C.Structure):
    _fields_ = fields(
        bias=POINTER,
        bit_rows=POINTER,
        is_general=POINTER,
        bias_strides=INT64 * 4,
        heads=INT,
        rows=INT,
        kv_len=INT,
        pitch=INT,
        threads=INT,
        keys_ahead=INT,
    )


def variant(dtype: torch.dtype, boolean: bool, aligned: bool) -> Variant:
    constants = (("ELEMENT", ELEMENTS[dtype]), ("BOOLEAN", boolean), ("ALIGNED", aligned))
    return Variant("fmha/tile_mask/pack.cu", "fusedops_mask_pack", constants, (params.header(_Params),))


def _bits_shape(problem: Problem) -> tuple[int, ...]:
    assert problem.bias is not None
    batch, head, row, _ = problem.bias.strides
    rows = problem.q_len if row or problem.band != FULL else 1
    return problem.batch if batch else 1, problem.heads if head else 1, rows, ceil_div(problem.kv_len, TILE)


def _may_be_a_mask(problem: Problem) -> bool:
    """A bias that is learned, or that differs between heads, is seldom one. Two passes cannot share sums or sinks."""
    bias = problem.bias
    assert bias is not None
    if bias.dtype == torch.bool:
        return problem.modifiers.has_only("bias", "softcap", "sinks")
    is_shared = not (bias.needs_gradient or bias.strides[1] or problem.deterministic)
    return is_shared and problem.modifiers.has_only("bias", "softcap")


def gains(problem: Problem, backward: bool) -> bool:
    """Few queries have a forward kernel of their own. A backward pass spends a whole tile on them."""
    bias = problem.bias
    if bias is None or problem.dropout or problem.is_quantized or not _may_be_a_mask(problem):
        return False
    # The bits must not be far larger than the bias.
    if not all(bias.strides[2:]) and 8 * math.prod(_bits_shape(problem)) > partial_count.CHEAP_BYTES:
        return False
    scores = problem.batch * problem.heads * max(problem.q_len, backward * TILE) * problem.kv_len
    is_step = problem.q_len <= MOST_DECODED_QUERIES
    is_long = (backward or not is_step) and problem.kv_len >= tuning.LEAST_KEYS_FOR_TILES
    # A step's backward pass waits for memory, and with a bias it may read the keys twice.
    forms_with_a_bias = possible_forms(problem.head_dim, problem.value_dim, Flags(bias=True))
    saves_a_pass = backward and is_step and Form.TWO_PASS in forms_with_a_bias
    return (is_long or saves_a_pass) and scores >= tuning.LEAST_SCORES_FOR_TILES[bias.dtype != torch.bool]


class _Packer:
    def __init__(self, problem: Problem) -> None:
        bias = problem.bias
        assert bias is not None
        self.is_boolean = bias.dtype == torch.bool
        self._shape = batch, heads, rows, tiles = _bits_shape(problem)
        self._device = problem.device.ordinal
        self.inner = tile_mask.with_bits(problem, self._shape)
        threads = min(max(power_of_two(ceil_div(problem.kv_len, _KEYS_PER_THREAD)), 32), _MOST_THREADS)
        self._launch = launch.Launch(
            launch.load(variant(problem.dtype, self.is_boolean, bias.has_aligned_rows), self._device),
            _Params(
                None, None, None, bias.strides, heads, rows, problem.kv_len, 8 * tiles, threads, keys_ahead(problem)
            ),
            blocks=batch * heads * rows,
            threads=threads,
            pointers=("bias", "bit_rows", "is_general"),
        )

    def __call__(self, call: Call) -> tuple[Call, Tensor | None]:
        """Returns the call with bits in place of its bias, and for an additive one the word of the gate."""
        bits = call.q.new_empty(self._shape, dtype=torch.int64)
        gate = None if self.is_boolean else call.q.new_zeros(1, dtype=torch.int32)
        addresses = launch.addresses_of({"bias": call.modifiers.bias, "bit_rows": bits, "is_general": gate})
        self._launch(torch_private.current_stream(self._device), addresses)
        return call._replace(modifiers=call.modifiers._replace(bias=None, functions=tile_mask.from_bits(bits))), gate


def plan_forward(problem: Problem, plan: Callable[[Problem], Kernel[Forward]]) -> Kernel[Forward]:
    pack = _Packer(problem)
    tiled: Any = plan(pack.inner).run
    biased: Any = None if pack.is_boolean else plan(problem).run

    def run(call: Call, out: Tensor | None = None) -> Outputs:
        masked, gate = pack(call)
        if gate is None:
            return tiled(masked, out)
        results = tiled(masked, out, None, gate.data_ptr())
        return biased(call, results.out, results.lse, gate.data_ptr())

    return Kernel(run, takes_any_view=True)


def plan_backward(problem: Problem, plan: Callable[[Problem], Kernel[Backward]]) -> Kernel[Backward]:
    pack = _Packer(problem)
    tiled: Any = plan(pack.inner).run
    biased: Any = None if pack.is_boolean else plan(problem).run

    def run(saved: Saved) -> Grads:
        masked, gate = pack(saved.call)
        if gate is None:
            return tiled(saved._replace(call=masked))
        grads = tiled(saved._replace(call=masked), (), gate.data_ptr())
        return biased(saved, grads[:3], gate.data_ptr())

    return Kernel(run)
