"""The shape of a tree of speculated tokens, as the tables that decoding needs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Choice = tuple[int, ...]
"""The child numbers that lead from the root to a node."""


def _sorted_choices(tree_choices: Sequence[Sequence[int]]) -> list[Choice]:
    choices = sorted(map(tuple, tree_choices), key=lambda choice: (len(choice), choice))
    seen: set[Choice] = {()}
    for choice in choices:
        if choice in seen:
            raise ValueError(f"tree_choices repeats the node {choice}; the root is implied")
        if choice[:-1] not in seen:
            raise ValueError(f"tree_choices has {choice} but not its parent")
        seen.add(choice)
    return choices


def _candidate_numbers(levels: list[list[Choice]]) -> list[int]:
    numbers = [0]
    for level in levels[1:]:
        first = max(numbers) + 1
        numbers += [first + choice[-1] for choice in level]
    return numbers


def _padded(rows: list[list[int]], fillers: Sequence[int]) -> list[list[int]]:
    width = max(map(len, rows))
    return [row + [filler] * (width - len(row)) for row, filler in zip(rows, fillers, strict=True)]


@dataclass
class TreeAttnMetadata:
    """Node 0 is the root, and node `c + 1` is choice `c`."""

    tree_choices: Sequence[Choice]
    """Sorted by depth, then by value."""
    attention_bias: Tensor
    """`[nodes, nodes]`: 0 where the column is the row's node or an ancestor, and -inf elsewhere."""
    tree_indices: Tensor
    """Each node's place among the candidates, which are numbered level by level."""
    retrieval_indices: Tensor
    """The nodes of each path from the root to a leaf, padded with -1."""
    path_lengths: list[int]
    tree_seq_position_ids: Tensor
    """Each node's depth."""
    parent_node_indices: Tensor
    """The parent node of each choice."""
    child_node_indices: Tensor
    """Each node's children as choices, padded with the last; zeros for a leaf."""
    num_children_per_node: Tensor
    candidate_idx: Tensor
    """Each choice's rank among its siblings."""
    num_nodes_per_level: Tensor
    num_nodes_per_level_cpu: Tensor
    num_children_per_node_at_level: list[Tensor]
    num_children_per_node_at_level_cpu: list[Tensor]
    subtree_sizes: list[int]
    """The nodes down to each level."""

    @classmethod
    @functools.lru_cache
    def from_tree_choices_cached(
        cls, tree_choices: tuple[Choice, ...], dtype: torch.dtype | None = None, device: torch.device | None = None
    ) -> TreeAttnMetadata:
        return cls.from_tree_choices(tree_choices, dtype, device)

    @classmethod
    def from_tree_choices(
        cls, tree_choices: Sequence[Choice], dtype: torch.dtype | None = None, device: torch.device | None = None
    ) -> TreeAttnMetadata:
        """`dtype` is that of the bias."""

        def table(values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        choices = _sorted_choices(tree_choices)
        nodes: list[Choice] = [(), *choices]
        node_of = {choice: node for node, choice in enumerate(nodes)}
        paths = [[node_of[choice[:depth]] for depth in range(len(choice) + 1)] for choice in nodes]
        parents = [path[-2] for path in paths[1:]]
        children: list[list[int]] = [[] for _ in nodes]
        ranks = []
        for number, parent in enumerate(parents):
            ranks.append(len(children[parent]))
            children[parent].append(number)

        bias = torch.full((len(nodes), len(nodes)), -torch.inf, dtype=dtype)
        for node, path in enumerate(paths):
            bias[node, path] = 0
        to_leaves = [path for path, own in zip(paths, children, strict=True) if not own]
        levels = [list(level) for _, level in itertools.groupby(nodes, len)]
        level_sizes = [len(level) for level in levels]
        child_counts = table([len(own) for own in children])
        return cls(
            tree_choices=choices,
            attention_bias=bias.to(device),
            tree_indices=table(_candidate_numbers(levels)),
            retrieval_indices=table(_padded(to_leaves, [-1] * len(to_leaves))),
            path_lengths=[len(path) for path in to_leaves],
            tree_seq_position_ids=table([len(choice) for choice in nodes], torch.int32),
            parent_node_indices=table(parents),
            child_node_indices=table(_padded(children, [own[-1] if own else 0 for own in children])),
            num_children_per_node=child_counts,
            candidate_idx=table(ranks),
            num_nodes_per_level=table(level_sizes),
            num_nodes_per_level_cpu=torch.tensor(level_sizes, device="cpu"),
            num_children_per_node_at_level=list(child_counts.split(level_sizes)),
            num_children_per_node_at_level_cpu=list(child_counts.cpu().split(level_sizes)),
            subtree_sizes=list(itertools.accumulate(level_sizes)),
        )


def construct_tree_choices(branching: Sequence[int]) -> list[Choice]:
    """The tree in which each node of level `k` has `branching[k]` children."""
    depths = range(1, len(branching) + 1)
    return [choice for depth in depths for choice in itertools.product(*map(range, branching[:depth]))]


def construct_full_tree_choices(tree_depth: int, branching: int) -> list[Choice]:
    """The tree with `tree_depth` levels below the root."""
    return construct_tree_choices([branching] * tree_depth)


def get_full_tree_size(tree_depth: int, branching: int) -> int:
    """The nodes of a full tree of `tree_depth` levels, of which the root is one."""
    return sum(branching**level for level in range(tree_depth))
