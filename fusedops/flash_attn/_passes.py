"""The two passes without autograd, for the private functions that ring-attention libraries and diffusers call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import routes, validate
from .._attention.call import Saved
from ._calls import Lowered
from ._sequences import as_rows


def forward(lowered: Lowered, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and `rng_state`."""
    out, lse, state = routes.forward_alone(lowered.engine_call, lowered.options)
    if state is None or not lowered.options.p:
        state = out.new_zeros(2, dtype=torch.int64)
    return *lowered.in_layout(q, out, lse), state


def _in_engine_layout(lowered: Lowered, q: Tensor, dout: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    validate.check_types(dout=dout, out=out, softmax_lse=lse)
    shape = (q.shape[1], q.shape[0]) if q.ndim == 3 else (q.shape[0], q.shape[2], q.shape[1])
    if lse.shape != shape:
        raise ValueError(f"softmax_lse must have shape {list(shape)}, got {list(lse.shape)}")
    if lowered.call.mask.seqs is None:
        return dout, out, lse
    return as_rows(dout), as_rows(out), (lse if q.ndim == 3 else lse.transpose(0, 1).flatten(1)).unsqueeze(0)


def backward(
    lowered: Lowered,
    inputs: tuple[Tensor, Tensor, Tensor],
    buffers: tuple[Any, Any, Any],
    dout: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    rng_state: Any = None,
) -> None:
    """Fills those `buffers` that are not None with the gradients of `inputs`."""
    call, options = lowered.engine_call, lowered.options
    dout, out, lse = _in_engine_layout(lowered, inputs[0], dout, out, softmax_lse)
    validate.check_backward(call, options, dout=dout, out=out, softmax_lse=lse)
    for name, buffer, x in zip(("dq", "dk", "dv"), buffers, inputs, strict=True):
        if buffer is not None and not (isinstance(buffer, Tensor) and buffer.shape == x.shape):
            raise ValueError(f"{name} must be a tensor of shape {list(x.shape)}, or None")
    if options.p and not (isinstance(rng_state, Tensor) and rng_state.dtype == torch.int64 and rng_state.numel() == 2):
        raise ValueError("rng_state must be the one that the forward pass returned, since dropout_p is not 0")
    lse = lse.to(torch.float64 if call.q.dtype == torch.float64 else torch.float32)
    lse = lse.nan_to_num(torch.nan, -torch.inf, -torch.inf)  # either infinity marks a query without keys
    grads = routes.backward_alone(Saved(call, out, lse, dout, None, rng_state if options.p else None), options)
    for buffer, grad in zip(buffers, grads[:3], strict=True):
        if buffer is not None:
            buffer.copy_(grad.reshape(buffer.shape))
