"""The host side of `csrc/fmha/extras.cuh`."""

from __future__ import annotations

import ctypes as C
import math
from typing import NamedTuple

from torch import Tensor

from ...._runtime.compiler import Constants
from ...._runtime.driver import MapLayout
from ...adapters.modifiers import dropout_threshold
from ...mask import Mask
from ...problem import Problem
from .operands import five_dimensional

NO_GRADIENT, STORED, ADDED = range(3)


class Flags(NamedTuple):
    """Which extras a kernel is compiled with."""

    softcap: bool = False
    alibi: bool = False
    sinks: bool = False
    bias: bool = False
    dropout: bool = False
    bias_gradient: int = NO_GRADIENT

    @classmethod
    def of(cls, problem: Problem, backward: bool) -> Flags:
        bias, gradient = problem.bias, NO_GRADIENT
        if backward and bias is not None and bias.needs_gradient:
            gradient = ADDED if problem.bias_is_broadcast else STORED
        sinks = problem.sinks and not backward
        return cls(problem.softcap > 0, problem.alibi, sinks, bias is not None, problem.dropout > 0, gradient)

    @property
    def per_score(self) -> bool:
        """Whether they add work for each score, and so need registers."""
        return self.softcap or self.alibi or self.bias or self.dropout

    def constants(self) -> Constants:
        return tuple((name.upper(), value) for name, value in self._asdict().items())


PLAIN = Flags()


class Extras(C.Structure):
    _fields_ = (
        *((name, C.c_void_p) for name in ("slopes", "sinks", "seed")),
        *((name, C.c_int) for name in ("slope_stride", "keys_before", "keys_after")),
        ("unit", C.c_float),
        ("before_tanh", C.c_float),
        ("drop_below", C.c_uint),
        ("keep_scale", C.c_float),
        ("unused", C.c_int),
    )
    POINTERS = ("extras.slopes", "extras.sinks", "extras.seed")

    @classmethod
    def of(cls, problem: Problem) -> Extras:
        unit, before_tanh = problem.softcap or problem.scale, problem.scale / (problem.softcap or 1)
        dropout = dropout_threshold(problem.dropout), 1 / (1 - problem.dropout)
        return cls(
            None, None, None, problem.heads * problem.slopes_per_sequence, *problem.trimmed, unit, before_tanh, *dropout
        )


class Series(C.Structure):
    """The polynomial that stands in for softcap's tanh: see `csrc/fmha/forward/modifiers.cuh`."""

    _fields_ = tuple((name, C.c_float) for name in ("linear", "cubic", "quintic", "reach"))
    TERMS, END = (1.0, -0.33249288, 0.11944358), 0.45
    """Its relative error is below 2e-5 up to the end."""

    @classmethod
    def of(cls, problem: Problem) -> Series:
        inner, outer = problem.scale / (problem.softcap or math.inf), scale_log2(problem)
        if not (1e-6 < inner < 1e3 and outer < 1e6):  # the terms must fit float32, and the references be steady
            return cls()
        terms = (outer * term * inner ** (2 * i + 1) for i, term in enumerate(cls.TERMS))
        return cls(*terms, outer * math.tanh(cls.END))


def scale_log2(problem: Problem) -> float:
    return (problem.softcap or problem.scale) * math.log2(math.e)


def tensors(mask: Mask, seed: Tensor | None) -> tuple[Tensor | None, ...]:
    """Those that `Extras.POINTERS` name."""
    slopes, sinks = (None if x is None else x.float().contiguous() for x in (mask.slopes, mask.sinks))
    return slopes, sinks, seed


def addresses(*held: Tensor | None) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in held]


def bias_layout(problem: Problem, box_rows: int) -> MapLayout:
    """A stride of zero broadcasts."""
    assert problem.bias is not None
    batch, head, row, _ = (2 * stride for stride in problem.bias.strides)
    return five_dimensional(
        (problem.kv_len, problem.q_len, problem.heads, problem.batch), (row, head, batch), (64, box_rows)
    )
