"""A pruned weight that is kept for several calls."""

from __future__ import annotations

from torch import Tensor

from ..._runtime import torch_private
from .._tensor import Sparse24Tensor
from .sharded import is_sharded


def _version(weight: Tensor) -> int:
    return 0 if weight.is_inference() else torch_private.version(weight)


class Held:
    pruned: Sparse24Tensor | None = None
    """A sharded weight is pruned in its first call, while it is gathered."""

    def __init__(self, weight: Tensor) -> None:
        self.source = weight
        self._version = _version(weight)
        self._address = None if is_sharded(weight) else weight.data_ptr()

    def check(self, weight: Tensor) -> None:
        """`weight` is what the layer has now, which for a sharded source is a gathered copy."""
        if self._address is None:
            unchanged = _version(self.source) == self._version
        else:
            unchanged = weight.data_ptr() == self._address and _version(weight) == self._version
        if not unchanged:
            raise RuntimeError("the weight changed inside reuse_pruned_weights(); update it outside the block")
