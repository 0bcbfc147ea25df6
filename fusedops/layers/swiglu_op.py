"""The SwiGLU feed-forward layer: `(silu(x @ w1.T + b1) * (x @ w2.T + b2)) @ w3.T + b3`."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _backends
from ._stacking import get_stack_strides, stack_or_none

__all__ = [
    "SwiGLU",
    "SwiGLUEagerOp",
    "SwiGLUFusedOp",
    "SwiGLUOp",
    "SwiGLUOpDispatch",
    "SwiGLUPackedFusedOp",
    "swiglu",
    "swiglu_packed",
]


@dataclass(frozen=True)
class SwiGLUOp:
    """A value for `op=`. In xFormers each names a kernel; here all compute the same way."""

    NAME: str
    PACKED_WEIGHTS: bool = False

    def supports(self, dispatch: SwiGLUOpDispatch) -> bool:
        return dispatch.packed_weights or not self.PACKED_WEIGHTS

    def __call__(self, *tensors: Tensor) -> Tensor:
        return (swiglu_packed if self.PACKED_WEIGHTS else swiglu)(*tensors)  # type: ignore[operator]


SwiGLUEagerOp, SwiGLUFusedOp, SwiGLUPackedFusedOp = SwiGLUOp("eager"), SwiGLUOp("fused"), SwiGLUOp("fused.p.cpp", True)


@dataclass
class SwiGLUOpDispatch:
    device: torch.device | str
    dtype: torch.dtype
    dtype_autocast_gpu: torch.dtype | None
    packed_weights: bool
    bias_enabled: bool

    @property
    def op(self) -> SwiGLUOp:
        return SwiGLUEagerOp

    @staticmethod
    def from_arguments(
        x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, w3: Tensor, b3: Tensor | None
    ) -> SwiGLUOpDispatch:
        autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else w1.dtype
        packed = get_stack_strides((w1, w2), 0) is not None
        return SwiGLUOpDispatch(x.device, x.dtype, autocast, packed, all(bias is not None for bias in (b1, b2, b3)))


def _check_shapes(**expected: tuple[Tensor | None, tuple[int, ...]]) -> None:
    for name, (tensor, shape) in expected.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)} to fit x and w3, got {list(tensor.shape)}")


def _sizes(x: Tensor, w3: Tensor) -> tuple[int, int, int]:
    if w3.ndim != 2 or x.ndim == 0:
        raise ValueError(f"x must be [..., in] and w3 [out, hidden], got {list(x.shape)} and {list(w3.shape)}")
    return x.shape[-1], w3.shape[1], w3.shape[0]


def _gate(both: Tensor) -> Tensor:
    return _backends.run("gate", (both,), both)


def swiglu_packed(
    x: Tensor, w1w2: Tensor, b1b2: Tensor | None, w3: Tensor, b3: Tensor | None, *, op: SwiGLUOp | None = None
) -> Tensor:
    """`w1w2` is `[2, hidden, in]` and `b1b2` is `[2, hidden]`. One product and one gate kernel come before `w3`."""
    inner, hidden, outer = _sizes(x, w3)
    _check_shapes(w1w2=(w1w2, (2, hidden, inner)), b1b2=(b1b2, (2, hidden)), b3=(b3, (outer,)))
    return F.linear(_gate(F.linear(x, w1w2.flatten(0, 1), None if b1b2 is None else b1b2.flatten())), w3, b3)


def swiglu(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    w3: Tensor,
    b3: Tensor | None,
    *,
    op: SwiGLUOp | None = None,
) -> Tensor:
    """`x` is `[..., in]`, `w1` and `w2` are `[hidden, in]`, and `w3` is `[out, hidden]`."""
    inner, hidden, outer = _sizes(x, w3)
    _check_shapes(
        w1=(w1, (hidden, inner)), w2=(w2, (hidden, inner)), b1=(b1, (hidden,)), b2=(b2, (hidden,)), b3=(b3, (outer,))
    )
    if (b1 is None) == (b2 is None) and (w1w2 := stack_or_none((w1, w2), 0)) is not None:
        return swiglu_packed(x, w1w2, None if b1 is None or b2 is None else torch.stack((b1, b2)), w3, b3)
    return F.linear(F.silu(F.linear(x, w1, b1)) * F.linear(x, w2, b2), w3, b3)


class SwiGLU(nn.Module):
    """With `_pack_weights`, the first half of `w12` is `w1`, the branch with the SiLU."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features, self.hidden_features, self.out_features = (
            in_features,
            hidden_features or in_features,
            out_features or in_features,
        )
        self.w12 = nn.Linear(in_features, 2 * self.hidden_features, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1, self.w2 = (nn.Linear(in_features, self.hidden_features, bias) for _ in range(2))
        self.w3 = nn.Linear(self.hidden_features, self.out_features, bias)
        self.op: SwiGLUOp | None = None

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x must have shape [..., {self.in_features}], got {list(x.shape)}")
        return self.w3(F.silu(self.w1(x)) * self.w2(x) if self.w12 is None else _gate(self.w12(x)))
