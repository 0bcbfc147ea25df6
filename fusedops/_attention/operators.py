"""Attention as registered operators, for `torch.compile`, fake tensors and dispatch modes.

The backend is chosen inside them, at run time, so their results are contiguous whichever it is.
"""

# No `from __future__ import annotations`: PyTorch reads the schemas from the annotations.
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .mask import KEY_LAYOUTS, Band, Mask, Packing, Sequences
from .planning import BACKWARD, Options, plan_for
from .problem import Grads, Saved, default_output_dtype

_UNBOUNDED = -1
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? q_start, Tensor? kv_start, Tensor? kv_len, "
    "Tensor? page_table, Tensor? slopes, Tensor? sinks, SymInt[] geometry, float softcap, float p, float? scale, "
    "ScalarType? output_dtype, str forward_op, str backward_op, str scoped, int passes, bool bias_gradient"
)
_CALL_TENSORS = 10


def _flatten(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> tuple[Any, ...]:
    band, seqs = mask.band, mask.seqs
    geometry = [_UNBOUNDED if bound is None else bound for bound in (band.left, band.right)] + [int(band.bottom_right)]
    indices: Sequence[Tensor | None] = (None,) * 4
    if seqs is not None:
        layout, q_rows, kv_rows, max_q_len, max_kv_len, same_lengths, page_size = seqs.packing
        geometry += [KEY_LAYOUTS.index(layout), q_rows, kv_rows, max_q_len, max_kv_len, int(same_lengths), page_size]
        indices = (seqs.q_start, seqs.kv_start, seqs.kv_len, seqs.page_table)
    return (
        q, k, v, mask.bias, *indices, mask.slopes, mask.sinks, geometry, mask.softcap, options.p, options.scale,
        options.output_dtype, options.forward_op, options.backward_op, options.scoped,
        options.passes, options.bias_gradient,
    )  # fmt: skip


def _unflatten(call: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor, Mask, Options]:
    q, k, v, bias, q_start, kv_start, kv_len, page_table, slopes, sinks, geometry, softcap, *rest = call
    p, scale, output_dtype, forward_op, backward_op, scoped, passes, bias_gradient = rest
    left, right, bottom_right, *packed = geometry
    band, seqs = (
        Band(None if left == _UNBOUNDED else left, None if right == _UNBOUNDED else right, bool(bottom_right)),
        None,
    )
    if packed:
        layout, q_rows, kv_rows, max_q_len, max_kv_len, same_lengths, page_size = packed
        packing = Packing(KEY_LAYOUTS[layout], q_rows, kv_rows, max_q_len, max_kv_len, bool(same_lengths), page_size)
        seqs = Sequences(packing, q_start, kv_start, kv_len, page_table)
    options = Options(p, scale, output_dtype, forward_op, backward_op, scoped, passes, True, bias_gradient, traced=True)
    return q, k, v, Mask(band, seqs, bias, softcap, slopes, sinks), options


def _packed_strides(x: Tensor) -> Tensor:
    """As `contiguous`, but also for dimensions of size 1, which compiled code asserts too."""
    return x.contiguous().view(-1).view(x.shape)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, mask, options = _unflatten(arguments[1:])
    out, lse, state = plan_for(q, k, v, mask, options).forward(q, k, v, mask)
    assert lse is not None
    return (
        _packed_strides(out),
        _packed_strides(lse),
        state[0] if state else q.new_zeros(2 if options.p else 0, dtype=torch.int64),
    )


def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, v, p, output_dtype = arguments[1], arguments[3], arguments[13], arguments[15]
    value_dim = (q if v.dtype == torch.int32 else v).shape[-1]
    out = q.new_empty((*q.shape[:-1], value_dim), dtype=output_dtype or default_output_dtype(q.dtype))
    lse_shape = (q.shape[0], *(q.shape[2:-1] or (1,)), q.shape[1])
    lse = q.new_empty(lse_shape, dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)
    return out, lse, q.new_empty(2 if p else 0, dtype=torch.int64)


def _backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, state: Tensor | None, *call: Any
) -> tuple[Tensor, ...]:
    q, k, v, mask, options = _unflatten(call)
    saved = Saved(q, k, v, mask, out, lse, d_out, d_lse, () if state is None else (state,))
    grads = plan_for(q, k, v, mask, options._replace(passes=BACKWARD)).backward(saved)
    return tuple(q.new_empty(0) if grad is None else _packed_strides(grad) for grad in grads)


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, bias = arguments[5:9]
    tensors = (q, k, v, bias if arguments[-1] else None, arguments[14])
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in tensors)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[1 : 1 + _CALL_TENSORS])
    ctx.rest = inputs[1 + _CALL_TENSORS :]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    out, *saved = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    dq, dk, dv, d_bias, d_sinks = torch.ops.fusedops._attention_backward(d_out, d_lse, out, *saved, *ctx.rest)
    learned = (d_bias if ctx.rest[-1] else None, *[None] * 5, None if saved[-1] is None else d_sinks)
    return None, dq, dk, dv, *learned, *[None] * len(ctx.rest)


# `draw` is a random number that no kernel reads. It keeps a compiler from merging two calls with
# dropout, and the tag makes it restore the generator when it recomputes one.
_library = torch.library.Library("fusedops", "FRAGMENT")
_library.define(
    f"_attention_forward(Tensor? draw, {_CALL}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define(
    f"_attention_dropout_forward(Tensor? draw, {_CALL}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded),
)
_library.define(
    f"_attention_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, Tensor? dropout_state, {_CALL})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
for _name in ("_attention_forward", "_attention_dropout_forward"):
    _library.impl(_name, _forward, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedops::{_name}", _forward_shapes, lib=_library)
    torch.library.register_autograd(f"fusedops::{_name}", _differentiate, setup_context=_save, lib=_library)
_library.impl("_attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("fusedops::_attention_backward", _backward_shapes, lib=_library)


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> tuple[Tensor, Tensor]:
    call = _flatten(q, k, v, mask, options)
    if options.p:
        out, lse, _ = torch.ops.fusedops._attention_dropout_forward(torch.rand((), device=q.device), *call)
    else:
        out, lse, _ = torch.ops.fusedops._attention_forward(None, *call)
    return out, lse


def backward(saved: Saved, options: Options) -> Grads:
    call = _flatten(saved.q, saved.k, saved.v, saved.mask, options)
    dq, dk, dv, d_bias, _ = torch.ops.fusedops._attention_backward(
        saved.d_out, saved.d_lse, saved.out, saved.lse, None, *call
    )
    return Grads(dq, dk, dv, d_bias if options.bias_gradient else None)
