"""The host side of `csrc/fmha/modifiers.cuh`."""

from __future__ import annotations

import ctypes as C
import math
from typing import NamedTuple

from torch import Tensor

from ...._runtime.compiler import Constants
from ...._runtime.driver import MapLayout
from ...._runtime.params import FLOAT, INT, INT64, POINTER, UINT, fields
from ...adapters.modifiers import dropout_threshold
from ...functions.lowering import Program
from ...modifiers import Modifiers
from ...problem import Problem
from .operands import map_layout

NO_GRADIENT, STORED, ADDED = range(3)
"""What becomes of a bias' gradient: 16 bits in aligned rows, or added to float32 sums where the bias is broadcast."""


class Flags(NamedTuple):
    """Which modifiers a kernel is compiled with."""

    softcap: bool = False
    alibi: bool = False
    sinks: bool = False
    bias: bool = False
    dropout: bool = False
    bias_gradient: int = NO_GRADIENT
    tiled: bool = False
    """A tile mask takes the place of the band."""
    score: Program | None = None
    bias_by_key: bool = False
    """All queries have the same bias, so a tile of it is one row."""
    listed: bool = False
    """The kernel tests the bits of `csrc/fmha/lists/row_bits.cuh`."""

    @classmethod
    def of(cls, problem: Problem, backward: bool) -> Flags:
        modifiers, gradient = problem.modifiers, NO_GRADIENT
        if backward and modifiers.bias is not None and modifiers.bias.needs_gradient:
            gradient = ADDED if problem.bias_is_broadcast else STORED
        functions = problem.functions
        return cls(
            softcap=modifiers.softcap > 0,
            alibi=modifiers.alibi,
            sinks=modifiers.sinks and not backward,
            bias=modifiers.bias is not None,
            dropout=problem.dropout > 0,
            bias_gradient=gradient,
            bias_by_key=modifiers.bias is not None and modifiers.bias.strides[2] == 0 and gradient != STORED,
            listed=problem.lists is not None,
            tiled=functions is not None and functions.masks is not None,
            score=functions.score if functions is not None and isinstance(functions.score, Program) else None,
        )

    @property
    def per_score(self) -> bool:
        """Whether they add work for each score, and so need registers."""
        return self.softcap or self.alibi or self.bias or self.dropout or self.score is not None

    @property
    def has_functions(self) -> bool:
        return self.tiled or self.score is not None

    def bias_bytes(self, queries: int, keys: int) -> int:
        """What a tile of the bias takes in shared memory."""
        return self.bias * (8 if self.bias_by_key else queries) * keys * 2

    def has_shortcut(self, reversed_keys: bool) -> bool:
        """Whether softcap or ALiBi joins the forward kernel's exponent: see `csrc/fmha/forward/modifiers.cuh`."""
        return not self.bias and ((reversed_keys and not self.softcap) if self.alibi else self.softcap)

    def constants(self) -> Constants:
        values = self._asdict() | {"score": self.score is not None}
        return tuple((name.upper(), value) for name, value in values.items())


PLAIN = Flags()


class ModifierParams(C.Structure):
    _fields_ = fields(
        slopes=POINTER,
        sinks=POINTER,
        seed=POINTER,
        slope_stride=INT,
        keys_before=INT,
        keys_after=INT,
        logit_scale=FLOAT,
        tanh_scale=FLOAT,
        drop_below=UINT,
        keep_scale=FLOAT,
    )
    POINTERS = ("modifiers.slopes", "modifiers.sinks", "modifiers.seed")

    @classmethod
    def of(cls, problem: Problem) -> ModifierParams:
        softcap = problem.modifiers.softcap
        keys_before, keys_after = problem.trimmed
        return cls(
            slope_stride=problem.heads * problem.modifiers.slopes_per_sequence,
            keys_before=keys_before,
            keys_after=keys_after,
            logit_scale=softcap or problem.scale,
            tanh_scale=problem.scale / (softcap or 1),
            drop_below=dropout_threshold(problem.dropout),
            keep_scale=1 / (1 - problem.dropout),
        )


class StridedBias(C.Structure):
    _fields_ = fields(data=POINTER, batch_stride=INT64, head_stride=INT64, row_stride=INT64, key_stride=INT64)

    @classmethod
    def of(cls, problem: Problem) -> StridedBias:
        return cls() if problem.bias is None else cls(None, *problem.bias.strides)


class RowBits(C.Structure):
    _fields_ = fields(data=POINTER, entry_stride=UINT, row_stride=UINT, head_stride=UINT, most_keys=INT)
    GROUP_KEYS = 128

    @classmethod
    def of(cls, problem: Problem) -> RowBits:
        lists = problem.lists
        return cls() if lists is None else cls(None, *lists.bit_strides, min(lists.keys, problem.kv_len))


class SoftcapSeries(C.Structure):
    """The polynomial that stands in for softcap's tanh: see `csrc/fmha/forward/modifiers.cuh`."""

    _fields_ = fields(linear=FLOAT, cubic=FLOAT, quintic=FLOAT, accurate_up_to=FLOAT)
    TERMS, END = (1.0, -0.33249288, 0.11944358), 0.45
    """Its relative error is below 2e-5 up to the end."""

    @classmethod
    def of(cls, problem: Problem) -> SoftcapSeries:
        inner, outer = problem.scale / (problem.modifiers.softcap or math.inf), scale_log2(problem)
        if not (1e-6 < inner < 1e3 and outer < 1e6):  # the terms must fit float32, and the references be steady
            return cls()
        terms = (outer * term * inner ** (2 * i + 1) for i, term in enumerate(cls.TERMS))
        return cls(*terms, outer * math.tanh(cls.END))


def scale_log2(problem: Problem) -> float:
    return (problem.modifiers.softcap or problem.scale) * math.log2(math.e)


def tensors(modifiers: Modifiers, seed: Tensor | None) -> dict[str, Tensor | None]:
    """What the kernels read, by the names of their arguments."""
    slopes, sinks = (None if x is None else x.float().contiguous() for x in (modifiers.slopes, modifiers.sinks))
    return {"bias": modifiers.bias, "slopes": slopes, "sinks": sinks, "seed": seed}


def bias_layout(problem: Problem, flags: Flags, queries: int) -> MapLayout:
    """A stride of zero broadcasts."""
    assert problem.bias is not None
    batch, head, row, column = problem.bias.strides
    shape = (problem.batch, problem.q_len, problem.heads, problem.kv_len)
    return map_layout(shape, (batch, row, head, column), False, 1 if flags.bias_by_key else queries, 64)
