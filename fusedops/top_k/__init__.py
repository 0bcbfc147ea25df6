"""Top-k attention: each query attends to a list of keys, which a small indexer selects."""

from ._attention import sparse_attention
from ._indexer import select_keys, selection_loss

__all__ = ["select_keys", "selection_loss", "sparse_attention"]
