"""Training steps of the fused 2:4 MLPs, and the FP8 2:4 product. Shapes are tokens x width x hidden."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from fusedops import sparse24

from .results import Row
from .sparse24 import OTHER_SHAPES, SHAPES, Shape, check_error, name_of
from .timing import Call, device_us

_FP8 = torch.float8_e4m3fn
_KINDS: dict[str, dict[str, Any]] = {
    "weights": {"sparse": "weights"},
    "activations": {"sparse": "activations", "algo": "largest_abs_values_greedy"},
    "tokenwise": {"sparse": "activations"},
}
"""The second prunes activations in tiles. The third, which is the default, prunes within each token."""


def _activate(activation: str, x: Tensor, up: Tensor | None = None) -> Tensor:
    y = F.gelu(x) if activation == "gelu" else F.silu(x) if activation == "silu" else F.relu(x).square()
    return y if up is None else y * up


_compiled_activate = functools.cache(lambda: torch.compile(_activate, dynamic=True))


def step_calls(shape: Shape, activation: str, dtype: torch.dtype, device: str = "cuda") -> dict[str, Call]:
    """Forward and backward, with all gradients. Every step prunes anew. SiLU is gated."""
    tokens, width, hidden = shape
    x, d_out = (torch.randn(tokens, width, device=device, dtype=dtype, requires_grad=grad) for grad in (True, False))
    options: dict[str, Any] = {"activation": activation, "gated": activation == "silu"}
    models = {
        kind: sparse24.Sparse24MLP(width, hidden, False, device, dtype, **own, **options)
        for kind, own in _KINDS.items()
    }

    def step(model: torch.nn.Module) -> tuple[Tensor, ...]:
        return torch.autograd.grad(model(x), (x, *model.parameters()), d_out)

    for kind, model in models.items():
        fused = step(model)
        with model.down_proj.register_forward_hook(lambda *_: None):  # which has its layers called in turn
            # Rounding may tip a near tie between two activations.
            for actual, expected in zip(fused, step(model), strict=True):
                check_error(kind, actual, expected, 4 if kind == "weights" else 64)

    def dense() -> tuple[Tensor, ...]:
        """Compiling the whole MLP would leave its products to cuBLAS too."""
        *first, down = weights = tuple(models["activations"].parameters())
        activate = _compiled_activate() if device == "cuda" else _activate
        out = F.linear(activate(activation, *(F.linear(x, weight) for weight in first)), down)
        return torch.autograd.grad(out, (x, *weights), d_out)

    dense()
    return {kind: functools.partial(step, model) for kind, model in models.items()} | {"dense": dense}


def _step_rows(shape: Shape, activation: str, dtype: torch.dtype, prefix: str = "") -> Iterator[Row]:
    with fusedops.backend("hopper"):
        us = device_us(step_calls(shape, activation, dtype), rounds=2, count=3)
    for kind in _KINDS:
        yield Row(prefix + kind, f"{name_of(shape, dtype)} {activation}", {"hopper": us[kind], "dense": us["dense"]})


def _fp8_row(shape: Shape) -> Row:
    """Both have a scale for each row and each column, and the tensor cores' fast accumulation."""
    tokens, width, hidden = shape
    x = torch.randn(tokens, width, device="cuda").to(_FP8)
    weight = fusedops.sparsify24(torch.randn(hidden, width, device="cuda").bfloat16()).to_dense().to(_FP8)
    of_rows, of_columns = torch.rand(hidden, 1, device="cuda"), torch.rand(1, tokens, device="cuda")
    packed = sparse24._sparse24_sm90_cutlass_compress(weight)
    calls = {
        "hopper": lambda: sparse24._sparse24_fp8_sm90_cutlass_gemm(*packed, x.t(), a_scale=of_rows, b_scale=of_columns),
        "dense": lambda: torch._scaled_mm(weight, x.t(), of_rows, of_columns, None, None, torch.bfloat16, True),
    }
    with fusedops.backend("hopper"):
        check_error("hopper", calls["hopper"](), calls["dense"](), epsilons=1)
        return Row("fp8", name_of(shape, _FP8), device_us(dict(calls)), 2 * tokens * width * hidden)


def rows() -> Iterator[Row]:
    yield from map(_fp8_row, SHAPES)
    for shape in SHAPES:
        yield from _step_rows(shape, "gelu", torch.float16)
    for shape, activation in zip(OTHER_SHAPES[:3], ("squared_relu", "silu", "silu"), strict=True):
        yield from _step_rows(shape, activation, torch.bfloat16, "other ")
