"""`vmap`'s rules for the registered operators: the samples become more batch entries, or more heads, of one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private import pytree
from ..call import GRADIENTS, INDICES, SCALES, TENSORS, Call, Options, Saved
from ..modifiers import AXES, LEARNED
from . import operators

Dims = dict[str, int | None]
"""This gives each tensor's dimension of samples, by the names in `TENSORS`."""


class _Folding:
    """Folds the samples into the batch or the heads of `[B, M, H, K]` inputs."""

    def __init__(self, samples: int, q: Tensor, into_heads: bool) -> None:
        """`q` has the samples first."""
        self.samples = samples
        self.into_heads = into_heads
        self.head_shape = q.shape[3:-1]
        self.size = self.head_shape.numel() if into_heads else q.shape[1]

    def fold(self, x: Tensor, axis: int) -> Tensor:
        """`x` has the samples first, and `axis` counts from its end."""
        return x.movedim(0, axis - 1).flatten(axis - 1, axis)

    def unfold(self, x: Tensor, axis: int) -> Tensor:
        return x.unflatten(axis, (self.samples, x.shape[axis] // self.samples)).movedim(axis - 1, 0)

    def operand(self, x: Tensor) -> Tensor:
        return self.fold(x.reshape(*x.shape[:3], x.shape[3:-1].numel(), x.shape[-1]), -2 if self.into_heads else -4)

    def operand_back(self, x: Tensor, like: Sequence[int]) -> Tensor:
        return self.unfold(x, -2 if self.into_heads else -4).reshape(like)

    def lse(self, x: Tensor) -> Tensor:
        return self.fold(x.flatten(2, -2), -2 if self.into_heads else -3)

    def lse_back(self, x: Tensor) -> Tensor:
        return self.unfold(x, -2 if self.into_heads else -3).unflatten(2, self.head_shape or (1,))

    def _axis(self, name: str) -> int | None:
        return AXES[name].heads if self.into_heads else AXES[name].batch

    def _in_full_rank(self, name: str, x: Tensor) -> Tensor:
        """With the samples, the batch if it may have one, and one dimension of heads."""
        rank = -(AXES[name].batch or AXES[name].heads)
        if name != "bias":
            return x[(slice(None), *[None] * (1 + rank - x.ndim))]
        x = x[(slice(None), *[None] * (4 + len(self.head_shape) - x.ndim))]
        if x.shape[2:-2].numel() > 1:
            x = x.expand(-1, -1, *self.head_shape, -1, -1)
        return x.reshape(*x.shape[:2], x.shape[2:-2].numel(), *x.shape[-2:])

    def modifier(self, name: str, x: Tensor, shared: bool) -> Tensor:
        """One that all samples share stays a broadcast, where it is one already."""
        x, axis = self._in_full_rank(name, x), self._axis(name)
        if axis is None or (shared and x.shape[axis] == 1 and name == "bias"):
            return x[0]
        sizes = [-1] * x.ndim
        sizes[axis] = self.size
        return self.fold(x.expand(sizes), axis)

    def modifier_back(self, name: str, gradient: Tensor, x: Tensor) -> Tensor:
        axis = self._axis(name)
        assert axis is not None
        gradient = self.unfold(gradient, axis).sum_to_size(self._in_full_rank(name, x).shape)
        if name == "bias" and gradient.shape[2] > 1:
            padded = (self.samples, *[1] * (4 + len(self.head_shape) - x.ndim), *x.shape[1:])
            gradient = gradient.unflatten(2, self.head_shape).sum_to_size(padded)
        return gradient.reshape(x.shape)

    def call(self, call: Call, shared: set[str]) -> Call:
        q, k, v = map(self.operand, call.operands)
        changes = {
            name: self.modifier(name, x, name in shared)
            for name, x in zip(AXES, call.modifiers.tensors, strict=True)
            if x is not None
        }
        return Call(q, k, v, call.mask, call.modifiers.replacing(**changes))


def _samples_first(x: Any, dim: int | None, samples: int) -> Any:
    if x is None:
        return None
    return x.expand(samples, *x.shape) if dim is None else x.movedim(dim, 0)


def _call_with_samples_first(call: Call, dims: Dims, samples: int) -> Call:
    q, k, v = (_samples_first(x, dims[name], samples) for name, x in zip("qkv", call.operands, strict=True))
    changes = {name: _samples_first(getattr(call.modifiers, name), dims[name], samples) for name in AXES}
    return Call(q, k, v, call.mask, call.modifiers.replacing(**changes))


def _dims(call: Call, tensor_dims: Sequence[int | None]) -> Dims:
    return dict(zip(TENSORS, operators.with_gaps(tensor_dims, operators.presence(call.tensors())), strict=False))


def _folds(call: Call, options: Options, dims: Dims) -> bool:
    """A dropout pattern belongs to one call's shape, one call has one set of lengths, lists and scales, and a function
    reads the numbers of the batch entry and the head."""
    if options.p or call.quantization is not None or call.modifiers.functions is not None or call.mask.lists:
        return False
    return all(dims[name] is None for name in INDICES + SCALES)


def _one_by_one(
    operator: Any, samples: int, arguments: Sequence[Any], in_dims: Sequence[Any], before_each: Callable[[], None]
) -> tuple[Tensor, ...]:
    def pick(x: Any, dim: int | None, sample: int) -> Any:
        return x if dim is None else x.select(dim, sample)

    results = []
    for sample in range(samples):
        before_each()
        picked = pytree.tree_map(lambda x, dim, sample=sample: pick(x, dim, sample), tuple(arguments), tuple(in_dims))
        results.append(operator(*picked))
    return tuple(map(torch.stack, zip(*results, strict=True)))


def _generator_resetter(device: torch.device) -> Callable[[], None]:
    if torch.compiler.is_compiling():
        raise NotImplementedError('compiled attention cannot share its dropout pattern; use randomness="different"')
    if device.type == "cpu":
        return functools.partial(torch.set_rng_state, torch.get_rng_state())
    module = torch.get_device_module(device)
    return functools.partial(module.set_rng_state, module.get_rng_state(device), device)


def _forward(info: Any, in_dims: Sequence[Any], draw: Tensor | None, *arguments: Any) -> tuple[Any, Any]:
    call, options = operators.unflatten(arguments)
    draw_dim, tensor_dims, *_ = in_dims
    dims, samples = _dims(call, tensor_dims), info.batch_size
    if not _folds(call, options, dims):

        def one(draw: Tensor | None, *arguments: Any) -> tuple[Any, ...]:
            return tuple(operators.forward_with(draw, *operators.unflatten(arguments)))

        same_pattern = options.p and draw_dim is None
        before_each = _generator_resetter(call.q.device) if same_pattern else lambda: None
        return _one_by_one(one, samples, (draw, *arguments), in_dims, before_each), (0, 0, 0, 0)

    call = _call_with_samples_first(call, dims, samples)
    folding = _Folding(samples, call.q, into_heads=call.mask.seqs is not None or dims["sinks"] is not None)
    shared = {name for name, dim in dims.items() if dim is None}
    out, lse, state, stats = operators.forward(folding.call(call, shared), options)
    assert lse is not None
    out = folding.operand_back(out, (*call.q.shape[:-1], out.shape[-1]))
    return (out, folding.lse_back(lse), state, stats), (0, 0, None, None)


def _backward(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    saved, options = operators.unflatten_saved(arguments)
    out_dim, lse_dim, d_out_dim, d_lse_dim, _, _, tensor_dims, *_ = in_dims
    dims, samples = _dims(saved.call, tensor_dims), info.batch_size
    if not _folds(saved.call, options, dims):
        stacked = _one_by_one(torch.ops.fusedops._attention_backward, samples, arguments, in_dims, lambda: None)
        return list(stacked), [0] * len(stacked)

    call = _call_with_samples_first(saved.call, dims, samples)
    folding = _Folding(samples, call.q, into_heads=call.mask.seqs is not None or call.modifiers.sinks is not None)
    # Each sample has a gradient of its own, even for a bias that they share.
    shared = {name for name, dim in dims.items() if dim is None} - ({"bias"} if options.bias_gradient else set())
    d_lse = _samples_first(saved.d_lse, d_lse_dim, samples)
    folded = Saved(
        folding.call(call, shared),
        folding.operand(_samples_first(saved.out, out_dim, samples)),
        folding.lse(_samples_first(saved.lse, lse_dim, samples)),
        folding.operand(_samples_first(saved.d_out, d_out_dim, samples)),
        None if d_lse is None else folding.lse(d_lse),
    )
    grads = operators.backward(folded, options)
    results = [folding.operand_back(getattr(grads, name), getattr(call, name).shape) for name in "qkv"]
    for name in LEARNED:
        gradient, x = getattr(grads, name), getattr(call.modifiers, name)
        results.append(call.q.new_empty(samples, 0) if gradient is None else folding.modifier_back(name, gradient, x))
    return results, [0] * len(GRADIENTS)


for _name in operators.FORWARD_NAMES:
    torch.library.register_vmap(_name, _forward, lib=operators.LIBRARY)
torch.library.register_vmap(operators.BACKWARD_NAME, _backward, lib=operators.LIBRARY)
