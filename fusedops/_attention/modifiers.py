"""What changes a score between the product and the softmax. All that the engine knows of each modifier is here."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.plan_cache import form
from .functions import records
from .strides import Strides, broadcast_strides


def as_number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} must be a number: a tensor would get no gradient here")
    if isinstance(value, torch.SymFloat):
        return value  # type: ignore[return-value]
    if not hasattr(type(value), "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r:.80}")
    return float(value)


class Axes(NamedTuple):
    """Where a modifier's tensor has the batch and the heads, counted from its end, for `[B, M, H, K]` inputs."""

    batch: int | None
    heads: int


class Modifiers(NamedTuple):
    bias: Tensor | None = None
    """Added to the scaled scores, or boolean with true for visible."""
    slopes: Tensor | None = None
    """ALiBi's, for each head, or for each sequence and head."""
    sinks: Tensor | None = None
    softcap: float = 0.0
    functions: records.Functions | None = None
    """The score function and the block mask of `flex_attention`."""

    @classmethod
    def from_keywords(cls, softcap: Any = None, alibi_slopes: Any = None, sinks: Any = None) -> Modifiers:
        """Builds the record from the public functions' arguments. A bias comes with the mask."""
        if softcap is None and alibi_slopes is None and sinks is None:
            return NO_MODIFIERS
        for name, x in (("alibi_slopes", alibi_slopes), ("sinks", sinks)):
            if x is not None and not isinstance(x, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if alibi_slopes is not None and alibi_slopes.requires_grad and torch.is_grad_enabled():
            raise ValueError(SLOPES_ARE_CONSTANT)
        return cls(None, alibi_slopes, sinks, 0.0 if softcap is None else as_number("softcap", softcap))

    def replacing(self, **changes: Any) -> Modifiers:
        """`_replace`, in a form that `torch.compile` can trace."""
        values: list[Any] = [changes.get(name, value) for name, value in zip(_FIELDS, self, strict=True)]
        return Modifiers(*values)

    @property
    def tensors(self) -> tuple[Any, ...]:
        """They come first, in the order of `AXES`."""
        return self[: len(AXES)]

    @property
    def score_tensors(self) -> tuple[Tensor, ...]:
        """The tensors that the score function captures, if there is one."""
        return () if self.functions is None or self.functions.score is None else self.functions.score.tensors

    def all_tensors(self) -> list[Tensor]:
        """Those that are present, and those of the functions."""
        present = [x for x in self.tensors if x is not None]
        return present if self.functions is None else present + self.functions.tensors

    @property
    def numbers(self) -> tuple[Any, ...]:
        return (self.softcap,)

    def has_only(self, *names: str) -> bool:
        """For a fast path, which must turn down any modifier that it does not know."""
        others = [value for name, value in zip(_FIELDS, self, strict=True) if name not in names]
        return not any(isinstance(value, Tensor) or value for value in others)

    def key(self) -> Hashable:
        """Returns all that a plan may depend on."""
        *others, functions = self
        return *(form(x) if isinstance(x, Tensor) else x for x in others), functions and functions.signature

    def kind(self) -> Hashable:
        """The same, without sizes and strides."""
        *others, functions = self
        return *((x.ndim, x.dtype) if isinstance(x, Tensor) else x for x in others), functions and functions.signature

    def signature(self, heads: int, bias_gradient: bool) -> ModifiersSignature:
        """The bias must have its four dimensions."""
        return ModifiersSignature(
            bias=None if self.bias is None else Bias.of(self.bias, bias_gradient),
            alibi=self.slopes is not None,
            slopes_per_sequence=self.slopes is not None and self.slopes.numel() > heads,
            sinks=self.sinks is not None,
            softcap=self.softcap,
            functions=self.functions and self.functions.signature,
        )

    def check(self, q: Tensor, k: Tensor, sequences: int) -> None:
        if self.bias is not None:
            _check_bias(self.bias, q, k)
        if not (self.softcap == 0 or 1e-30 < self.softcap < 1e30):
            raise ValueError(f"softcap must be positive and finite, or None, got {self.softcap}")
        heads = math.prod(q.shape[2:-1])
        if self.slopes is not None:
            _check_vector("alibi_slopes", self.slopes, [(heads,), (sequences, heads), (1, heads)], q)
        if self.sinks is not None:
            _check_vector("sinks", self.sinks, [(heads,)], q)

    def plain_logits(self, scores: Tensor, ahead: Tensor) -> Tensor:
        """The definition, in differentiable operations, for scaled scores `[batch, heads, rows, keys]`.

        `ahead` is how far each key lies past its row's bottom-right diagonal. The bias and the slopes must broadcast
        to the scores. A sink joins as a last key.
        """
        if self.softcap:
            scores = self.softcap * (scores / self.softcap).tanh()
        if self.slopes is not None:
            scores = scores - self.slopes.to(scores.dtype) * ahead.abs()
        if self.bias is not None:
            is_mask = self.bias.dtype == torch.bool
            scores = scores.where(self.bias, -torch.inf) if is_mask else scores + self.bias.to(scores.dtype)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)], -1)
        return scores


AXES = {"bias": Axes(-4, -3), "slopes": Axes(-2, -1), "sinks": Axes(None, -1)}
"""Each field that is a tensor has an entry."""
LEARNED = ("bias", "sinks")
"""Those that get a gradient, as they follow q, k and v in `Grads`."""
NO_MODIFIERS = Modifiers()
SLOPES_ARE_CONSTANT = "alibi_slopes gets no gradient, so it must not require one; detach it"
_FIELDS = Modifiers._fields


class Bias(NamedTuple):
    dtype: torch.dtype
    needs_gradient: bool = False
    shape: tuple[int, ...] = (1, 1, 1, 1)
    """Batch, heads, queries and keys, each full or 1."""
    strides: Strides = (0, 0, 0, 0)
    """A stride is zero where the size is 1."""
    aligned: bool = True

    @classmethod
    def of(cls, bias: Tensor, needs_gradient: bool) -> Bias:
        strides = broadcast_strides(bias.shape, bias.stride())
        return cls(bias.dtype, needs_gradient, tuple(bias.shape), strides, bias.data_ptr() % 16 == 0)

    @property
    def has_aligned_rows(self) -> bool:
        """Whether the keys of every row lie in aligned runs of eight."""
        *outer, last = self.strides
        return self.aligned and last == 1 and not any(stride % 8 for stride in outer)


class ModifiersSignature(NamedTuple):
    """The modifiers without their tensors."""

    bias: Bias | None = None
    alibi: bool = False
    slopes_per_sequence: bool = False
    sinks: bool = False
    softcap: float = 0.0
    functions: records.FunctionsSignature | None = None

    def has_only(self, *names: str) -> bool:
        """Answers as `Modifiers.has_only` does."""
        return not any(value for name, value in self._asdict().items() if name not in names)

    def features(self) -> dict[str, bool]:
        """Says which features it uses, by their names in `capabilities.Feature`."""
        return {
            "BIAS": self.bias is not None,
            "SOFTCAP": self.softcap > 0,
            "ALIBI": self.alibi,
            "SINKS": self.sinks,
            "FUNCTIONS": self.functions is not None,
        }

    def phrases(self) -> list[str]:
        bias = [] if self.bias is None else [f"a {str(self.bias.dtype).removeprefix('torch.')} bias"]
        others = {f"softcap {self.softcap}": self.softcap, "ALiBi": self.alibi, "sinks": self.sinks}
        functions = [] if self.functions is None else self.functions.phrases()
        return bias + [phrase for phrase, present in others.items() if present] + functions


def _check_bias(bias: Tensor, q: Tensor, k: Tensor) -> None:
    full = (q.shape[0], *q.shape[2:-1], q.shape[1], k.shape[1])
    pairs = zip(bias.shape[::-1], full[::-1], strict=False)
    if bias.ndim > len(full) or any(size not in (wanted, 1) for size, wanted in pairs):
        raise ValueError(f"attn_bias has shape {list(bias.shape)}, which does not broadcast to {list(full)}")
    if bias.device != q.device:
        raise ValueError(f"attn_bias is on {bias.device}, but query is on {q.device}")
    if not (bias.is_floating_point() or bias.dtype == torch.bool) or bias.layout != torch.strided:
        raise TypeError(f"attn_bias must be a dense floating-point or boolean tensor, got {bias.dtype}, {bias.layout}")


def _check_vector(name: str, x: Tensor, shapes: list[tuple[int, ...]], q: Tensor) -> None:
    if not x.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}")
    if x.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes[:2])
        raise ValueError(f"{name} must have shape {wanted}, got {list(x.shape)}")
    if x.device != q.device:
        raise ValueError(f"{name} is on {x.device}, but query is on {q.device}")
