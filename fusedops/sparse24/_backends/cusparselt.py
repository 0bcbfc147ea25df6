"""Our packing kernels, and PyTorch's cuSPARSELt calls for the product.

cuSPARSELt's format is opaque, so a matrix is unpacked and compressed by the library itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..._runtime import torch_private
from ..._runtime.arithmetic import round_up
from ..._runtime.device import Device
from ..._runtime.dispatch import borrowed
from ..._runtime.tracing import is_capturing
from .._format import SQUARE
from . import packing

_compressed = WeakTensorKeyDictionary()
"""This keeps the compressed form of values that will never change, by the stream that made it."""
_frozen_states = WeakTensorKeyDictionary()
"""A parameter's compressed form holds while its address and its version stay these."""


def keep_compressed(*values: Tensor) -> None:
    """Declares that nothing will write to these values again. A CUDA graph that made them would."""
    if values[0].is_cuda and not is_capturing(values[0].get_device()):
        for each in values:
            _compressed[each] = {}


def _product(
    device: Device, values: Tensor, meta: Tensor, rows: int, dense: Tensor, bias: Tensor | None, transposed: bool
) -> Callable[..., Any]:
    depth, columns = dense.shape[transposed], dense.shape[not transposed]
    all_rows, all_depth, all_columns = round_up(rows, SQUARE), round_up(depth, SQUARE), round_up(columns, 16)
    unpack = packing.PLANNERS["unpack"](device, values, meta, all_rows, all_depth)
    shape = (all_columns, all_depth) if transposed else (all_depth, all_columns)
    # The library ignores strides: it takes an operand for contiguous, or else for exactly transposed.
    as_it_is = dense.shape == shape and dense.data_ptr() % 16 == 0 and dense.stride() in ((shape[1], 1), (1, shape[0]))

    def compress(values: Tensor, meta: Tensor) -> Tensor:
        if isinstance(values, torch.nn.Parameter) and not values.is_inference():  # that of a frozen layer
            state = (values.data_ptr(), torch_private.version(values))
            if _frozen_states.get(values) != state:
                _frozen_states[values], _compressed[values] = state, {}
        known = None if is_capturing(device.ordinal) else _compressed.get(values)
        known, stream = {} if known is None else known, torch_private.current_stream(device.ordinal)
        if stream not in known:
            known[stream] = torch_private.cusparselt_compress(unpack(values, meta))
        return known[stream]

    def product(values: Tensor, meta: Tensor, _: int, dense: Tensor, bias: Tensor | None, __: bool) -> Tensor:
        if not as_it_is:
            padded = dense.new_zeros(shape)
            padded[: dense.shape[0], : dense.shape[1]] = dense
            dense = padded
        # Algorithm 0, the default: some others are known to give wrong products on some runs.
        with torch.cuda.device(device.ordinal):
            if transposed:
                bias = None if bias is None else F.pad(bias, (0, all_rows - rows))
                out = torch_private.cusparselt_multiply(compress(values, meta), dense.t(), bias, transpose_result=True)
                return out[:columns, :rows].contiguous()
            out = torch_private.cusparselt_multiply(compress(values, meta), dense)[:rows, :columns]
        return (out if bias is None else out + bias).contiguous()

    return product


PLANNERS: dict[str, Callable[..., Callable[..., Any]]] = packing.PLANNERS | {
    "product": lambda *arguments: borrowed(_product(*arguments)),
    "masked_product": packing.plan_masking_after_product,
}


def objections(step: str, device: Device, dtype: torch.dtype) -> list[str]:
    if device.arch < 80:
        return [f"needs an NVIDIA GPU with sparse tensor cores (sm80 or later), not {device}"]
    if step.endswith("product") and not torch.backends.cusparselt.is_available():
        return ["this build of PyTorch has no cuSPARSELt"]
    return packing.dtype_objections(step, dtype)
