"""Loads what `save_pretrained` wrote of a frozen transformers model."""

from __future__ import annotations

import os
import re
from typing import Any

from .._pretrained import LAYERS_IN_CONFIG
from . import convert

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def from_pretrained(name: str | os.PathLike[str], model_class: Any = None, **options: Any) -> Any:
    """Loads a frozen model from a folder or the hub, still compressed. No dense weight of a frozen layer is built.

    Args:
        model_class: The model's own class. By default it is the one in transformers that the configuration names.
        options: These go to transformers' `from_pretrained`, as `dtype` and `device_map` do.
    """
    import transformers

    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
    stored, _ = transformers.PreTrainedConfig.get_config_dict(name, **hub_options)
    if not (layers := stored.get(LAYERS_IN_CONFIG)):
        raise ValueError(f"{name} has no frozen model: call freeze on the whole model, and then its save_pretrained")
    model_class = model_class or getattr(transformers, stored["architectures"][0], None)
    if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
        raise TypeError(f"model_class must be the class {stored['architectures'][0]} itself, got {model_class!r}")

    def build_frozen(model: Any, *arguments: Any, **keywords: Any) -> None:
        """transformers builds the model on the meta device, and then fills it."""
        model_class.__init__(model, *arguments, **keywords)  # type: ignore[misc]
        model.__class__ = model_class
        delattr(model.config, LAYERS_IN_CONFIG)
        for layer_name, fp8 in layers.items():
            convert.make_room(layer := model.get_submodule(layer_name), fp8)
            layer._is_hf_initialized = True
        markers = {re.escape(f"{layer_name}.weight") + "$" for layer_name in layers}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *markers}
        for key in list(model.all_tied_weights_keys):
            if key.removesuffix(".weight") in layers:
                del model.all_tied_weights_keys[key]

    frozen_class: Any = type(
        model_class.__name__, (model_class,), {"__init__": build_frozen, "__module__": model_class.__module__}
    )
    model, outcome = frozen_class.from_pretrained(name, **options | {"output_loading_info": True})
    if missing := sorted(key for key in outcome["missing_keys"] if key.rpartition(".")[0] in layers):
        raise RuntimeError(f"{name} lacks {', '.join(missing)}")
    for layer_name in layers:
        model.get_submodule(layer_name)._like.requires_grad_(False)
    convert.guard(model)
    return (model, outcome) if options.get("output_loading_info") else model
