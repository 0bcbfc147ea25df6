"""Fused indexing operators, with the names of `xformers.ops.indexing`."""

from ._api import IndexSelect, ScaledIndexAddBw, ScaledIndexAddFw, explain, index_select_cat, scaled_index_add

__all__ = ["IndexSelect", "ScaledIndexAddBw", "ScaledIndexAddFw", "explain", "index_select_cat", "scaled_index_add"]
