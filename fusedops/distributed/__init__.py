"""Attention over a sequence that is split across a process group."""

from ._all_to_all import all_to_all_attention
from ._ring import ring_attention
from ._sharding import gather_sequence, shard_sequence

__all__ = ["all_to_all_attention", "gather_sequence", "ring_attention", "shard_sequence"]
