"""Wraps two methods of transformers' models, for those that its `AttentionInterface` does not reach."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

NAME = "fusedops"


def _keep_own_attention(model: Any) -> None:
    """Some such models look their attention class up in a table of the implementations that they know."""
    for name, table in vars(sys.modules[type(model).__module__]).items():
        if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
            table.setdefault(NAME, table["eager"])
    warnings.warn(
        f"{model.config.model_type or type(model).__name__} computes attention itself, "
        f'so with attn_implementation="{NAME}" it runs as with "eager"',
        stacklevel=1,
    )


def noting_own_attention(choose: Callable[..., str]) -> Callable[..., str]:
    """For `get_correct_attn_implementation`, which a model calls before it builds its layers."""

    @functools.wraps(choose)
    def wrapper(model: Any, *arguments: Any, **options: Any) -> str:
        chosen = choose(model, *arguments, **options)
        if (
            chosen == NAME
            and type(model).__module__.startswith("transformers")
            and not model._can_set_attn_implementation()
        ):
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
