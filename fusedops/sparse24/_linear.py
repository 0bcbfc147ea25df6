"""A linear layer that trains a dense weight and multiplies by its 2:4 form."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._runtime import torch_private
from .._runtime.settings import scoped_names
from .._runtime.tracing import is_transformed
from . import _linear_autograd, _validate
from ._api import GRADIENT_DENSE, GRADIENT_STE, sparsify24
from ._tensor import Sparse24Tensor

M = TypeVar("M", bound=nn.Module)
_BY_MAGNITUDE = "largest_abs_values_greedy"


def _check(algo: str, gradient: str) -> None:
    _validate.algorithm("algo", algo)
    _validate.one_of("gradient", gradient, (GRADIENT_DENSE, GRADIENT_STE), ValueError)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return None


class Sparse24Linear(nn.Linear):
    """`nn.Linear` with the same parameters, whose weight is pruned anew on every call.

    With `gradient="24dense"` the weight's gradient is zero where it was pruned; with "ste" it is
    whole. `reuse_pruned_weights` prunes once for many calls.
    """

    _held: Sparse24Tensor | None = None
    _held_from: tuple[int, int] | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        algo: str = _BY_MAGNITUDE,
        gradient: str = GRADIENT_DENSE,
    ) -> None:
        _check(algo, gradient)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.algo, self.gradient = algo, gradient

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, algo={self.algo!r}, gradient={self.gradient!r}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no block that would release a held weight."""
        return {name: value for name, value in super().__getstate__().items() if name not in ("_held", "_held_from")}

    def _weight_state(self) -> tuple[int, int]:
        return self.weight.data_ptr(), 0 if self.weight.is_inference() else torch_private.version(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        bias: Tensor | None
        x, weight, bias, dtype = input, self.weight, self.bias, _autocast_dtype(input)
        _validate.matrix("weight", weight)
        if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
            raise RuntimeError(f"input must end in {weight.shape[1]} features, got shape {tuple(x.shape)}")
        for name, each in (("input", x), ("bias", bias)):
            if each is not None and each.device != weight.device:
                raise RuntimeError(f"{name} is on {each.device}, but the weight is on {weight.device}")
            if each is not None and each.dtype != weight.dtype and not (dtype and each.is_floating_point()):
                raise RuntimeError(f"{name} is {each.dtype}, but the weight is {weight.dtype}")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise RuntimeError(f"bias must have shape ({weight.shape[0]},), got {tuple(bias.shape)}")
        if dtype:
            x, bias = x.to(dtype), None if bias is None else bias.to(dtype)

        if is_transformed():
            return F.linear(x, sparsify24(weight, self.algo, self.gradient).to(x.dtype), bias)
        linear = _linear_autograd.linear
        if torch.compiler.is_dynamo_compiling():
            from ._traced import linear
        elif self._held is not None and self._held_from != self._weight_state():
            raise RuntimeError("the weight changed inside reuse_pruned_weights(); update it outside the block")
        return linear(x, weight, bias, self._held, self.algo, self.gradient == GRADIENT_DENSE, scoped_names())


def sparsify_linears(
    model: M,
    where: Callable[[str, nn.Linear], bool] | None = None,
    *,
    algo: str = _BY_MAGNITUDE,
    gradient: str = GRADIENT_DENSE,
) -> M:
    """Turns each `nn.Linear` of `model` for which `where(name, layer)` holds into a `Sparse24Linear`, in place.

    Parameters, hooks and the state dict stay as they are. Subclasses of `nn.Linear` are left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    _check(algo, gradient)
    layers: list[Any] = [
        layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and (where is None or where(name, layer))
    ]
    for layer in layers:
        layer.__class__, layer.algo, layer.gradient = Sparse24Linear, algo, gradient
    return model


@contextlib.contextmanager
def reuse_pruned_weights(model: nn.Module) -> Iterator[None]:
    """Prunes each `Sparse24Linear` of `model` on entry, and multiplies by those weights until the block ends."""
    layers = [layer for layer in model.modules() if isinstance(layer, Sparse24Linear)]
    outer = [(layer._held, layer._held_from) for layer in layers]

    def note_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """A fused optimiser does not count its updates in the weights' versions."""
        updated = {id(x) for group in optimizer.param_groups for x in group["params"] if x.grad is not None}
        for layer in layers:
            if id(layer.weight) in updated:
                torch.autograd.graph.increment_version(layer.weight)

    hook = register_optimizer_step_post_hook(note_step)
    try:
        for layer in layers:
            held = sparsify24(layer.weight.detach(), layer.algo)
            dtype = _autocast_dtype(held)
            layer._held, layer._held_from = held.to(dtype) if dtype else held, layer._weight_state()  # type: ignore[assignment]
        yield
    finally:
        hook.remove()
        for layer, before in zip(layers, outer, strict=True):
            layer._held, layer._held_from = before
