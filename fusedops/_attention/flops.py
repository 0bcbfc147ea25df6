"""What `FlopCounterMode` counts for attention: the products over the pairs that the mask's positions leave visible."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._runtime import flops
from . import operators
from .call import Call


def _visible_pairs(call: Call) -> int:
    """Over all heads. Lengths on the device are read, or, where there are none to read, taken to be equal."""
    (band, seqs), (batch, q_len, *heads, _) = call.mask, call.q.shape
    kv_len = call.k.shape[1]
    if seqs is None:
        pairs = batch * band.pairs(q_len, kv_len)
    elif type(seqs.q_start) is Tensor and not seqs.q_start.is_meta:
        lengths = zip(seqs.q_start.diff().tolist(), seqs.key_spans()[1].tolist(), strict=True)
        pairs = sum(band.pairs(queries, keys) for queries, keys in lengths)
    else:
        pairs = seqs.size * band.pairs(q_len // seqs.size, kv_len // seqs.size)
    return pairs * math.prod(heads)


def _head_sizes(call: Call) -> tuple[int, int]:
    return call.q.shape[-1], (call.q if call.v.dtype == torch.int32 else call.v).shape[-1]


def _forward(draw: Tensor | None, *arguments: Any) -> int:
    call, _ = operators.unflatten(arguments)
    head_dim, value_dim = _head_sizes(call)
    return 2 * _visible_pairs(call) * (head_dim + value_dim)


def _backward(*arguments: Any) -> int:
    """As PyTorch counts its own: the scores again, and then two gradients for each of the two products."""
    saved, _ = operators.unflatten_saved(arguments)
    head_dim, value_dim = _head_sizes(saved.call)
    return 2 * _visible_pairs(saved.call) * (3 * head_dim + 2 * value_dim)


flops.register(torch.ops.fusedops._attention_forward, _forward)
flops.register(torch.ops.fusedops._attention_dropout_forward, _forward)
flops.register(torch.ops.fusedops._attention_backward, _backward)
