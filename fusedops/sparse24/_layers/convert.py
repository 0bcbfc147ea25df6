"""Changes the layers of a model between their forms: plain, pruned and frozen."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _peft, _pretrained
from .._api import GRADIENT_DENSE
from .._pattern import rows_are_24
from . import forms, frozen_format, sharded
from .frozen import FrozenLayer
from .operands import oriented, oriented_shape
from .pruned import BY_MAGNITUDE, OWN_KEYS, PrunedLayer, check_options
from .report import Survey, check_model
from .training import check_not_held

M = TypeVar("M", bound=nn.Module)
Where = Callable[[str, Any], bool]


def _asks_for(where: Where, name: str, layer: Any) -> bool:
    """A `where` written for `nn.Linear` finds its sizes on a `Conv1D` too."""
    if hasattr(layer, "in_features"):
        return where(name, layer)
    layer.in_features, layer.out_features = layer.nx, layer.nf
    try:
        return where(name, layer)
    finally:
        del layer.in_features, layer.out_features


def choose(survey: Survey, where: Where | None) -> tuple[dict[str, Any], list[str]]:
    """The plain or pruned layers to work on, and the names of all those that the caller may have meant."""
    chosen, meant = {}, []
    for name, layer in survey.linear_layers().items():
        if isinstance(layer, FrozenLayer):
            continue
        if survey.obstacle(name):
            meant.append(name)
        elif where is None or _asks_for(where, name, layer):
            meant.append(name)
            if where is not None or not survey.risk(name):
                chosen[name] = layer
    return chosen, meant


def warn_of_surprises(survey: Survey, meant: list[str]) -> None:
    """Warns on behalf of the caller's caller."""
    report = survey.report(meant)
    if any(entry.reason for entry in report):
        warnings.warn(str(report), stacklevel=3)


def guard(model: nn.Module) -> None:
    """Keeps peft and transformers from changing the results of the model's 2:4 layers without a word."""
    for module in model.modules():
        _peft.guard(module)
        _pretrained.guard(module)


def sparsify_linears(
    model: M, where: Where | None = None, *, algo: str = BY_MAGNITUDE, gradient: str = GRADIENT_DENSE
) -> M:
    """Makes each `nn.Linear` or `Conv1D` for which `where(name, layer)` holds prune its weight on every call, in place.

    Parameters and hooks stay as they are, and so do the results of a weight that is already 2:4.
    Without `where`, a weight that is tied to an embedding is left alone. A warning lists what stayed dense, and why.
    """
    survey = Survey(model)
    check_options(algo, gradient)
    chosen, meant = choose(survey, where)
    for name, layer in chosen.items():
        if not isinstance(layer, PrunedLayer):
            forms.change_class(layer, "pruned")
            layer._set_up(algo, gradient)
            layer._may_share_weight = bool(survey.sharers(name))
            layer._spare_sparse_rows()
    guard(model)
    warn_of_surprises(survey, meant)
    return model


def _check_changeable(layers: dict[str, Any]) -> None:
    check_not_held(layers)
    for name, layer in layers.items():
        reason = forms.obstacle(layer)
        if not reason and not isinstance(layer, FrozenLayer) and not isinstance(layer.weight, nn.Parameter):
            reason = "its weight is computed by a hook"
        if not reason and layer.weight.is_meta:
            reason = "its weight is on the meta device"
        if reason:
            raise RuntimeError(f"layer {name!r} of model cannot be changed: {reason}")


def _weight_with_zeros(layer: Any) -> Tensor:
    weight = sharded.gather(layer.weight)
    return weight.where(layer._kept(weight), 0) if isinstance(layer, PrunedLayer) else weight


def _thaw(layer: Any) -> None:
    weight, bias = layer._dense_weight(), layer.bias
    forms.change_class(layer, "plain")
    del layer.bias  # so that the parameters have their usual order
    layer.weight = nn.Parameter(weight)
    layer.register_parameter("bias", bias)


@torch.no_grad()
def bake(model: M) -> M:
    """Writes the zeros into the weights and restores the plain layers, in place. The results stay the same.

    A layer gets a weight of its own if it shared one with a module that would see the change.
    """
    check_model(model)
    sharded.reshard(model)
    survey = Survey(model)
    layers = {name: x for name, x in survey.linear_layers().items() if isinstance(x, (PrunedLayer, FrozenLayer))}
    _check_changeable(layers)

    def needs_its_own(name: str) -> bool:
        others = [survey.modules[other] for other in survey.sharers(name)]
        return not all(
            forms.forms_of(other) and torch.equal(_weight_with_zeros(other), _weight_with_zeros(layers[name]))
            for other in others
        )

    untied = {name for name, layer in layers.items() if isinstance(layer, PrunedLayer) and needs_its_own(name)}
    for name, layer in layers.items():
        if isinstance(layer, FrozenLayer):
            _thaw(layer)
        else:
            layer._turn_plain(name in untied)
    guard(model)
    return model


def _freeze_layer(layer: Any, entries: frozen_format.Entries) -> None:
    shape = oriented_shape(layer, layer.weight.shape)
    if not isinstance(layer, FrozenLayer):
        del layer.weight
    forms.change_class(layer, "frozen")
    layer._set_up(shape, entries)


def make_room(layer: Any, fp8: bool) -> None:
    """Freezes a layer for a load to fill."""
    weight = layer.weight
    _freeze_layer(layer, frozen_format.room_for(oriented_shape(layer, weight.shape), weight.dtype, weight.device, fp8))


def _is_already_24(survey: Survey, name: str) -> bool:
    """A matrix of one or two columns is trivially so. Freezing a shared one would add to the bytes."""
    layer = survey.modules[name]
    if survey.obstacle(name) or survey.sharers(name) or not sharded.has_values(layer.weight):
        return False
    present = oriented(layer, sharded.gather(layer.weight)) != 0
    return isinstance(layer.weight, nn.Parameter) and present.shape[1] > 2 and rows_are_24(present)


@torch.no_grad()
def freeze(model: M, *, fp8: bool = False) -> M:
    """Keeps only the packed weight of each pruned layer, and of each plain one that is already 2:4, in place.

    The results stay the same. The weights no longer train, and `bake` gives the plain layers back.

    With `fp8`, the kept weights are rounded to FP8 with a scale for each row, also in layers that were frozen before.
    So are the layers' inputs, if they have more than 16 tokens.
    """
    check_model(model)
    sharded.reshard(model)
    survey = Survey(model)
    linear = survey.linear_layers()
    layers = {
        name: layer
        for name, layer in linear.items()
        if not isinstance(layer, FrozenLayer) and (isinstance(layer, PrunedLayer) or _is_already_24(survey, name))
    }
    done = {name: layer for name, layer in linear.items() if isinstance(layer, FrozenLayer)}
    layers |= {name: layer for name, layer in done.items() if fp8 and not layer._is_fp8}
    if not layers and not done:
        raise ValueError("model has no 2:4 layer to freeze; call prune_linears or sparsify_linears first")
    _check_changeable(layers)
    for name, layer in layers.items():
        if sharded.is_sharded(layer.weight):
            raise RuntimeError(f"layer {name!r} of model is sharded; bake and save the model, and freeze a whole copy")
    for layer in layers.values():
        matrix = layer._matrix() if isinstance(layer, FrozenLayer) else oriented(layer, _weight_with_zeros(layer))
        _freeze_layer(layer, frozen_format.encode_as_fp8(matrix) if fp8 else frozen_format.encode(matrix))
    guard(model)
    return model


def _layers_to_load(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """Those that `state` has in the frozen form, by the prefix of their keys."""
    layers = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        prefix = name + "." if name else ""
        if prefix + "format" in state and forms.forms_of(layer):
            shape = oriented_shape(layer, layer.weight.shape)  # type: ignore[arg-type]
            objection = frozen_format.objection(state, prefix, shape)
            if not objection and isinstance(layer, FrozenLayer):
                objection = layer._kind_objection(state, prefix)
            if objection:
                raise RuntimeError(f"state_dict cannot be loaded: {objection}")
            if reason := forms.obstacle(layer):
                raise RuntimeError(f"layer {name!r} of model cannot be frozen: {reason}")
            layers[prefix] = layer
    if not layers:
        raise ValueError("state_dict has no frozen layer of this model")
    return layers


def _with_tied_entries(model: nn.Module, state: Mapping[str, Tensor], frozen_keys: set[str]) -> dict[str, Tensor]:
    """safetensors keeps one name of a tied weight."""
    names = collections.defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name not in frozen_keys:
            names[id(parameter)].append(name)
    whole = dict(state)
    for tied in names.values():
        if found := [name for name in tied if name in state]:
            whole = dict.fromkeys(tied, state[found[0]]) | whole
    return whole


def load_frozen(model: M, state_dict: Mapping[str, Tensor], *, assign: bool = False) -> M:
    """Freezes the layers of a newly built `model` that are frozen in `state_dict`, and loads all of it.

    With `assign`, the model takes the dtypes and devices of `state_dict`, and may have been built on the meta device.
    """
    check_model(model)
    layers = _layers_to_load(model, state_dict)
    check_not_held(layers)
    frozen_keys = {prefix + name for prefix in layers for name in frozen_format.FIELDS}
    state = _with_tied_entries(model, state_dict, frozen_keys)
    replaced = frozen_keys | {prefix + name for prefix in layers for name in OWN_KEYS}
    expected = {key: x for key, x in model.state_dict().items() if key not in replaced}
    pruned = {f"{name}." for name, x in model.named_modules(remove_duplicate=False) if isinstance(x, PrunedLayer)}
    optional = {prefix + name for prefix in pruned - layers.keys() for name in (*OWN_KEYS, "fixed_mask")}
    optional |= {key for key in expected if key.endswith(OWN_KEYS)}
    expected = {key: x for key, x in expected.items() if key not in optional}
    if missing := sorted(expected.keys() - state.keys()):
        raise RuntimeError(f"state_dict lacks {', '.join(missing)}")
    if unexpected := sorted(state.keys() - expected.keys() - frozen_keys - optional):
        raise RuntimeError(f"state_dict has keys that model lacks: {', '.join(unexpected)}")
    for key, x in expected.items():
        if isinstance(x, Tensor) and x.shape != state[key].shape:
            raise RuntimeError(
                f"state_dict has {key} of shape {tuple(state[key].shape)}, but model has {tuple(x.shape)}"
            )
    if not assign and any(layer.weight.is_meta for layer in layers.values()):
        raise ValueError("model is on the meta device, where the weights would be lost; pass assign=True")

    for prefix, layer in layers.items():
        if not isinstance(layer, FrozenLayer):
            make_room(layer, frozen_format.is_fp8(state, prefix))
    model.load_state_dict(state, assign=assign)
    guard(model)
    return model
