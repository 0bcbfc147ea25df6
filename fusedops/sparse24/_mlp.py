"""An MLP whose activation is fused into its 2:4 products or its pruning. Pickled models name this module."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.settings import scoped_names
from .._runtime.torch_private import hooks_of
from .._runtime.tracing import is_transformed
from . import _activations, _dense, _validate
from ._api import GRADIENT_DENSE
from ._layers import forms, operands, rule, sharded
from ._layers import mlp as fused
from ._layers.pruned import BY_MAGNITUDE, BY_MAGNITUDE_IN_ROWS, check_options, do_nothing
from ._linear import Sparse24Linear


def _check(activation: str, algo: str | None) -> None:
    _validate.one_of("activation", activation, _activations.ACTIVATIONS, ValueError)
    if algo is not None:
        _validate.algorithm("prune_activations", algo)


def _form_of(layer: nn.Module) -> str | None:
    """ "plain" or "pruned", if nothing would notice that the layer is not called."""
    known = forms.forms_of(layer)
    if known is None or "forward" in vars(layer) or any(hook is not do_nothing for hook in hooks_of(layer)):
        return None
    if type(layer.weight) not in (nn.Parameter, Tensor):
        return None
    return "plain" if type(layer) is known.plain else "pruned" if type(layer) is known.pruned else None


def _by_layers(x: Tensor, up: Any, down: Any, gate: Any, activation: str, algo: str | None) -> Tensor:
    inputs = (up(x), None) if gate is None else (gate(x), up(x))
    hidden = _activations.activated(inputs[0], activation, inputs[1])
    if algo is not None:
        rows = operands.as_rows(hidden)
        hidden = rows.where(_dense.kept(rows.detach(), algo, scoped_names()), 0).view(hidden.shape)
    return down(hidden)


def _checked(x: Tensor, layers: list[Any]) -> tuple[Tensor, list[Tensor], list[Tensor | None]]:
    """The input, and the layers' matrices and biases. The last layer is `down`. All but the matrices are cast."""
    matrices = [operands.oriented(layer, layer.weight) for layer in layers]
    hidden = matrices[-1].shape[1]
    if any(matrix.shape[0] != hidden for matrix in matrices[:-1]):
        sizes = " and ".join(str(matrix.shape[0]) for matrix in matrices[:-1])
        raise RuntimeError(f"down takes {hidden} features, but the layers before it give {sizes}")
    if matrices[0].shape != matrices[-2].shape:
        raise RuntimeError(f"gate takes {matrices[0].shape[1]} features, but up {matrices[1].shape[1]}")
    biases = []
    for layer, matrix in zip(layers, matrices, strict=True):
        _validate.matrix("weight", matrix)
        # Each layer's input has the dtype and device of `x`.
        x, bias = operands.checked(x, layer.bias, matrix, (matrix.shape[0], matrices[0].shape[1]))
        biases.append(bias)
    return x, matrices, biases


def mlp(
    x: Tensor,
    up: nn.Module,
    down: nn.Module,
    gate: nn.Module | None = None,
    *,
    activation: str = "gelu",
    prune_activations: str | None = None,
) -> Tensor:
    """`down(activation(up(x)))`, or with a gate `down(activation(gate(x)) * up(x))`.

    It is fused if all the layers are pruned, or if all are plain and `prune_activations` is set. Any other layers,
    or ones with hooks, are called in turn, for the same result.

    Args:
        activation: "gelu", "gelu_tanh", "silu" (with a gate, SwiGLU) or "squared_relu".
        prune_activations: An `algo` of `sparsify24`, by which the input of `down` is pruned. Only the two
            that end in "notranspose" keep a token's result apart from those of its neighbours.
    """
    _check(activation, prune_activations)
    layers: list[Any] = [up, down] if gate is None else [gate, up, down]
    found = [_form_of(layer) for layer in layers]
    if prune_activations is None:
        fusable = all(form == "pruned" for form in found) and all(layer._is_transposable for layer in layers)
    else:
        fusable = all(form == "plain" for form in found)
    if not fusable or is_transformed() or x.is_nested:
        return _by_layers(x, up, down, gate, activation, prune_activations)

    x, matrices, biases = _checked(x, layers)
    on_weights, on_activations = fused.on_weights, fused.on_activations
    if torch.compiler.is_dynamo_compiling():
        from ._traced import mlp_on_activations as on_activations
        from ._traced import mlp_on_weights as on_weights
    if prune_activations is not None:
        return on_activations(x, matrices, biases, activation, prune_activations, scoped_names())
    rules, fixed = [layer._rule for layer in layers], [layer._fixed for layer in layers]
    held = [layer._held_weight(matrix, mask) for layer, matrix, mask in zip(layers, matrices, fixed, strict=True)]
    masked = [layer._masks_gradient for layer in layers]
    return on_weights(x, matrices, biases, held, rules, fixed, masked, activation, scoped_names())


class Sparse24MLP(rule.Ruled):
    """`mlp` on its own layers: `up_proj`, `down_proj` and, if `gated`, `gate_proj`, as in Llama.

    With `sparse="weights"` they are `Sparse24Linear`s of this `algo` and `gradient`. With "activations" they are plain,
    and `algo` prunes the input of `down_proj`. By default both rank by magnitude: weights in tiles of 4 x 4, and
    activations within each token, so that no token depends on another.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "gelu",
        gated: bool = False,
        sparse: str = "weights",
        algo: str | None = None,
        gradient: str = GRADIENT_DENSE,
    ) -> None:
        _validate.one_of("sparse", sparse, ("weights", "activations"), ValueError)
        _check(activation, None)
        if algo is None:
            algo = BY_MAGNITUDE if sparse == "weights" else BY_MAGNITUDE_IN_ROWS
        check_options(algo, gradient)
        super().__init__()
        self.activation = activation

        def layer(inputs: int, outputs: int) -> nn.Linear:
            if sparse == "activations":
                return nn.Linear(inputs, outputs, bias, device, dtype)
            return Sparse24Linear(inputs, outputs, bias, device, dtype, algo=algo, gradient=gradient)

        self.gate_proj = layer(features, hidden_features) if gated else None
        self.up_proj = layer(features, hidden_features)
        self.down_proj = layer(hidden_features, features)
        if sparse == "activations":
            self.prune_activations = algo

    @property
    def prune_activations(self) -> str | None:
        return self._rule if rule.KEY in self._buffers else None

    @prune_activations.setter
    def prune_activations(self, algo: str | None) -> None:
        _check(self.activation, algo)
        if algo is None:
            self._buffers.pop(rule.KEY, None)
        else:
            self._set_rule(algo, self.down_proj.weight.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A dense checkpoint has no rule, and leaves this one."""
        if (own := self.prune_activations) is not None and prefix + rule.KEY not in state_dict:
            device = state_dict.get(prefix + "down_proj.weight", self.pruning_rule).device
            code = torch.tensor([rule.RULES.index(own)], device=device)
            state_dict[prefix + rule.KEY] = sharded.spread_like(code, self.pruning_rule)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._read_from = None
        if own is not None:
            self._known_rule = self._rule  # for compiled code

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle has the algorithm as an attribute."""
        algo = state.pop("prune_activations", None)
        super().__setstate__(state)
        if algo is not None:
            self.prune_activations = algo

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling() and self.prune_activations is not None:
            self._check_compiled_rule()
        return mlp(
            x,
            self.up_proj,
            self.down_proj,
            self.gate_proj,
            activation=self.activation,
            prune_activations=self.prune_activations,
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, prune_activations={self.prune_activations!r}"
