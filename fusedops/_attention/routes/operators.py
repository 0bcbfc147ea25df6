"""Attention as registered operators, for `torch.compile`, `vmap`, fake tensors and dispatch modes, with their FLOPs.

The backend is chosen inside them, at run time, so their results have the same strides whichever it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import flops
from ..._runtime.tracing import refuse_forward_mode
from ..call import BACKWARD, TENSORS, Call, Grads, Options, Outputs, Saved, Scalars
from ..functions.records import Blocks
from ..plans.planning import plan_for
from ..plans.views import View
from ..problem import default_output_dtype

# Autograd overlooks a list that holds a None. So only the tensors that exist are passed, and `present` has the bits
# of those in `TENSORS`. The tensors of the score and mask functions follow them.
_CALL = (
    "Tensor[] tensors, int present, SymInt[] integers, float[] numbers, "
    "str functions, SymInt[] captured_integers, float[] captured_reals"
)
_OPTIONS = (
    "float p, float? scale, ScalarType? output_dtype, str forward_op, str backward_op, str scoped, int passes, "
    "bool bias_gradient, int[] learned, bool deterministic, bool traced, bool keys_apart, bool refuses_tf32, "
    "int dropout_shard, bool heads_first, bool values_in_keys"
)
"""The fields of `Options`, but for `needs_lse`: the operators always return the LSE."""
_NEEDS_LSE = Options._fields.index("needs_lse")


def lowered(call: Call, options: Options, view: View | None = None) -> Call:
    """With its functions, if it has any, lowered for its sizes."""
    if (functions := call.modifiers.functions) is None:
        return call
    q, k = call.q, call.k
    sizes = (q.shape[0], q.shape[2], q.shape[1], k.shape[1]) if view is None else view.sizes(q, k)
    return call.with_functions(functions.lowered(sizes, options.learned))


def presence(tensors: Sequence[Tensor | None]) -> int:
    return sum([1 << place for place, x in enumerate(tensors[: len(TENSORS)]) if x is not None])


def flatten(call: Call, options: Options) -> tuple[Any, ...]:
    """The arguments that all the operators end with."""
    tensors, scalars = call.flatten()
    present = [x for x in tensors if x is not None]
    p, scale, output_dtype, forward_op, backward_op, scoped, passes, _, bias_gradient, learned, *flags = options
    flat_options = (
        p,
        scale,
        output_dtype,
        forward_op,
        backward_op,
        scoped,
        passes,
        bias_gradient,
        list(learned),
        *flags,
    )
    return present, presence(tensors), *scalars, *flat_options


def with_gaps(values: Sequence[Any], present: int) -> list[Any]:
    """Spreads a value for each tensor that was passed over all the places of `Call.flatten`."""
    remaining = iter(values)
    return [next(remaining) if present >> place & 1 else None for place in range(len(TENSORS))] + list(remaining)


def unflatten(arguments: Sequence[Any]) -> tuple[Call, Options]:
    tensors, present, *rest = arguments
    scalars, flat_options = Scalars(*rest[: len(Scalars._fields)]), rest[len(Scalars._fields) :]
    options = Options._make([*flat_options[:_NEEDS_LSE], True, *flat_options[_NEEDS_LSE:]])
    return Call.unflatten(with_gaps(tensors, present), scalars), options._replace(learned=tuple(options.learned))


def unflatten_saved(arguments: Sequence[Any]) -> tuple[Saved, Options]:
    """Rebuilds both from the arguments of the backward operator."""
    count = len(Saved._fields) - 1
    call, options = unflatten(arguments[count:])
    return Saved(call, *arguments[:count]), options


@functools.lru_cache(1024)
def _strides_of_new(shape: torch.Size, heads_first: bool) -> tuple[int, ...]:
    if heads_first:
        return torch.empty_permuted(shape, (0, 2, 1, 3), device="meta").stride()
    return torch.empty(shape, device="meta").stride()


def _packed_strides(x: Tensor, heads_first: bool = False) -> Tensor:
    """Acts as `contiguous`, but also on dimensions of size 1, which compiled code asserts too."""
    strides = _strides_of_new(x.shape, heads_first)
    if x.stride() == strides:
        return x
    packed = x.transpose(1, 2).contiguous() if heads_first else x.contiguous()
    return packed.as_strided(x.shape, strides)


def has_score_function(call: Call) -> bool:
    return call.modifiers.functions is not None and call.modifiers.functions.score is not None


def _readable(call: Call, options: Options) -> Call:
    """A compiler may have changed the strides of the block lists."""
    functions = call.modifiers.functions
    if functions is not None and (blocks := functions.blocks) is not None:
        lists = [x.contiguous() for x in blocks.tensors()]
        call = call.with_functions(functions._replace(blocks=Blocks.of(blocks[:2], lists)))
    return lowered(call, options)


def _forward(draw: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    refuse_forward_mode("attention")
    call, options = unflatten(arguments)
    call = _readable(call, options)
    out, lse, state, stats = plan_for(call, options).forward.run(call)
    if state is None:
        state = out.new_zeros(2, dtype=torch.int64) if options.p else out.new_empty(0, dtype=torch.int64)
    if stats is None:  # a call without queries or keys has none either
        stats = lse.new_zeros(2, *lse.shape) if has_score_function(call) else lse.new_empty(0)
    return _packed_strides(out, options.heads_first), _packed_strides(lse), state, _packed_strides(stats)


def _forward_shapes(draw: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    flops.hand_over()
    call, options = unflatten(arguments)
    q, _, v = call.operands
    _, value_dim = _head_sizes(call)
    dtype = options.output_dtype or default_output_dtype((v if q.dtype == torch.int8 else q).dtype)
    if options.heads_first:
        out = q.new_empty((q.shape[0], q.shape[2], q.shape[1], value_dim), dtype=dtype).transpose(1, 2)
    else:
        out = q.new_empty((*q.shape[:-1], value_dim), dtype=dtype)
    lse_shape = (q.shape[0], *(q.shape[2:-1] or (1,)), q.shape[1])
    lse = q.new_empty(lse_shape, dtype=torch.float64 if q.dtype == torch.float64 else torch.float32)
    state = q.new_empty(2 if options.p else 0, dtype=torch.int64)
    return out, lse, state, lse.new_empty((2, *lse_shape) if has_score_function(call) else 0)


def _differentiated(call: Call, options: Options) -> list[Tensor | None]:
    """The tensor that each result of the backward operator is the gradient of. The result for a None is empty."""
    modifiers = call.modifiers
    learned = [x if place in options.learned else None for place, x in enumerate(modifiers.score_tensors)]
    return [*call.operands, modifiers.bias if options.bias_gradient else None, modifiers.sinks, *learned]


def _backward(*arguments: Any) -> list[Tensor]:
    refuse_forward_mode("attention's backward pass")
    saved, options = unflatten_saved(arguments)
    saved = saved._replace(call=_readable(saved.call, options))
    *grads, captured = plan_for(saved.call, options._replace(passes=BACKWARD)).backward(saved)

    def result(x: Tensor | None, grad: Any) -> Tensor:
        if x is None:
            return saved.out.new_empty(0)
        return x.new_zeros(x.shape) if grad is None else _packed_strides(grad)  # a function may ignore its tensor

    return list(map(result, _differentiated(saved.call, options), [*grads, *captured]))


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    saved, options = unflatten_saved(arguments)
    return [saved.out.new_empty(0) if x is None else x.new_empty(x.shape) for x in _differentiated(saved.call, options)]


# `draw` is a random number that no kernel reads. It keeps a compiler from merging two calls with dropout, and shows
# `vmap` whether the samples differ. The tag makes a compiler restore the generator when it recomputes a call.
LIBRARY = torch.library.Library("fusedops", "FRAGMENT")
FORWARD_NAMES = ("fusedops::_attention_forward", "fusedops::_attention_dropout_forward")
BACKWARD_NAME = "fusedops::_attention_backward"
_COMPLIANT = torch.Tag.pt2_compliant_tag
for _name, _tags in zip(FORWARD_NAMES, ([_COMPLIANT], [_COMPLIANT, torch.Tag.nondeterministic_seeded]), strict=True):
    LIBRARY.define(f"{_name}(Tensor? draw, {_CALL}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)", tags=_tags)
    LIBRARY.impl(_name, _forward, "CompositeExplicitAutograd")
    torch.library.register_fake(_name, _forward_shapes, lib=LIBRARY)
_SAVED = "Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, Tensor? dropout_state, Tensor? softmax_stats"
LIBRARY.define(f"{BACKWARD_NAME}({_SAVED}, {_CALL}, {_OPTIONS}) -> Tensor[]", tags=[_COMPLIANT])
LIBRARY.impl(BACKWARD_NAME, _backward, "CompositeExplicitAutograd")
torch.library.register_fake(BACKWARD_NAME, _backward_shapes, lib=LIBRARY)


FORWARD_OPERATORS = (
    torch.ops.fusedops._attention_forward.default,
    torch.ops.fusedops._attention_dropout_forward.default,
)


def draw_for(call: Call, options: Options) -> Tensor | None:
    return torch.rand((), device=call.q.device) if options.p else None


def forward_with(draw: Tensor | None, call: Call, options: Options) -> Outputs:
    """Every field is a tensor, which is empty where the call has no such result."""
    if not torch.compiler.is_dynamo_compiling():
        flops.hand_over()
    operator = FORWARD_OPERATORS[1 if options.p else 0]
    out, lse, dropout_state, softmax_stats = operator(draw, *flatten(call, options))
    return Outputs(out, lse, dropout_state, softmax_stats)


def forward(call: Call, options: Options) -> Outputs:
    return forward_with(draw_for(call, options), call, options)


def backward(saved: Saved, options: Options) -> Grads:
    call, out, lse, d_out, d_lse, dropout_state, softmax_stats = saved
    stats = softmax_stats if has_score_function(call) else None
    results = torch.ops.fusedops._attention_backward.default(
        out, lse, d_out, d_lse, dropout_state, stats, *flatten(call, options)
    )
    grads: list[Any] = [
        None if x is None else grad for x, grad in zip(_differentiated(call, options), results, strict=True)
    ]
    dq, dk, dv, d_bias, d_sinks, *captured = grads
    return Grads(dq, dk, dv, d_bias, d_sinks, tuple(captured))


def _visible_pairs(call: Call) -> int:
    """Counts the visible pairs over all heads.

    Lengths on the device are read, or, where there are none to read, taken to be equal.
    """
    (band, seqs, lists), (batch, q_len, *heads, _) = call.mask, call.q.shape
    kv_len = call.k.shape[1]
    if seqs is None:
        pairs: Any = batch * band.pairs(q_len, kv_len)
    elif type(seqs.q_start) is Tensor and not seqs.q_start.is_meta:
        lengths = zip(seqs.q_start.diff().tolist(), seqs.key_spans()[1].tolist(), strict=True)
        pairs = sum(band.pairs(queries, keys) for queries, keys in lengths)
    else:
        pairs = seqs.size * band.pairs(q_len // seqs.size, kv_len // seqs.size)
    if lists is not None:
        pairs = torch.sym_min(pairs, batch * q_len * lists.signature.keys)
    return pairs * math.prod(heads)


def _head_sizes(call: Call) -> tuple[int, int]:
    return call.q.shape[-1], (call.q if call.v.dtype == torch.int32 else call.v).shape[-1]


def _forward_flops(draw: Tensor | None, *arguments: Any) -> int:
    call, _ = unflatten(arguments)
    head_dim, value_dim = _head_sizes(call)
    return 2 * _visible_pairs(call) * (head_dim + value_dim)


def _backward_flops(*arguments: Any) -> int:
    """Counts as PyTorch does: the scores again, and then two gradients for each of the two products."""
    saved, _ = unflatten_saved(arguments)
    head_dim, value_dim = _head_sizes(saved.call)
    return 2 * _visible_pairs(saved.call) * (3 * head_dim + 2 * value_dim)


flops.register(torch.ops.fusedops._attention_forward, _forward_flops)
flops.register(torch.ops.fusedops._attention_dropout_forward, _forward_flops)
flops.register(torch.ops.fusedops._attention_backward, _backward_flops)
