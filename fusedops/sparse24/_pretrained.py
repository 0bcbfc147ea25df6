"""Keeps the results of 2:4 layers through the methods of transformers' models. Pickled models name this module."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import nn

from ._layers.frozen import FrozenLayer
from ._layers.pruned import PrunedLayer

LAYERS_IN_CONFIG = "fusedops_frozen_layers"
"""A saved configuration maps each frozen layer's name to whether it is FP8."""


def save_pretrained(model: Any, *arguments: Any, state_dict: Any = None, **options: Any) -> Any:
    """Each frozen layer also gets a `weight` of one element, at which transformers' own `from_pretrained` raises.

    Without one, that would fill the layer with random numbers.
    """
    layers = {name: x._is_fp8 for name, x in model.named_modules() if isinstance(x, FrozenLayer)}
    if not layers:
        return type(model).save_pretrained(model, *arguments, state_dict=state_dict, **options)
    state_dict = dict(model.state_dict() if state_dict is None else state_dict)
    state_dict |= {f"{name}.weight": torch.zeros(1, dtype=model.dtype) for name in layers}
    setattr(model.config, LAYERS_IN_CONFIG, layers)
    try:
        return type(model).save_pretrained(model, *arguments, state_dict=state_dict, **options)
    finally:
        delattr(model.config, LAYERS_IN_CONFIG)


def resize_token_embeddings(model: Any, *arguments: Any, **options: Any) -> Any:
    """transformers makes a plain head from the old one's weight."""
    if isinstance(head := model.get_output_embeddings(), PrunedLayer):
        head._write_zeros()
        if head.algo is not None or head._may_share_weight:
            raise RuntimeError("resize_token_embeddings would make the 2:4 head dense; call it before you prune")
    return type(model).resize_token_embeddings(model, *arguments, **options)


def guard(module: nn.Module) -> None:
    """Puts those two before a model's own methods, for as long as it has 2:4 layers."""
    transformers = sys.modules.get("transformers.modeling_utils")
    if transformers is None or not isinstance(module, transformers.PreTrainedModel):
        return
    has_sparse_layers = any(isinstance(layer, (PrunedLayer, FrozenLayer)) for layer in module.modules())
    for method in (save_pretrained, resize_token_embeddings):
        if has_sparse_layers:
            vars(module).setdefault(method.__name__, functools.partial(method, module))
        elif getattr(vars(module).get(method.__name__), "func", None) is method:
            delattr(module, method.__name__)
