"""Attention as registered operators, for `torch.compile`, `vmap`, fake tensors and dispatch modes, with their FLOPs.

The backend is chosen inside them, at run time, so their results have the same strides whichever it is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import flops
from ..._runtime.tracing import refuse_forward_mode
from ..call import BACKWARD, TENSORS, Call, Grads, Options, Saved
from ..plans.planning import plan_for
from ..problem import default_output_dtype

# Autograd overlooks a list that holds a None. So only the tensors that exist are passed, and `present` has their bits.
_CALL = "Tensor[] tensors, int present, SymInt[] integers, float[] numbers"
_OPTIONS = (
    "float p, float? scale, ScalarType? output_dtype, str forward_op, str backward_op, str scoped, int passes, "
    "bool bias_gradient, bool traced, bool deterministic, bool keys_apart, bool refuses_tf32, int dropout_shard"
)
_NEEDS_LSE = Options._fields.index("needs_lse")
"""The one option that is not passed, because the operators always return the LSE."""


def presence(tensors: Sequence[Tensor | None]) -> int:
    return sum([1 << place for place, x in enumerate(tensors) if x is not None])


def flatten(call: Call, options: Options) -> tuple[Any, ...]:
    """The arguments that all the operators end with."""
    p, scale, output_dtype, forward_op, backward_op, scoped, passes, _, *flags = options
    tensors, integers, numbers = call.flatten()
    flat_call = ([x for x in tensors if x is not None], presence(tensors), integers, numbers)
    return *flat_call, p, scale, output_dtype, forward_op, backward_op, scoped, passes, *flags


def by_name(values: Sequence[Any], present: int) -> dict[str, Any]:
    """From a value for each tensor that was passed, to one for each of `TENSORS`."""
    remaining = iter(values)
    return {name: next(remaining) if present >> place & 1 else None for place, name in enumerate(TENSORS)}


def unflatten(arguments: Sequence[Any]) -> tuple[Call, Options]:
    tensors, present, integers, numbers, *rest = arguments
    options = Options(*rest[:_NEEDS_LSE], True, *rest[_NEEDS_LSE:])  # type: ignore[arg-type, call-arg]
    return Call.unflatten(list(by_name(tensors, present).values()), integers, numbers), options


def unflatten_saved(arguments: Sequence[Any]) -> tuple[Saved, Options]:
    """From the arguments of the backward operator."""
    out, lse, d_out, d_lse, dropout_state, *rest = arguments
    call, options = unflatten(rest)
    return Saved(call, out, lse, d_out, d_lse, dropout_state), options


def _packed_strides(x: Tensor) -> Tensor:
    """As `contiguous`, but also for dimensions of size 1, which compiled code asserts too."""
    return x.contiguous().view(-1).view(x.shape)


def _forward(draw: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    refuse_forward_mode("attention")
    call, options = unflatten(arguments)
    out, lse, state = plan_for(call, options).forward.run(call)
    if state is None:
        state = out.new_zeros(2 if options.p else 0, dtype=torch.int64)
    return _packed_strides(out), _packed_strides(lse), state


def _forward_shapes(draw: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    (q, _, v, *_), options = unflatten(arguments)
    value_dim = (q if v.dtype == torch.int32 else v).shape[-1]
    out = q.new_empty(
        (*q.shape[:-1], value_dim),
        dtype=options.output_dtype or default_output_dtype((v if q.dtype == torch.int8 else q).dtype),
    )
    lse_shape = (q.shape[0], *(q.shape[2:-1] or (1,)), q.shape[1])
    lse = q.new_empty(lse_shape, dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)
    return out, lse, q.new_empty(2 if options.p else 0, dtype=torch.int64)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    refuse_forward_mode("attention's backward pass")
    saved, options = unflatten_saved(arguments)
    grads = plan_for(saved.call, options._replace(passes=BACKWARD)).backward(saved)
    return tuple(saved.out.new_empty(0) if grad is None else _packed_strides(grad) for grad in grads)


def _differentiated(call: Call, options: Options) -> Grads:
    """The tensor that each result of the backward operator is the gradient of. The others are empty."""
    return Grads(*call.operands, call.modifiers.bias if options.bias_gradient else None, call.modifiers.sinks)


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    saved, options = unflatten_saved(arguments)
    tensors = _differentiated(saved.call, options)
    return tuple(saved.out.new_empty(0) if x is None else x.new_empty(x.shape) for x in tensors)


# `draw` is a random number that no kernel reads. It keeps a compiler from merging two calls with dropout, and shows
# `vmap` whether the samples differ. The tag makes a compiler restore the generator when it recomputes a call.
LIBRARY = torch.library.Library("fusedops", "FRAGMENT")
FORWARD_NAMES = ("fusedops::_attention_forward", "fusedops::_attention_dropout_forward")
BACKWARD_NAME = "fusedops::_attention_backward"
_COMPLIANT = torch.Tag.pt2_compliant_tag
for _name, _tags in zip(FORWARD_NAMES, ([_COMPLIANT], [_COMPLIANT, torch.Tag.nondeterministic_seeded]), strict=True):
    LIBRARY.define(f"{_name}(Tensor? draw, {_CALL}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)", tags=_tags)
    LIBRARY.impl(_name, _forward, "CompositeExplicitAutograd")
    torch.library.register_fake(_name, _forward_shapes, lib=LIBRARY)
LIBRARY.define(
    f"{BACKWARD_NAME}(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, Tensor? dropout_state, {_CALL}, {_OPTIONS})"
    f" -> ({', '.join(['Tensor'] * len(Grads._fields))})",
    tags=[_COMPLIANT],
)
LIBRARY.impl(BACKWARD_NAME, _backward, "CompositeExplicitAutograd")
torch.library.register_fake(BACKWARD_NAME, _backward_shapes, lib=LIBRARY)


def draw_for(call: Call, options: Options) -> Tensor | None:
    return torch.rand((), device=call.q.device) if options.p else None


def forward_with(draw: Tensor | None, call: Call, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    operator = torch.ops.fusedops._attention_dropout_forward if options.p else torch.ops.fusedops._attention_forward
    return operator(draw, *flatten(call, options))


def forward(call: Call, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and the dropout state."""
    return forward_with(draw_for(call, options), call, options)


def backward(saved: Saved, options: Options) -> Grads:
    call, out, lse, d_out, d_lse, dropout_state = saved
    results = torch.ops.fusedops._attention_backward(out, lse, d_out, d_lse, dropout_state, *flatten(call, options))
    tensors = _differentiated(call, options)
    return Grads(*[None if x is None else result for x, result in zip(tensors, results, strict=True)])  # type: ignore[arg-type]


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


def _forward_flops(draw: Tensor | None, *arguments: Any) -> int:
    call, _ = unflatten(arguments)
    head_dim, value_dim = _head_sizes(call)
    return 2 * _visible_pairs(call) * (head_dim + value_dim)


def _backward_flops(*arguments: Any) -> int:
    """As PyTorch counts its own: the scores again, and then two gradients for each of the two products."""
    saved, _ = unflatten_saved(arguments)
    head_dim, value_dim = _head_sizes(saved.call)
    return 2 * _visible_pairs(saved.call) * (3 * head_dim + 2 * value_dim)


flops.register(torch.ops.fusedops._attention_forward, _forward_flops)
flops.register(torch.ops.fusedops._attention_dropout_forward, _forward_flops)
flops.register(torch.ops.fusedops._attention_backward, _backward_flops)
