"""Leads vision towers and sentence-transformers onto their packed paths, which they take if "flash" is in the name."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ._names import FLASH_NAME, NAME

_QUESTION = "is_flash_attention_requested"


def _tower_configs(module: Any) -> tuple[type, ...]:
    """Returns the configuration classes of a model's attention layers that take offsets."""
    found = []
    for name, layer in vars(module).items():
        is_attention = name.endswith("Attention") and inspect.isclass(layer) and hasattr(layer, "forward")
        if is_attention and "cu_seqlens" in inspect.signature(layer.forward).parameters:
            config = inspect.signature(layer).parameters.get("config")
            is_annotated = config and config.annotation is not config.empty and inspect.isclass(config.annotation)
            found.append(config.annotation if config and is_annotated else object)
    return tuple(found)


@functools.cache
def pack_towers(module_name: str) -> None:
    """Such a layer then makes one call for all its images. Otherwise it makes one for each, after a sync."""
    module = sys.modules[module_name]
    if not hasattr(module, _QUESTION) or not (configs := _tower_configs(module)):
        return
    ask = getattr(module, _QUESTION)

    def answer(config: Any = None, *arguments: Any, **options: Any) -> bool:
        is_ours = issubclass(type(config), configs) and config._attn_implementation == NAME
        return is_ours or ask(config, *arguments, **options)

    setattr(module, _QUESTION, answer)


def _under_flash_name(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    @functools.wraps(check)
    def wrapper(module: Any) -> bool:
        config = module.config
        if getattr(config, "_attn_implementation", None) != NAME:
            return check(module)
        config._attn_implementation_internal = FLASH_NAME
        try:
            return check(module)
        finally:
            config._attn_implementation_internal = NAME

    return wrapper


@functools.cache
def _pack_sentences_of(encoder: Any) -> None:
    encoder._can_flatten_inputs = _under_flash_name(encoder._can_flatten_inputs)


def pack_sentences() -> None:
    """sentence-transformers decides once it has built its model, and so after this."""
    encoder = getattr(sys.modules.get("sentence_transformers.base.modules.transformer"), "Transformer", None)
    if hasattr(encoder, "_can_flatten_inputs"):
        _pack_sentences_of(encoder)
