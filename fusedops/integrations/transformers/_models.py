"""What a model needs beyond transformers' `AttentionInterface`, arranged when it chooses "fusedops"."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import _documents, _lists, _unpadded
from ._names import NAME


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


def _pass_positions_on(place: int, model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A hook before `forward`, whose parameter number `place` is `position_ids`.

    Many models, such as ModernBERT, keep those from their attention layers, but pass any other keyword on to them.
    """
    positions = arguments[place] if place < len(arguments) else options.get("position_ids")
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] < 2:
        return None
    if model.config._attn_implementation != NAME or options.get("encoder_hidden_states") is not None:
        return None
    return arguments, options | {_documents.POSITIONS_KEYWORD: positions}


def _add_positions_hook(model: Any) -> None:
    """Only a model of text alone gets it: the keyword would also reach an image tower or cross-attention."""
    parameters = inspect.signature(model.forward).parameters
    takes_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    is_backbone = "input_ids" in parameters and "position_ids" in parameters and "labels" not in parameters
    is_text_alone = "pixel_values" not in parameters and not getattr(model.config, "is_encoder_decoder", False)
    if takes_keywords and is_backbone and is_text_alone and not hasattr(model, "_fusedops_passes_positions"):
        hook = functools.partial(_pass_positions_on, list(parameters).index("position_ids"))
        model.register_forward_pre_hook(hook, with_kwargs=True)
        model._fusedops_passes_positions = True


def preparing_models(choose: Callable[..., str]) -> Callable[..., str]:
    """For `get_correct_attn_implementation`, which a model calls before it builds its layers."""

    @functools.wraps(choose)
    def wrapper(model: Any, *arguments: Any, **options: Any) -> str:
        chosen = choose(model, *arguments, **options)
        if chosen == NAME:
            _add_positions_hook(model)
            _unpadded.pack_sentences()
            if type(model).__module__.startswith("transformers"):
                _unpadded.pack_towers(type(model).__module__)
                _lists.reveal_padding(type(model).__module__)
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
                if config._attn_implementation == NAME and hasattr(child, "set_attn_implementation"):
                    _add_positions_hook(child)
            follow(child, own if hasattr(own, "_attn_implementation") else config)

    @functools.wraps(switch)
    def wrapper(model: Any, *arguments: Any, **options: Any) -> None:
        switch(model, *arguments, **options)
        follow(model, model.config)

    return wrapper
