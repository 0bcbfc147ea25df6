"""The records of rotary embedding from tables, and of one step on a cache. Both backends of the layers take them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

TABLE_IS_SHORT = "a token's position lies outside the rotary tables"
CACHE_IS_FULL = "cache_seqlens, with the new keys, must lie between cache_leftpad and the length of the cache"
NO_SUCH_SLOT = "cache_batch_idx names an entry outside the cache"
BAD_NEW_OFFSETS = "cu_seqlens_k_new must start at 0, never fall, and end within the rows of k"
LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor
    """`[positions, pairs]`. Channels after the pairs pass unchanged."""
    interleaved: bool
    """Whether a pair is two neighbours, or a channel of each half."""

    def check(self, names: tuple[str, str], x: Tensor) -> None:
        tables: dict[str, Any] = dict(zip(names, (self.cos, self.sin), strict=True))
        for name, table in tables.items():
            if not isinstance(table, Tensor) or not table.is_floating_point():
                raise TypeError(f"{name} must be a floating-point tensor, got {table!r:.80}")
            if table.ndim != 2 or table.shape != self.cos.shape or not 0 < 2 * table.shape[1] <= x.shape[-1]:
                raise ValueError(
                    f"{' and '.join(names)} must both be [positions, 1 to {x.shape[-1] // 2}], "
                    f"but {name} is {list(table.shape)}"
                )
            if table.device != x.device:
                raise ValueError(f"{name} is on {table.device}, but the tensor to rotate is on {x.device}")


class Places(NamedTuple):
    """Says where the tokens of a tensor `[batch, length, heads, dim]` stand."""

    first: Tensor | int
    """The position of each sequence's first token."""
    starts: Tensor | None = None
    """The offsets of packed sequences, in a batch of one. Rows after the last are not rotated."""


class Prepared(NamedTuple):
    """What attention needs of a step. The three others are as in `Sequences`."""

    q: Tensor
    q_start: Tensor
    kv_start: Tensor
    kv_len: Tensor


class CacheStep(NamedTuple):
    """New tokens and the cache that they join. Each tensor of values has four dimensions, and each index is int32."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    """`[slots, length, heads, dim]`. A slot holds a sequence, or with `page_table` a page."""
    k: Tensor | None
    v: Tensor | None
    lengths: Tensor | int
    """These are the lengths before the step, left padding included.

    A negative one marks an idle sequence, which writes and sees nothing.
    """
    slots: Tensor | None
    left_padding: Tensor | None
    page_table: Tensor | None
    q_start: Tensor | None
    new_start: Tensor | None
    """The offsets of `q` and of `k`, if they are packed."""
    rotary: Rotary | None
    positions: Tensor | None
    """If given, these are the positions of each sequence's first new token, in place of `lengths`."""
    queries_advance: bool
    """If not, every query is rotated as its sequence's first."""
    pitch: int
    """The rows from one slot to the next, in the view of the cache that attention reads."""
    descales: tuple[Tensor | None, Tensor | None]
    """`[sequences, key heads]`. These divide real `k` and `v` on their way into an FP8 cache."""

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.q_start is None else self.q_start.shape[0] - 1

    @property
    def capacity(self) -> int:
        """The keys that a sequence has room for."""
        return self.k_cache.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def describes_itself(self) -> bool:
        """Whether attention could read the step's own offsets and lengths, but for those of idle sequences."""
        is_plain = self.k is None and self.left_padding is None and isinstance(self.lengths, Tensor)
        return is_plain and self.page_table is not None and self.q_start is not None

    def allocate(self) -> Prepared:
        q, count = self.q, self.sequences
        indices = q.new_empty(3 * count + 2, dtype=torch.int32)
        q_start, kv_start, kv_len = indices.split_with_sizes([count + 1, count + 1, count])
        return Prepared(
            q if self.rotary is None else q.new_empty(q.shape),
            q_start if self.q_start is None else self.q_start,
            kv_start,
            kv_len,
        )
