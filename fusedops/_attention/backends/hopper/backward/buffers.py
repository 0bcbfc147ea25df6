"""The memory that the backward pass writes: its gradients, and scratch space."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....._runtime.arithmetic import round_up
from ....._runtime.torch_private import deterministic
from ....mask import FULL
from ....problem import Problem
from ....strides import Operand, broadcast_strides
from .. import modifiers
from .splits import INTO_SUMS, Splits
from .workspace import gradient_heads


def _uninitialized(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """In deterministic mode `new_empty` fills with NaN, a pass of its own. A bare storage is left alone."""
    if not deterministic():
        return like.new_empty(*shape)
    storage = torch.UntypedStorage(math.prod(shape) * like.element_size(), device=like.device)
    return like.new_empty(0).set_(storage, 0, shape)  # type: ignore[call-overload]


class Gradients:
    """Allocates dq, dk and dv: side by side along the heads if the inputs are views of one tensor."""

    def __init__(self, problem: Problem, splits: Splits) -> None:
        q_shape, *others = problem.shapes
        self.shapes = [q_shape, *((batch, rows, gradient_heads(problem), dim) for batch, rows, _, dim in others)]
        self._heads = [shape[2] for shape in self.shapes]
        # The gradients also have the keys that were cut off, since padding them afterwards would take a copy.
        before, after = problem.trimmed
        self._seen = slice(before, before + problem.kv_len) if before or after else None
        self._allocated = [(batch, before + rows + after, *rest) for batch, rows, *rest in self.shapes[1:]]
        # The keys of a cache that belong to no sequence, or that no query sees, are in no job.
        self._zeroed = problem.uses_cache and splits.mode != INTO_SUMS
        self._whole = None
        if (
            problem.shared_gradients
            and problem.q_len == problem.kv_len
            and problem.head_dim == problem.value_dim
            and not (self._zeroed or self._seen)
        ):
            self._whole = (*q_shape[:2], sum(self._heads), problem.head_dim)
        self.strides = [Operand.contiguous(self._whole or shape).strides for shape in (q_shape, *self._allocated)]
        self._parts = splits.parts
        if self._parts > 1:
            self.strides[1:] = [Operand.contiguous(self._in_parts(shape)).strides for shape in self.shapes[1:]]

    def _in_parts(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:2], shape[2] * self._parts, shape[3])

    def _of_seen_keys(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        return grads if self._seen is None else (grads[0], *(grad[:, self._seen] for grad in grads[1:]))

    def targets(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        """What the kernels write, with `strides`: the gradients, or parts of dk and dv for `collect`."""
        grads = self._of_seen_keys(grads)
        if self._parts == 1:
            return grads
        make = Tensor.new_zeros if self._zeroed else _uninitialized
        return grads[0], *(make(grad, self._in_parts(grad.shape)) for grad in grads[1:])

    def collect(self, targets: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        if self._parts > 1:
            for parts, grad in zip(targets[1:], self._of_seen_keys(grads)[1:], strict=True):
                torch.sum(parts.unflatten(2, (-1, self._parts)), 3, out=grad)

    def allocate(self, q: Tensor) -> Sequence[Tensor]:
        if self._whole is not None:
            return _uninitialized(q, self._whole).split_with_sizes(self._heads, 2)
        for_keys = Tensor.new_zeros if self._zeroed else _uninitialized
        dk, dv = for_keys(q, self._allocated[0]), for_keys(q, self._allocated[1])
        if self._seen is not None:
            for grad in (dk, dv):
                words = grad.view(torch.complex128)  # PyTorch fills a strided tensor an element at a time
                words[:, : self._seen.start].zero_()
                words[:, self._seen.stop :].zero_()
        return _uninitialized(q, self.shapes[0]), dk, dv


class BiasGradient:
    def __init__(self, problem: Problem) -> None:
        self._mode, self._banded = modifiers.Flags.of(problem, True).bias_gradient, problem.band != FULL
        self._shape = self._buffer = (1, 1, 1, 1) if problem.bias is None else problem.bias.shape
        if self._mode == modifiers.STORED:
            self._buffer = (*self._shape[:3], round_up(problem.kv_len, 8))
        self.strides = broadcast_strides(self._buffer, Operand.contiguous(self._buffer).strides)

    def allocate(self, q: Tensor) -> Tensor | None:
        if self._mode == modifiers.STORED:
            return q.new_zeros(self._buffer) if self._banded else _uninitialized(q, self._buffer)
        return q.new_zeros(self._buffer, dtype=torch.float32) if self._mode == modifiers.ADDED else None

    def collect(self, buffer: Tensor, dtype: torch.dtype) -> Tensor:
        return buffer[..., : self._shape[3]].to(dtype)


class Scratch:
    """One float32 buffer, cut into named parts. Those that must start as zeros lie together, from "zeroed" on."""

    def __init__(self, uninitialized: dict[str, int], zeroed: dict[str, int]) -> None:
        sizes = uninitialized | zeroed
        starts = [0, *itertools.accumulate(size + -size % 64 for size in sizes.values())]
        self._size, first_zero = starts[-1], starts[len(uninitialized)]
        self.zeroed_floats = self._size - first_zero
        self._offsets = {name: 4 * start for (name, size), start in zip(sizes.items(), starts, strict=False) if size}
        self._offsets["zeroed"] = 4 * first_zero
        self._absent = dict.fromkeys(sizes, 0)

    def part(self, buffer: Tensor, name: str, like: Tensor) -> Tensor:
        return buffer.narrow(0, self._offsets[name] // 4, like.numel()).view(like.shape)

    def allocate(self, like: Tensor, zero: bool) -> tuple[Tensor | None, dict[str, int]]:
        """A buffer like the float32 `like`, and the address of each part, which is 0 for an empty one.

        Without `zero`, a kernel of the caller's writes the zeros.
        """
        if not self._size:
            return None, self._absent
        buffer = _uninitialized(like, (self._size,))
        if zero and self.zeroed_floats:
            buffer[-self.zeroed_floats :].zero_()
        base = buffer.data_ptr()
        return buffer, self._absent | {name: base + offset for name, offset in self._offsets.items()}
