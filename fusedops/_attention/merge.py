"""Combines attention over separate sets of keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.device import Device
from .._runtime.dispatch import Runner
from .._runtime.settings import scoped_names
from .._runtime.tracing import needs_operator
from . import validate
from .plans import small_operators

_MOST_CHUNKS = 32
_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _chunks(name: str, given: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    chunks = given.unbind(0) if isinstance(given, Tensor) and given.ndim else given
    if not isinstance(chunks, (list, tuple)) or not all(
        isinstance(x, Tensor) and x.is_floating_point() for x in chunks
    ):
        raise TypeError(f"{name} must be a sequence of floating-point tensors, or such tensors stacked on dimension 0")
    return chunks


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor], write_lse: bool) -> None:
    if len(outs) != len(lses) or not outs:
        raise ValueError(
            f"attn_split and lse_split need the same number of chunks, at least one, got {len(outs)} and {len(lses)}"
        )
    shape = outs[0].shape
    if len(shape) not in (4, 5):
        raise ValueError(f"a chunk of attn_split must be [B, M, H, Kv] or [B, M, G, H, Kv], got {list(shape)}")
    for name, chunks, wanted in (("attn_split", outs, shape), ("lse_split", lses, (shape[0], *shape[2:-1], shape[1]))):
        for chunk in chunks:
            if chunk.shape != wanted:
                raise ValueError(f"every chunk of {name} must have shape {list(wanted)}, got {list(chunk.shape)}")
            if chunk.device != outs[0].device:
                raise ValueError(
                    f"a chunk of {name} is on {chunk.device}, but the first of attn_split is on {outs[0].device}"
                )
            if not write_lse and chunk.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"write_lse must be true when {name} requires a gradient")


def _kernel_takes(chunks: Sequence[Tensor], dtype: torch.dtype) -> bool:
    if torch.is_grad_enabled() and any(x.requires_grad for x in chunks):
        return False
    fits = chunks[0].numel() > 0 and chunks[0].shape[-1] <= 1024 and dtype in _KERNEL_DTYPES
    return fits and all(x.dtype in _KERNEL_DTYPES for x in chunks)


def _plan_kernel(device: Device) -> Runner:
    from .backends.triton.helpers import merge

    return merge


def _plainly(outs: Any, lses: Any, write_lse: bool, output_dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in (*outs, *lses)) else torch.float32
    stacked = torch.stack([lse.to(dtype) for lse in lses])
    top = stacked.detach().amax(0)
    empty = top == -torch.inf
    weights = (stacked - top.masked_fill(empty, 0)).exp()
    total = weights.sum(0).masked_fill(empty, 1)
    shares = (weights / total).movedim(-1, 2).unsqueeze(-1)
    out = outs[0] * shares[0]
    for c in range(1, len(outs)):
        out = torch.addcmul(out, outs[c], shares[c])
    lse = (top + total.log()).to(lses[0].dtype) if write_lse else None
    return out.to(output_dtype).contiguous(), lse


def _planners(kernel_fits: bool) -> small_operators.Planners:
    """Triton's part is plain operations where its kernel does not fit, as when a gradient is needed."""
    return {"triton": _plan_kernel if kernel_fits else lambda _: _plainly, "torch": lambda _: _plainly}


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Merges results of `memory_efficient_attention_partial` into attention over all their keys. Differentiable.

    Args:
        attn_split: Outputs `[B, M, (G,) H, Kv]`, as a sequence or stacked on a first dimension.
        lse_split: Their log-sum-exps `[B, (G,) H, M]`, likewise.
        write_lse: If false, None is returned for the merged log-sum-exp.
        output_dtype: Defaults to the dtype of the first output.
    """
    outs, lses = _chunks("attn_split", attn_split), _chunks("lse_split", lse_split)
    _check(outs, lses, write_lse)
    validate.check_output_dtype(output_dtype)
    dtype = output_dtype or outs[0].dtype
    if needs_operator(*outs, *lses):
        return _plainly(outs, lses, write_lse, dtype)
    stacked = isinstance(attn_split, Tensor) and isinstance(lse_split, Tensor)
    fits = (stacked or len(outs) <= _MOST_CHUNKS) and _kernel_takes([*outs, *lses], dtype)
    chunks = (attn_split, lse_split) if stacked and fits else (outs, lses)
    merge = small_operators.choose("merge_attentions", fits, outs[0].device, scoped_names(), lambda: _planners(fits))
    return merge(*chunks, write_lse, dtype)
