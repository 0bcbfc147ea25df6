"""The base class of masks, and what their `materialize` methods share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._attention.mask import NO_MASK, Mask

DeviceLike = torch.device | str | int
Self = TypeVar("Self", bound="AttentionBias")

_NO_BOUND = 1 << 29


class AttentionBias:
    """A mask or bias for attention. A subclass needs only `materialize`, and then costs a dense tensor."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not getattr(cls.materialize, "__module__", "").startswith(__package__):
            cls._lower = AttentionBias._lower  # type: ignore[method-assign]
            cls._lower_bias = AttentionBias._lower_bias  # type: ignore[method-assign]

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: DeviceLike = "cpu"
    ) -> Tensor:
        """The mask as an additive tensor of shape `(..., Mq, Mk)`: 0 where visible, -inf elsewhere."""
        raise NotImplementedError(f"{type(self).__name__} does not define materialize")

    def to(self: Self, device: DeviceLike) -> Self:
        """This mask with its tensors on `device`."""
        return self

    def _lower(self, query: Tensor, key: Tensor) -> Mask:
        return NO_MASK

    def _lower_bias(self, query: Tensor, key: Tensor) -> Tensor | None:
        """What `_lower` cannot describe."""
        return materialized(self, query, key)

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        """The rule for `materialize`: whether query i sees key j, given `surplus` more keys than queries.

        It is written apart from the band that kernels get, so that each checks the other.
        """
        return (i >= 0) & (j >= 0)

    def _grid(self, q_len: int, kv_len: int, device: DeviceLike) -> Tensor:
        return self._sees(
            torch.arange(q_len, device=device)[:, None], torch.arange(kv_len, device=device), kv_len - q_len
        )


def materialized(mask: Any, query: Tensor, key: Tensor) -> Tensor | None:
    if min(query.ndim, key.ndim) < 3:
        return None  # the validator reports the rank
    shape = (query.shape[0], *query.shape[2:-1], query.shape[1], key.shape[1])
    return mask.materialize(shape, dtype=query.dtype, device=query.device)


def additive(visible: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    mask = torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -torch.inf)
    return mask.expand(*shape[:-2], *mask.shape)


def window_bound(distance: int) -> int | None:
    """A window's bound for a band. One that no sequence can meet, such as sys.maxsize, is none."""
    if not isinstance(distance, (int, torch.SymInt)):
        distance = int(distance)
    return distance if distance < _NO_BOUND else None
