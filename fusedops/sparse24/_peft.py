"""Keeps a pruned layer's results under peft, which writes to the weight of a layer that it has wrapped.

Pickled models name this module.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

_REFUSAL = (
    "this initialisation of an adapter changes the weight of a 2:4 layer, which would then be pruned again; "
    "use another init_lora_weights, or call fusedops.sparse24.bake(model) first"
)


def is_peft_wrapper(module: Any) -> bool:
    peft = sys.modules.get("peft.tuners.tuners_utils")
    return peft is not None and isinstance(module, peft.BaseTunerLayer)


def _is_pruned(layer: nn.Module) -> bool:
    return hasattr(layer, "mask_bits")


def merge(wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """The merged weight is dense, so the layer turns plain first."""
    if _is_pruned(layer := wrapper.get_base_layer()):
        layer._turn_plain(layer._may_share_weight)
    return type(wrapper).merge(wrapper, *arguments, **options)


def update_layer(wrapper: Any, *arguments: Any, **options: Any) -> Any:
    """PiSSA, OLoRA and others take their adapter out of the weight."""
    layer = wrapper.get_base_layer()
    if not _is_pruned(layer) or layer.weight.is_meta:
        return type(wrapper).update_layer(wrapper, *arguments, **options)
    before = layer.weight.detach().clone()
    result = type(wrapper).update_layer(wrapper, *arguments, **options)
    if not torch.equal(layer.weight.nan_to_num(), before.nan_to_num()):
        layer.weight.data = before
        raise RuntimeError(_REFUSAL)
    return result


def _guard_wrapper(wrapper: Any, name: str, layer: Any) -> None:
    if name == "base_layer" and is_peft_wrapper(wrapper) and _is_pruned(layer):
        for method in (merge, update_layer):
            if hasattr(wrapper, method.__name__):
                setattr(wrapper, method.__name__, functools.partial(method, wrapper))


def guard(module: Any) -> None:
    """This is for a wrapper that was there before its layer was pruned."""
    if is_peft_wrapper(module):
        _guard_wrapper(module, "base_layer", module.get_base_layer())


@functools.cache
def guard_later_wrappers() -> None:
    register_module_module_registration_hook(_guard_wrapper)
