"""Redirects `flex_attention` and `create_block_mask` of `torch.nn.attention.flex_attention`."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from torch import Tensor

from .. import flex

_pytorchs: dict[str, Any] = {}


def _is_ours(query: Any, key: Any, value: Any) -> bool:
    """PyTorch's also takes FP8, keys of a narrower dtype than the queries', and nested tensors."""
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        return True
    return not query.is_nested and query.dtype.itemsize > 1 and key.dtype.itemsize > 1 and value.dtype.itemsize > 1


@functools.wraps(flex.flex_attention, assigned=("__doc__",))
def flex_attention(query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any) -> Any:
    attention = flex.flex_attention if _is_ours(query, key, value) else _pytorchs["flex_attention"]
    return attention(query, key, value, *arguments, **options)


def install() -> None:
    module: Any = importlib.import_module("torch.nn.attention.flex_attention")
    _pytorchs["flex_attention"] = module.flex_attention
    module.flex_attention = flex_attention
    module.create_block_mask = flex.create_block_mask
