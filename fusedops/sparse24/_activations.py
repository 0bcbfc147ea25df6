"""The activations that a fused MLP takes, in plain operations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import params

_aten = torch.ops.aten


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """This takes the result's gradient and the input."""


ACTIVATIONS = {
    "gelu": Activation(F.gelu, _aten.gelu_backward),
    "gelu_tanh": Activation(
        functools.partial(F.gelu, approximate="tanh"), functools.partial(_aten.gelu_backward, approximate="tanh")
    ),
    "silu": Activation(F.silu, _aten.silu_backward),
    "squared_relu": Activation(lambda x: x.relu().square(), lambda gradient, x: 2 * gradient * x.relu()),
}

NUMBERS = {name: number for number, name in enumerate(("", *ACTIVATIONS))}
"""The kernels know the activations by these numbers."""
HEADER = params.enumeration(
    "generated/activations.cuh", **{name.upper() or "NO_ACTIVATION": number for name, number in NUMBERS.items()}
)


def activated(x: Tensor, activation: str, up: Tensor | None) -> Tensor:
    y = ACTIVATIONS[activation].function(x)
    return y if up is None else y * up


def gradients(d_out: Tensor, x: Tensor, activation: str, up: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of `activated` for `x` and `up`."""
    function, backward = ACTIVATIONS[activation]
    if up is None:
        return backward(d_out, x), None
    return backward(d_out * up, x), d_out * function(x)
