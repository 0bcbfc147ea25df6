"""Redirects `flex_attention` and `create_block_mask` of `torch.nn.attention.flex_attention`.

A checkpointing policy that keeps the results of PyTorch's then keeps ours.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from .. import flex
from .._attention.routes import FORWARD_OPERATORS
from .._runtime.torch_private import pytorchs_flex_operator

_pytorchs: dict[str, Any] = {}
_KEEPING = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def _is_ours(query: Any, key: Any, value: Any) -> bool:
    """PyTorch's also takes FP8, keys of a narrower dtype than the queries', and nested tensors."""
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        return True
    return not query.is_nested and query.dtype.itemsize > 1 and key.dtype.itemsize > 1 and value.dtype.itemsize > 1


@functools.wraps(flex.flex_attention, assigned=("__doc__",))
def flex_attention(query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **options: Any) -> Any:
    attention = flex.flex_attention if _is_ours(query, key, value) else _pytorchs["flex_attention"]
    return attention(query, key, value, *arguments, **options)


def _treating_ours_alike(policy: Callable[..., Any], theirs: Any) -> Callable[..., Any]:
    def wrapper(context: Any, operator: Any, *arguments: Any, **options: Any) -> Any:
        verdict = policy(context, operator, *arguments, **options)
        if verdict in _KEEPING or operator not in FORWARD_OPERATORS:
            return verdict
        _, (query, key, value, *_), *_ = arguments
        return policy(context, theirs, *(x.transpose(1, 2) for x in (query, key, value)))

    return wrapper


def create_selective_checkpoint_contexts(policy_fn_or_list: Any, *arguments: Any, **options: Any) -> Any:
    policy, theirs = policy_fn_or_list, pytorchs_flex_operator()
    if callable(policy):
        policy = _treating_ours_alike(policy, theirs)
    elif isinstance(policy, list) and theirs in policy:
        policy = [*policy, *FORWARD_OPERATORS]
    return _pytorchs["contexts"](policy, *arguments, **options)


def install() -> None:
    _pytorchs["contexts"] = torch.utils.checkpoint.create_selective_checkpoint_contexts
    torch.utils.checkpoint.create_selective_checkpoint_contexts = create_selective_checkpoint_contexts
    module: Any = importlib.import_module("torch.nn.attention.flex_attention")
    _pytorchs["flex_attention"] = module.flex_attention
    module.flex_attention = flex_attention
    module.create_block_mask = flex.create_block_mask
