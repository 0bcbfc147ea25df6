"""Launches the kernels of `kernels.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ..._attention.mask import Sequences
from ..._runtime.tracing import is_ordinary_backward
from ..._runtime.triton_launch import launch
from .._rotation import Rotation
from . import kernels, pytorch

_GATE_BLOCK = 1024


def _gate(out: Tensor | None, both: Tensor, d_out: Tensor | None, d_both: Tensor | None) -> None:
    rows, width = both.shape[0], both.shape[1] // 2
    halves = (None, None) if d_both is None else (d_both, d_both[:, width:])
    work = tl.float64 if both.dtype == torch.float64 else tl.float32
    arguments = (out, both, both[:, width:], d_out, *halves, 2 * width, width)
    launch(kernels.gate, rows * -(-width // _GATE_BLOCK), both, *arguments, WORK=work, BLOCK=_GATE_BLOCK)


class Gate(torch.autograd.Function):
    """`silu(a) * b` for the two halves of a contiguous matrix. Only that matrix is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        out = both.new_empty(both.shape[0], both.shape[1] // 2)
        _gate(out, both, None, None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:  # type: ignore[override]
        (both,) = ctx.saved_tensors
        if not is_ordinary_backward(d_out):
            return pytorch.gate_backward(both, d_out)
        d_both = torch.empty_like(both)
        _gate(None, both, d_out.contiguous(), d_both)
        return d_both


def gate(both: Tensor) -> Tensor:
    if not both.numel():
        return pytorch.gate(both)
    return Gate.apply(both.reshape(-1, both.shape[-1]).contiguous()).view(*both.shape[:-1], -1)


def rope(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    rotation: Rotation,
    seqs: Sequences,
    first_position: Tensor | None,
    positions: Tensor | None,
    adjacent: bool,
) -> None:
    tokens, groups, _, dim = sources[0].shape
    tensors = (tuple(sources), tuple(x.stride() for x in sources), tuple(targets), tuple(x.stride() for x in targets))
    lengths = (
        seqs.q_start,
        seqs.kv_start,
        seqs.kv_len,
        *(None if x is None else x.contiguous() for x in (first_position, positions)),
    )
    sizes = (len(seqs.q_start) - 1, groups, seqs.packing.max_kv_len)
    shape = {"HALF": dim // 2, "ADJACENT": adjacent, "PAIRS": 1 << (dim // 2 - 1).bit_length(), "HEADS": 16}
    launch(
        kernels.rope,
        tokens * groups,
        sources[0],
        *tensors,
        tuple(x.shape[2] for x in sources),
        rotation.kept_frequencies(),
        *lengths,
        *sizes,
        **shape,
    )
    for target in targets:
        torch.autograd.graph.increment_version(target)
