"""What a call of flexible attention holds beside q, k and v."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..mask import Band
from .lowering import Form, Program, lower
from .program import with_shifted_positions
from .symbols import widened

TILE = 64
"""Queries and keys of a tile, the finest unit that the kernels skip. Every block is whole tiles."""

EMPTY_BLOCK, FULL_BLOCK, PARTIAL_BLOCK = range(3)

ScoreShape = tuple[int, int, int, int]
"""The batch, the query heads, the queries and the keys."""


class Opaque(NamedTuple):
    """A function that only the `torch` backend can run."""

    cause: str
    """What it uses that our kernels cannot compile."""
    learned: tuple[int, ...] = ()
    is_recorded: bool = True
    """Whether its tensors are known. If not, only autograd can find its gradients, by following plain operations."""

    def reads(self, position: str) -> bool:
        return True


class Function(NamedTuple):
    """A score or mask function as it was at the time of a call."""

    text: str
    """Its trace, whose last line names the result. It is empty for an opaque function."""
    tensors: tuple[Tensor, ...] = ()
    integers: tuple[int, ...] = ()
    reals: tuple[float, ...] = ()
    program: Any = None
    """A `Program` once the function is lowered, or `Opaque` from the start."""
    on_scalars: Callable[..., Any] | None = None
    """An opaque function runs as this. It takes the list of its tensors first."""
    gradients: tuple[Tensor, ...] = ()
    """In the backward pass, zeros to which the gradients of the learned tensors are added. They are contiguous."""

    def lowered(self, name: str, sizes: ScoreShape, learned: Sequence[int] = (), symbolic: bool = False) -> Function:
        """Adds the program for these sizes. `learned` are the places of the tensors that need a gradient.

        With `symbolic`, integers and shapes may be so, and a compiled graph is then tied to their values.
        """
        if isinstance(self.program, Opaque):
            return self._replace(program=self.program._replace(learned=tuple(learned)))
        forms = tuple(Form(x.dtype, x.shape, x.stride(), place in learned) for place, x in enumerate(self.tensors))
        integers = self.integers
        if symbolic:
            forms = tuple(
                Form(each.dtype, tuple(map(int, each.shape)), (0,) * len(each.shape), False) for each in forms
            )
            integers = tuple(map(int, integers))
        try:
            program = lower(self.text, forms, integers, sizes)
        except (ValueError, IndexError) as error:
            raise type(error)(f"{name}: {error}") from error
        return Function(self.text, self.tensors, integers, self.reals, program)

    def shifted(self, first_batch: int, first_head: int) -> Function:
        """Returns the function for a shard whose entry 0 and head 0 have these numbers in the whole."""
        if (on_scalars := self.on_scalars) is not None:

            def on_shard(captured: Sequence[Tensor], *scalars: Tensor) -> Any:
                *score, batch, head, query, key = scalars
                return on_scalars(captured, *score, batch + first_batch, head + first_head, query, key)

            return self._replace(on_scalars=on_shard)
        text = with_shifted_positions(self.text, len(self.integers))
        return self._replace(text=text, integers=(*self.integers, first_batch, first_head))

    @property
    def learned(self) -> list[Tensor]:
        return [self.tensors[place] for place in self.program.learned]

    def with_learned(self, learned: Sequence[Tensor]) -> Function:
        replaced = dict(zip(self.program.learned, learned, strict=True))
        return self._replace(tensors=tuple(replaced.get(place, x) for place, x in enumerate(self.tensors)))

    def with_gradients(self) -> Function:
        return self._replace(gradients=tuple(x.new_zeros(x.shape, dtype=widened(x.dtype)) for x in self.learned))

    def spread_gradients(self) -> tuple[Tensor | None, ...]:
        """Returns the gradient of each of `tensors` in its own dtype, or None."""
        by_place = dict(zip(self.program.learned, self.gradients, strict=True))
        return tuple(by_place[place].to(x.dtype) if place in by_place else None for place, x in enumerate(self.tensors))

    def widened(self) -> Function:
        """Returns the function with learned tensors in which autograd sums as precisely as the kernels do."""
        if isinstance(self.program, Opaque):
            return self
        return self.with_learned([x.detach().to(widened(x.dtype)) for x in self.learned])


_ABSENT = Function("")


class Lists(NamedTuple):
    """Some blocks of each row of blocks. Both are contiguous int32."""

    counts: Tensor
    """`[batch or 1, heads or 1, rows]`."""
    columns: Tensor
    """This has one more dimension than `counts`.

    What lies past a count is not read, and a column out of range is ignored.
    """


class Blocks(NamedTuple):
    """Without `partial` lists, every block is partial."""

    q_size: int = TILE
    kv_size: int = TILE
    partial: Lists | None = None
    """In these blocks the mask function decides."""
    full: Lists | None = None

    @classmethod
    def of(cls, sizes: Sequence[int], tensors: Sequence[Any]) -> Blocks:
        """The reverse of `tensors`."""
        partial = Lists(*tensors[:2]) if tensors else None
        return cls(sizes[0], sizes[1], partial, Lists(*tensors[2:]) if tensors[2:] else None)

    def tensors(self) -> list[Tensor]:
        return [x for lists in (self.partial, self.full) if lists is not None for x in lists]


class FunctionsSignature(NamedTuple):
    """The functions without their tensors and numbers."""

    score: Program | Opaque | None = None
    mask: Program | Opaque | None = None
    masks: tuple[int, int] | None = None
    """With blocks, this counts the different masks over the batch, and over the heads."""
    bit_rows: int = 0
    """A backend may give its own kernels a matrix of bits for the mask function, with one row or one for each query."""
    filled_band: Band | None = None
    """Such bits may be known to show some score in nearly every tile of this band."""

    @property
    def learns(self) -> bool:
        return self.score is not None and bool(self.score.learned)

    def phrases(self) -> list[str]:
        return ["a score function"] * (self.score is not None) + ["a block mask"] * (self.masks is not None)


class Functions(NamedTuple):
    """An interface gives them as they were traced, and the engine lowers them once the sizes are known."""

    score: Function | None = None
    mask: Function | None = None
    blocks: Blocks | None = None
    signature: Any = None
    """A `FunctionsSignature`, once they are lowered."""

    def lowered(self, sizes: ScoreShape, learned: Sequence[int] = (), symbolic: bool = False) -> Functions:
        score = self.score and self.score.lowered("score_mod", sizes, learned, symbolic)
        mask = self.mask and self.mask.lowered("mask_mod", sizes, (), symbolic)
        blocks, masks = self.blocks, None
        if blocks is not None:
            batch, heads = (1, 1) if blocks.partial is None else blocks.partial.counts.shape[:2]
            batch = sizes[0] if mask is not None and mask.program.reads("batch") else batch
            heads = sizes[1] if mask is not None and mask.program.reads("head") else heads
            masks = (batch, heads)
        return Functions(score, mask, blocks, FunctionsSignature(score and score.program, mask and mask.program, masks))

    def opaque(self) -> dict[str, Opaque]:
        """Returns the functions that our kernels cannot compile, by their argument's name."""
        named = (("score_mod", self.score), ("mask_mod", self.mask))
        return {name: each.program for name, each in named if each is not None and isinstance(each.program, Opaque)}

    def flatten(self) -> tuple[str, list[int], list[float]]:
        """All but the tensors: a text, the integers and the reals. Neither is opaque."""
        lines: list[str] = []
        integers: list[int] = []
        reals: list[float] = []
        for each in (self.score or _ABSENT, self.mask or _ABSENT):
            lines.append(f"{len(each.tensors)} {len(each.integers)} {len(each.reals)} {each.text}")
            integers += each.integers
            reals += each.reals
        block_size = [] if self.blocks is None else [self.blocks.q_size, self.blocks.kv_size]
        return "|".join(lines), integers + block_size, reals

    @classmethod
    def unflatten(cls, tensors: Sequence[Any], text: str, integers: Sequence[int], reals: Sequence[float]) -> Functions:
        remaining: list[Any] = [iter(tensors), iter(integers), iter(reals)]

        def function(line: str) -> Function | None:
            *counts, trace = line.split(" ", 3)
            own: list[Any] = [
                tuple(itertools.islice(x, int(count))) for x, count in zip(remaining, counts, strict=True)
            ]
            return Function(trace, *own) if trace else None

        score, mask = map(function, text.split("|"))
        lists, block_size = list(remaining[0]), list(remaining[1])
        return cls(score, mask, Blocks.of(block_size, lists) if block_size else None)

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
        return Functions(score, mask, blocks, self.signature)
