"""Bounds on a program's integers. They show which indices need no check, and which arithmetic fits 32 bits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from .program import Node


class Range(NamedTuple):
    low: int
    high: int
    """Both are included."""

    @classmethod
    def of_dtype(cls, dtype: torch.dtype) -> Range:
        return cls(0, 1) if dtype == torch.bool else cls(torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    @classmethod
    def around(cls, *values: int) -> Range:
        return cls(min(values), max(values))

    def within(self, other: Range) -> bool:
        return other.low <= self.low and self.high <= other.high

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


def _of_pair(operation: str, x: Range, y: Range) -> Range | None:
    natural = x.low >= 0 and y.low >= 0
    match operation:
        case "add":
            return Range(x.low + y.low, x.high + y.high)
        case "sub":
            return Range(x.low - y.high, x.high - y.low)
        case "mul":
            return Range.around(*(a * b for a in x for b in y))
        case "minimum":
            return Range(min(x.low, y.low), min(x.high, y.high))
        case "maximum":
            return Range(max(x.low, y.low), max(x.high, y.high))
        case "floordiv" if y.low > 0:
            return Range.around(*(a // b for a in x for b in y))
        case "floordiv":
            return Range(-x.magnitude - 1, x.magnitude + 1)
        case "mod" if y.low > 0:
            return Range(0, y.high - 1)
        case "mod":
            return Range(-y.magnitude, y.magnitude)
        case "and" if x.low >= 0 or y.low >= 0:
            return Range(0, min(each.high for each in (x, y) if each.low >= 0))
        case "or" | "xor" if natural:
            return Range(0, (1 << max(x.high, y.high).bit_length()) - 1)
        case "lshift" if y.within(Range(0, 63)):
            return Range.around(*(a << b for a in x for b in y))
        case "rshift" if y.within(Range(0, 63)):
            return Range.around(*(a >> b for a in x for b in y))
    return None


def _of_operation(operation: str, operands: list[Range]) -> Range | None:
    match operation, operands:
        case "cast", [x]:
            return x
        case "neg", [x]:
            return Range(-x.high, -x.low)
        case "abs", [x]:
            return Range(max(x.low, -x.high, 0), x.magnitude)
        case "not", [x]:
            return Range(~x.high, ~x.low)
        case "where", [_, x, y]:
            return Range.around(*x, *y)
        case _, [x, y]:
            return _of_pair(operation, x, y)
    return None


def ranges(
    nodes: Sequence[Node], counts: Mapping[str, int], integers: Sequence[int], shapes: Sequence[Sequence[int]]
) -> list[Range]:
    """`counts` bounds each position. A float has the range of int64, and whatever may wrap has that of its dtype."""
    found: list[Range] = []
    for node in nodes:
        whole = Range.of_dtype(torch.int64 if node.dtype.is_floating_point else node.dtype)
        own = None
        if node.operation in counts:
            own = Range(0, max(counts[node.operation] - 1, 0))
        elif node.operation == "integer":
            own = Range.around(integers[int(node.source)])
        elif node.operation == "size":
            own = Range.around(shapes[int(node.source)][node.dim])
        elif node.dtype.is_floating_point or node.dtype == torch.bool or node.operation == "load":
            pass
        elif node.operation == "constant":
            own = Range.around(int(node.source))
        else:
            own = _of_operation(node.operation, [found[operand] for operand in node.operands])
        found.append(own if own is not None and own.within(whole) else whole)
    return found
