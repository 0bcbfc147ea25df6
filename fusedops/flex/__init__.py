"""Attention with any mask and any score function, with the interface of PyTorch's FlexAttention."""

from ._api import explain, flex_attention
from ._block_mask import block_mask_from_lists, create_block_mask
from ._pictures import format_tiles, plot_tiles

__all__ = ["block_mask_from_lists", "create_block_mask", "explain", "flex_attention", "format_tiles", "plot_tiles"]
