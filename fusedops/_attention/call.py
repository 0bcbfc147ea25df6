"""A call of attention, described once: its tensors and its options, and what goes into and out of each pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .mask import NO_MASK, Band, Mask, Packing, Sequences
from .modifiers import AXES, NO_MODIFIERS, Modifiers

FORWARD, BACKWARD, BOTH_PASSES = 1, 2, 3

_UNBOUNDED = -1


class Quantization(NamedTuple):
    """What turns quantised inputs back into real values."""

    q: Tensor | None
    k: Tensor
    v: Tensor | None
    """For 8 bits, each is a scale `[batch or sequences, length or tiles, heads]`, and a 16-bit V has none. A cache of
    FP8 codes in int32 words has its coefficient words for `k` and `v`, and nothing for `q`."""
    k_shift: Tensor | None = None
    """`[batch or 1, 1, heads, dim]`, added to INT8 keys."""


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask = NO_MASK
    modifiers: Modifiers = NO_MODIFIERS
    quantization: Quantization | None = None

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self[:3]

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.mask.seqs is None else self.mask.seqs.size

    def with_operands(self, q: Tensor, k: Tensor, v: Tensor) -> Call:
        return Call(q, k, v, self.mask, self.modifiers, self.quantization)

    def with_bias(self, bias: Tensor | None) -> Call:
        return Call(self.q, self.k, self.v, self.mask, self.modifiers.replacing(bias=bias), self.quantization)

    def flatten(self) -> tuple[list[Any], list[int], list[float]]:
        """Its tensors, in the order of `TENSORS`; the integers, which may be symbolic; and the other numbers."""
        band, seqs = self.mask
        bounds = [_UNBOUNDED if bound is None else bound for bound in (band.left, band.right)]
        integers = [*bounds, int(band.bottom_right)]
        indices: Sequence[Tensor | None] = (None,) * len(INDICES)
        if seqs is not None:
            integers += seqs.packing.to_integers()
            indices = seqs.indices
        scales = (None,) * len(SCALES) if self.quantization is None else self.quantization
        return [*self.operands, *self.modifiers.tensors, *indices, *scales], integers, list(self.modifiers.numbers)

    @classmethod
    def unflatten(cls, tensors: Sequence[Any], integers: Sequence[int], numbers: Sequence[float]) -> Call:
        left, right, bottom_right, *packed = integers
        band = Band(None if left == _UNBOUNDED else left, None if right == _UNBOUNDED else right, bool(bottom_right))
        seqs = Sequences(Packing.from_integers(packed), *tensors[len(VARIABLES) : -len(SCALES)]) if packed else None
        q, k, v, *modifiers = tensors[: len(VARIABLES)]
        quantization = Quantization(*tensors[-len(SCALES) :])
        return cls(
            q,
            k,
            v,
            Mask(band, seqs),
            Modifiers(*modifiers, *numbers),  # type: ignore[arg-type]
            None if quantization.k is None else quantization,
        )


VARIABLES = ("q", "k", "v", *AXES)
INDICES = Sequences._fields[1:]
SCALES = ("q_scale", "k_scale", "v_scale", "k_shift")
TENSORS = VARIABLES + INDICES + SCALES


class Options(NamedTuple):
    """The arguments of a call other than its tensors and mask."""

    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    forward_op: str = ""
    """The backend that `op=` names, if any."""
    backward_op: str = ""
    scoped: str = ""
    """The names of the enclosing `fusedops.backend` block."""
    passes: int = FORWARD
    needs_lse: bool = False
    bias_gradient: bool = False
    traced: bool = False
    """A compiler or a dispatch mode sees the call, so the results must be as the operators' fake kernels say."""
    deterministic: bool = False
    """As `torch.use_deterministic_algorithms`, for this call alone."""
    keys_apart: bool = False
    """K lacks its first channels, which are V: see `latent.py`."""
    refuses_tf32: bool = False
    """Float32 keeps its accuracy, whatever PyTorch's setting for matrix products."""
    dropout_shard: int = 0
    """Which shard of a `DTensor` the call is, from 1. Shards draw different dropout patterns from equal generators."""


Outputs = tuple[Tensor, Tensor | None, Tensor | None]
"""A contiguous `out`; `lse` as `[batch, heads, q_len]`, at least if needed; and the dropout state, two int64."""

Forward = Callable[[Call], Outputs]


class Saved(NamedTuple):
    """What a backward pass starts from."""

    call: Call
    out: Tensor
    lse: Tensor
    d_out: Tensor
    d_lse: Tensor | None = None
    dropout_state: Tensor | None = None

    @property
    def seed(self) -> Tensor:
        """The state of a call that has dropout."""
        if self.dropout_state is None:
            raise ValueError("the backward pass of attention with dropout needs the state that its forward pass left")
        return self.dropout_state

    @property
    def peaks(self) -> Tensor:
        """What a score function leaves in the same place: see `Functions`."""
        assert self.dropout_state is not None
        return self.dropout_state


class Grads(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None


Backward = Callable[[Saved], Grads]
