"""A call of attention, described once: its tensors and its options, and what goes into and out of each pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .functions.records import Functions
from .mask import NO_MASK, Band, KeyLists, Mask, Packing, Sequences
from .modifiers import AXES, NO_MODIFIERS, Modifiers
from .problem import Problem

FORWARD, BACKWARD, BOTH_PASSES = 1, 2, 3
HALF = (torch.float16, torch.bfloat16)

_UNBOUNDED = -1


class Quantization(NamedTuple):
    """What turns quantised inputs back into real values."""

    q: Tensor | None
    k: Tensor
    v: Tensor | None
    """For 8 bits, each is a scale `[batch or sequences, length or tiles, heads]`, and a 16-bit Q or V has none. A
    cache of FP8 codes in int32 words has its coefficient words for `k` and `v`, and nothing for `q`."""
    k_shift: Tensor | None = None
    """`[batch or 1, 1, heads, dim]`, added to INT8 keys."""


class Scalars(NamedTuple):
    """What a flattened call has besides its tensors. The integers may be symbolic."""

    integers: list[int]
    numbers: list[float]
    functions: str
    """The traces of the score and mask functions, or an empty string."""
    captured_integers: list[int]
    captured_reals: list[float]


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

    def with_functions(self, functions: Functions | None) -> Call:
        return Call(self.q, self.k, self.v, self.mask, Modifiers(*self.modifiers[:-1], functions), self.quantization)

    def tensors(self) -> list[Any]:
        """Returns the tensors in the order of `TENSORS`, with None for an absent one, and then its functions' own."""
        (_, seqs, lists), functions = self.mask, self.modifiers.functions
        indices = (None,) * len(INDICES) if seqs is None else seqs.indices
        scales = (None,) * len(SCALES) if self.quantization is None else self.quantization
        captured = () if functions is None else functions.tensors
        listed = None if lists is None else lists.indices
        return [*self.operands, *self.modifiers.tensors, *indices, listed, *scales, *captured]

    def flatten(self) -> tuple[list[Any], Scalars]:
        band, seqs, lists = self.mask
        bounds = [_UNBOUNDED if bound is None else bound for bound in (band.left, band.right)]
        integers = [*bounds, int(band.bottom_right), 0 if lists is None else lists.block_size]
        if seqs is not None:
            integers += seqs.packing.to_integers()
        functions = self.modifiers.functions
        text, captured_integers, captured_reals = ("", [], []) if functions is None else functions.flatten()
        return self.tensors(), Scalars(integers, list(self.modifiers.numbers), text, captured_integers, captured_reals)

    @classmethod
    def unflatten(cls, tensors: Sequence[Any], scalars: Scalars) -> Call:
        """Its functions are not lowered yet: see `Functions.lowered`."""
        left, right, bottom_right, block_size, *packed = scalars.integers
        band = Band(None if left == _UNBOUNDED else left, None if right == _UNBOUNDED else right, bool(bottom_right))
        indices = tensors[len(VARIABLES) : len(VARIABLES) + len(INDICES)]
        seqs = Sequences(Packing.from_integers(packed), *indices) if packed else None
        listed = tensors[len(VARIABLES) + len(INDICES)]
        q, k, v, *modifiers = tensors[: len(VARIABLES)]
        quantization = Quantization(*tensors[len(TENSORS) - len(SCALES) : len(TENSORS)])
        functions = Functions.unflatten(tensors[len(TENSORS) :], *scalars[2:]) if scalars.functions else None
        return cls(
            q,
            k,
            v,
            Mask(band, seqs, None if listed is None else KeyLists(listed, block_size)),
            Modifiers(*modifiers, *scalars.numbers, functions),  # type: ignore[arg-type, call-arg]
            None if quantization.k is None else quantization,
        )


VARIABLES = ("q", "k", "v", *AXES)
INDICES = Sequences._fields[1:]
SCALES = ("q_scale", "k_scale", "v_scale", "k_shift")
TENSORS = (*VARIABLES, *INDICES, "lists", *SCALES)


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
    learned: tuple[int, ...] = ()
    """The places of the score function's tensors that need a gradient."""
    deterministic: bool = False
    """As `torch.use_deterministic_algorithms`, for this call alone."""
    traced: bool = False
    """A compiler or a dispatch mode sees the call, so the results must be as the operators' fake kernels say."""
    keys_apart: bool = False
    """K lacks its first channels, which are V: see `latent.py`."""
    refuses_tf32: bool = False
    """Float32 keeps its accuracy, whatever PyTorch's setting for matrix products."""
    dropout_shard: int = 0
    """Which shard of a `DTensor` the call is, from 1. Shards draw different dropout patterns from equal generators."""
    heads_first: bool = False
    """The output should lie in memory as `[batch, heads, length, dim]`. Only calls with functions ask for that."""
    values_in_keys: bool = False
    """V is the first channels of K, and nobody reads its own gradient. So a kernel may add that to the keys'."""


class Outputs(NamedTuple):
    out: Tensor
    lse: Tensor | None
    """`[batch, heads, q_len]`. It may be None if it is not needed."""
    dropout_state: Tensor | None = None
    """Two int64."""
    softmax_stats: Tensor | None = None
    """A score function adds `[2, batch, heads, q_len]`, which are `row_max` and `log_row_sum`.

    The second is the base-2 logarithm of the row's sum of weights, relative to the first. Both are 0 for a row that
    sees nothing. Their sum, the LSE, would lose the second under a huge score.
    """


outputs_of: Callable[[tuple[Tensor, Any, Any, Any]], Outputs] = functools.partial(tuple.__new__, Outputs)
"""Acts as `Outputs._make`, but without the Python frame, which is a few percent of a warm call."""

Forward = Callable[[Call], Outputs]


class Saved(NamedTuple):
    """What a backward pass starts from."""

    call: Call
    out: Tensor
    lse: Tensor
    d_out: Tensor
    d_lse: Tensor | None = None
    dropout_state: Tensor | None = None
    softmax_stats: Tensor | None = None

    @property
    def seed(self) -> Tensor:
        """The state of a call that has dropout."""
        if self.dropout_state is None:
            raise ValueError("the backward pass of attention with dropout needs the state that its forward pass left")
        return self.dropout_state


class Grads(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
    captured: tuple[Tensor | None, ...] = ()
    """Each tensor of the score function has an entry. It is None for one that is not learned."""


Backward = Callable[[Saved], Grads]
GRADIENTS = Grads._fields[:-1]
"""The names, among `VARIABLES`, of the tensors that can get a gradient."""

Run = TypeVar("Run", Forward, Backward)


@dataclass(frozen=True, slots=True)
class Kernel(Generic[Run]):
    """What a backend plans for one pass. It holds no tensor."""

    run: Run
    resize: Callable[[Problem], Run] | None = None
    """Gives `run` for another problem of the same length bucket, whose strides may differ too."""
    takes_any_view: bool = False
    """It reads only the addresses, dtypes and devices of q, k and v, so any views of the same memory will do.

    A forward pass then also takes a contiguous tensor for its output, after the call.
    """

    @classmethod
    def resizable(cls, resize: Callable[[Problem], Run], problem: Problem) -> Kernel[Run]:
        """Wraps a kernel that takes its sizes and strides from the problem alone."""
        return cls(resize(problem), resize, takes_any_view=True)
