"""Fits a traced program to its numbers and shapes: makes every load safe, and finds what a kernel may assume.

What is found changes rarely, so many calls share one `Program`, and with it one kernel.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .program import POSITIONS, Builder, Node, Nodes, needed_for, parse
from .ranges import Range, ranges

_INT32 = Range(-(1 << 31) + 1, (1 << 31) - 1)
_ANY_LENGTH = 1 << 31
_OVERHANG = 512
"""A kernel also evaluates a function this far past the ends of the sequences, and discards the result."""


class Form(NamedTuple):
    """Describes a captured tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    learned: bool

    @property
    def is_far(self) -> bool:
        """Whether an offset in bytes, in it or in its gradient, may need more than 32 bits."""
        elements = max(math.prod(self.shape), *map(math.prod, zip(self.shape, self.strides, strict=True)), 0)
        return elements * 8 > _INT32.high


@dataclass(frozen=True, eq=False)
class Program:
    """Equal programs are one object, which makes them cheap keys."""

    nodes: Nodes
    result: int
    in_range: int | None
    """In a mask, this node is false where an index is out of range. A score becomes NaN there."""
    dtypes: tuple[torch.dtype, ...]
    """These are the dtypes of the captured tensors."""
    learned: tuple[int, ...]
    """Which of them need a gradient."""
    wide: frozenset[int]
    """The integer nodes that need 64 bits."""
    positive: frozenset[int]
    """The captured integers that divide something, and are positive."""
    far: bool

    @functools.cached_property
    def _operations(self) -> frozenset[str]:
        return frozenset(node.operation for node in self.nodes)

    def reads(self, position: str) -> bool:
        return position in self._operations

    def looks_up_pairs(self) -> bool:
        """Whether it indexes a tensor by the query and the key together, as a table of blocks is."""
        loads = (node for node in self.nodes if node.operation == "load")
        return any(
            {"query", "key"} <= {self.nodes[place].operation for place in needed_for(self.nodes, load.operands)}
            for load in loads
        )


_shared = functools.lru_cache(1024)(Program)


class _SafeLoads:
    def __init__(self, counts: dict[str, int], forms: tuple[Form, ...], is_mask: bool) -> None:
        self.builder = Builder()
        self.counts = counts
        self.forms = forms
        self.is_mask = is_mask
        self.conditions: list[int] = []
        """That hold unless a load was out of range and has no NaN to say so."""

    def all_of(self, conditions: list[int]) -> int:
        return functools.reduce(functools.partial(self.builder.apply, "and"), conditions)

    def _index(self, load: Node, dim: int, known: Range, conditions: list[int]) -> int:
        builder, index = self.builder, load.operands[dim]
        shape, position = self.forms[int(load.source)].shape, builder.nodes[index].operation
        size = builder.put(Node("size", torch.int64, source=load.source, dim=dim))
        zero = builder.constant(0, torch.int64)
        if self.counts.get(position, 1) > shape[dim]:
            count = f", of which there are {self.counts[position]}" if position in self.counts else ""
            by = f"the {position}" if position in self.counts else "a number"
            raise IndexError(f"indexes dimension {dim} of a tensor of shape {list(shape)} by {by}{count}")
        if position in ("query", "key"):
            return builder.apply("minimum", index, builder.apply("sub", size, builder.constant(1, torch.int64)))
        if known.within(Range(0, shape[dim] - 1)):
            return index
        if known.low < 0:  # it counts from the end
            index = builder.apply("where", builder.compare("lt", index, zero), builder.apply("add", index, size), index)
        fits = builder.apply("and", builder.compare("le", zero, index), builder.compare("lt", index, size))
        conditions.append(fits)
        return builder.apply("where", fits, index, zero)

    def load(self, load: Node, known: list[Range]) -> int:
        conditions: list[int] = []
        indices = tuple(self._index(load, dim, each, conditions) for dim, each in enumerate(known))
        value = self.builder.put(load._replace(operands=indices))
        if conditions and load.dtype.is_floating_point and not self.is_mask:
            return self.or_nan(value, conditions)
        self.conditions += conditions
        return value

    def or_nan(self, value: int, conditions: list[int]) -> int:
        nan = self.builder.constant(math.nan, self.builder.nodes[value].dtype)
        return self.builder.apply("where", self.all_of(conditions), value, nan)


@functools.lru_cache(4096)
def lower(text: str, forms: tuple[Form, ...], integers: tuple[int, ...], sizes: tuple[int, int, int, int]) -> Program:
    """`sizes` counts the `POSITIONS`."""
    traced, counts = parse(text), dict(zip(POSITIONS, sizes, strict=True))
    shapes = [form.shape for form in forms]
    for value in integers:
        if not Range.around(value).within(Range.of_dtype(torch.int64)):
            raise ValueError(f"uses the integer {value}, which does not fit 64 bits")

    # An index goes unchecked only if it is safe at any length, so that a new length needs no new kernel.
    at_any_length = ranges(traced, counts | {"query": _ANY_LENGTH, "key": _ANY_LENGTH}, integers, shapes)
    loads = _SafeLoads(counts, forms, is_mask=traced[-1].dtype == torch.bool)
    places: list[int] = []
    for node in traced:
        known = [at_any_length[operand] for operand in node.operands]
        divides = node.operation in ("floordiv", "mod") and not node.dtype.is_floating_point
        if divides and known[1] == (0, 0):
            raise ValueError("divides an integer by zero")
        node = node._replace(operands=tuple(places[operand] for operand in node.operands))
        places.append(loads.load(node, known) if node.operation == "load" else loads.builder.put(node))
    result, in_range = places[-1], None
    if loads.conditions and loads.is_mask:
        in_range = loads.all_of(loads.conditions)
    elif loads.conditions:
        result = loads.or_nan(result, loads.conditions)

    nodes = tuple(loads.builder.nodes)
    padded = counts | {side: counts[side] + _OVERHANG for side in ("query", "key")}
    wide = {
        place
        for place, (node, known) in enumerate(zip(nodes, ranges(nodes, padded, integers, shapes), strict=True))
        if node.dtype == torch.int64 and not known.within(_INT32)
    }
    divisors = [nodes[node.operands[1]] for node in nodes if node.operation in ("floordiv", "mod")]
    positive = {int(node.source) for node in divisors if node.operation == "integer" and integers[int(node.source)] > 0}
    used = {nodes[place].source for place in needed_for(nodes, [result]) if nodes[place].operation == "load"}
    return _shared(
        nodes,
        result,
        in_range,
        tuple(form.dtype for form in forms),
        tuple(place for place, form in enumerate(forms) if form.learned and place in used),
        frozenset(wide),
        frozenset(positive),
        any(form.is_far for form in forms),
    )
