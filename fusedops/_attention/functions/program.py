"""A traced function as a list of nodes, each computed from earlier ones."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from .symbols import DTYPES

POSITIONS = ("batch", "head", "query", "key")


class Node(NamedTuple):
    operation: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    """Places in the list. They have the node's dtype, except for a cast, a comparison, a condition and indices."""
    source: int | float = 0
    """Which captured tensor or number it reads, or the value of a constant."""
    dim: int = 0
    """A "size" node reads this dimension."""


Nodes = tuple[Node, ...]


class Builder:
    """Appends nodes, and reuses equal ones."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._places = {node: place for place, node in enumerate(nodes)}

    def put(self, node: Node) -> int:
        if node not in self._places:
            self._places[node] = len(self.nodes)
            self.nodes.append(node)
        return self._places[node]

    def constant(self, value: float, dtype: torch.dtype) -> int:
        return self.put(Node("constant", dtype, source=value))

    def apply(self, operation: str, *operands: int) -> int:
        """The result has the dtype of the last operand."""
        return self.put(Node(operation, self.nodes[operands[-1]].dtype, operands))

    def compare(self, operation: str, left: int, right: int) -> int:
        return self.put(Node(operation, torch.bool, (left, right)))


def needed_for(nodes: Sequence[Node], results: Iterable[int]) -> list[int]:
    """The places that these results are computed from, in order."""
    needed = set(results)
    for place in reversed(range(len(nodes))):
        if place in needed:
            needed.update(nodes[place].operands)
    return sorted(needed)


_STEPS = ("lt", "le", "eq", "ne", "floor", "ceil", "round", "trunc", "floordiv", "mod", "to_float16", "to_bfloat16")


def inexact_is_harmless(nodes: Sequence[Node]) -> set[int]:
    """The places that may use fast approximations.

    The others decide a step, such as a bucket of distances, where the last bit can choose another bucket than PyTorch's
    would. What depends on the score is inexact anyway.
    """
    on_score: set[int] = set()
    for place, node in enumerate(nodes):
        if node.operation in ("score", "gradient") or on_score.intersection(node.operands):
            on_score.add(place)
    steps = [
        place
        for place, node in enumerate(nodes)
        if node.operation in _STEPS or (node.operation == "cast" and not node.dtype.is_floating_point)
    ]
    return set(range(len(nodes))).difference(needed_for(nodes, steps)) | on_score


def _node(line: str) -> Node:
    head, dtype, *operands = line.split()
    operation, _, source = head.partition(":")
    return Node(operation, DTYPES[dtype], tuple(map(int, operands)), int(source or 0))


@functools.lru_cache(1024)
def parse(text: str) -> Nodes:
    """Returns the nodes that the result needs. The result comes last."""
    *nodes, result = map(_node, text.split(";"))
    places = {old: new for new, old in enumerate(needed_for(nodes, result.operands))}
    return tuple(nodes[old]._replace(operands=tuple(places[each] for each in nodes[old].operands)) for old in places)


def with_shifted_positions(text: str, first_integer: int) -> str:
    """A trace in which two more captured integers are added to the batch and the head, its first two lines."""
    start = ["batch int64", f"integer:{first_integer} int64", "head int64", f"integer:{first_integer + 1} int64"]

    def renumbered(line: str) -> str:
        operation, dtype, *operands = line.split()
        return " ".join([operation, dtype, *(str(int(operand) + len(start)) for operand in operands)])

    return ";".join([*start, "add int64 0 1", "add int64 2 3", *map(renumbered, text.split(";")[2:])])
