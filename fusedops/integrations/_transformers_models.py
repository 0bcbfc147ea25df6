"""Wraps two methods of transformers' models, for those that its `AttentionInterface` does not reach."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

NAME = "fusedops"


def _keep_own_attention(model: Any) -> None:
    """Some models look the class of their attention, or of a part's, up in a table of the implementations."""
    tables = [
        table
        for name, table in vars(sys.modules[type(model).__module__]).items()
        if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table
    ]
    for table in tables:
        table.setdefault(NAME, table["eager"])
    if tables or not model._can_set_attn_implementation():
        warnings.warn(
            f"{model.config.model_type or type(model).__name__} computes attention itself, in whole or in part, "
            f'and there attn_implementation="{NAME}" runs as "eager" does',
            stacklevel=1,
        )


def noting_own_attention(choose: Callable[..., str]) -> Callable[..., str]:
    """For `get_correct_attn_implementation`, which a model calls before it builds its layers."""

    @functools.wraps(choose)
    def wrapper(model: Any, *arguments: Any, **options: Any) -> str:
        chosen = choose(model, *arguments, **options)
        if chosen == NAME and type(model).__module__.startswith("transformers"):
            _keep_own_attention(model)
        return chosen

    return wrapper


def switching_copies(switch: Callable[..., None]) -> Callable[..., None]:
    """For `set_attn_implementation`, which skips a part that has its own copy of the configuration, as T5's do."""

    def follow(module: Any, config: Any) -> None:
        for child in module.children():
            own = getattr(child, "config", config)
            if type(own) is type(config) and NAME in (own._attn_implementation, config._attn_implementation):
                own._attn_implementation_internal = config._attn_implementation
            follow(child, own if hasattr(own, "_attn_implementation") else config)

    @functools.wraps(switch)
    def wrapper(model: Any, *arguments: Any, **options: Any) -> None:
        switch(model, *arguments, **options)
        follow(model, model.config)

    return wrapper
