"""What a call of flexible attention holds beside q, k and v."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .lowering import Form, Program, lower
from .symbols import widened
from .tracing import Trace

TILE = 64
"""Queries and keys of a tile, the finest unit that the kernels skip. Every block is whole tiles."""

EMPTY, FULL, PARTIAL = range(3)

Sizes = tuple[int, int, int, int]
"""The batch, the query heads, the queries and the keys."""


class Opaque(NamedTuple):
    """A function that only the `torch` backend can run."""

    cause: str
    learned: tuple[int, ...]

    def reads(self, position: str) -> bool:
        return True


class Function(NamedTuple):
    """A score or mask function as it was at the time of a call."""

    program: Program | Opaque
    tensors: tuple[Tensor, ...] = ()
    integers: tuple[int, ...] = ()
    reals: tuple[float, ...] = ()
    on_scalars: Callable[..., Any] | None = None
    """For an opaque one. It takes the list of its tensors first."""
    gradients: tuple[Tensor, ...] = ()
    """In the backward pass, zeros to which the gradients of the learned tensors are added. They are contiguous."""

    @classmethod
    def of(cls, trace: Trace, sizes: Sizes, learned: Sequence[bool] = ()) -> Function:
        forms = tuple(
            Form(x.dtype, x.shape, x.stride(), place < len(learned) and learned[place])
            for place, x in enumerate(trace.tensors)
        )
        return cls(lower(trace.text, forms, trace.integers, sizes), trace.tensors, trace.integers, trace.reals)

    @property
    def learned(self) -> list[Tensor]:
        return [self.tensors[place] for place in self.program.learned]

    def with_learned(self, learned: Sequence[Tensor]) -> Function:
        replaced = dict(zip(self.program.learned, learned, strict=True))
        return self._replace(tensors=tuple(replaced.get(place, x) for place, x in enumerate(self.tensors)))

    def with_gradients(self) -> Function:
        return self._replace(gradients=tuple(x.new_zeros(x.shape, dtype=widened(x.dtype)) for x in self.learned))

    def widened(self) -> Function:
        """With learned tensors in which autograd sums as precisely as the kernels do."""
        if isinstance(self.program, Opaque):
            return self
        return self.with_learned([x.detach().to(widened(x.dtype)) for x in self.learned])


class Lists(NamedTuple):
    """Some blocks of each row of blocks. Both are contiguous int32."""

    counts: Tensor
    """`[batch or 1, heads or 1, rows]`."""
    columns: Tensor
    """With a last dimension more. What lies past a count is not read, and a column out of range is ignored."""


class Blocks(NamedTuple):
    """Without `partial` lists, every block is partial."""

    q_size: int = TILE
    kv_size: int = TILE
    partial: Lists | None = None
    """Where the mask function decides."""
    full: Lists | None = None

    @classmethod
    def of(cls, sizes: Sequence[int], tensors: Sequence[Any]) -> Blocks:
        """The reverse of `tensors`."""
        partial = Lists(*tensors[:2]) if tensors else None
        return cls(sizes[0], sizes[1], partial, Lists(*tensors[2:]) if tensors[2:] else None)

    def tensors(self) -> list[Tensor]:
        return [x for lists in (self.partial, self.full) if lists is not None for x in lists]


class Signature(NamedTuple):
    """The functions without their tensors and numbers."""

    score: Program | Opaque | None = None
    mask: Program | Opaque | None = None
    masks: tuple[int, int] | None = None
    """With blocks: how many different masks there are over the batch, and over the heads."""
    heads_first: bool = False

    @property
    def learns(self) -> bool:
        return self.score is not None and bool(self.score.learned)

    def phrases(self) -> list[str]:
        return ["a score function"] * (self.score is not None) + ["a block mask"] * (self.masks is not None)


class Functions(NamedTuple):
    """With a score function, the forward pass leaves its `peaks` where dropout would leave its state.

    Those are `[2, batch, heads, queries]`: a row's largest score, and the base-2 logarithm of its sum of weights
    relative to that. Both are 0 for a row that sees nothing. Their sum, the LSE, loses the second under a huge score.
    """

    signature: Signature
    score: Function | None = None
    mask: Function | None = None
    blocks: Blocks | None = None

    @classmethod
    def of(
        cls, score: Function | None, mask: Function | None, blocks: Blocks | None, sizes: Sizes, heads_first: bool
    ) -> Functions:
        """With `heads_first`, the output is best laid out as `[batch, heads, length, dim]`."""
        masks = None
        if blocks is not None:
            batch, heads = (1, 1) if blocks.partial is None else blocks.partial.counts.shape[:2]
            batch = sizes[0] if mask is not None and mask.program.reads("batch") else batch
            heads = sizes[1] if mask is not None and mask.program.reads("head") else heads
            masks = (batch, heads)
        return cls(Signature(score and score.program, mask and mask.program, masks, heads_first), score, mask, blocks)

    @property
    def tensors(self) -> list[Tensor]:
        """Those of the score function come first."""
        captured = [x for function in (self.score, self.mask) if function is not None for x in function.tensors]
        return captured if self.blocks is None else captured + self.blocks.tensors()

    def with_tensors(self, tensors: Sequence[Any]) -> Functions:
        rest = iter(tensors)
        score, mask = (
            function and function._replace(tensors=tuple(itertools.islice(rest, len(function.tensors))))
            for function in (self.score, self.mask)
        )
        blocks = self.blocks and Blocks.of((self.blocks.q_size, self.blocks.kv_size), list(rest))
        return Functions(self.signature, score, mask, blocks)

    def spread(self, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """From a gradient for each learned tensor to one, or None, for each of `tensors`."""
        by_place = dict(zip(() if self.score is None else self.score.program.learned, gradients, strict=True))
        return [by_place.get(place) for place in range(len(self.tensors))]
