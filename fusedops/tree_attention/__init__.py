"""Attention for a tree of speculated tokens after a cache, with the names of `xformers.ops.tree_attention`."""

from ._attention import tree_attention
from ._tree import TreeAttnMetadata, construct_full_tree_choices, construct_tree_choices, get_full_tree_size

__all__ = [
    "TreeAttnMetadata",
    "construct_full_tree_choices",
    "construct_tree_choices",
    "get_full_tree_size",
    "tree_attention",
]
