"""Launches the kernels of `kernels.py`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ..._runtime.arithmetic import power_of_two
from ..._runtime.torch_private import increment_versions
from ..._runtime.tracing import is_ordinary_backward
from ..._runtime.triton_launch import Launch, launch, opaque
from . import kernels, pytorch
from .step import CacheStep, Places, Prepared, Rotary


class _Form(NamedTuple):
    pairs: int
    padded_pairs: int
    interleaved: bool
    dtype: Any

    @classmethod
    def of(cls, rotary: Rotary, x: Tensor) -> _Form:
        pairs = rotary.cos.shape[1]
        dtype = tl.float64 if x.dtype == torch.float64 else tl.float32
        return cls(pairs, power_of_two(pairs), bool(rotary.interleaved), dtype)


class _Strided(NamedTuple):
    data: Tensor
    batch: int
    row: int
    head: int
    channel: int


class _Tables(NamedTuple):
    cos: Tensor
    cos_row: int
    cos_pair: int
    sin: Tensor
    sin_row: int
    sin_pair: int
    rows: int


class _Descale(NamedTuple):
    data: Tensor
    sequence: int
    head: int


class _Indices(NamedTuple):
    lengths: Tensor | None
    slots: Tensor | None
    left_padding: Tensor | None
    page_table: Tensor | None
    q_start: Tensor | None
    new_start: Tensor | None
    positions: Tensor | None


class _Sizes(NamedTuple):
    sequences: int
    q_len: int
    new_len: int
    new_tokens: int
    slots: int
    slot_len: int
    capacity: int
    pitch: int


def _strided(x: Tensor) -> _Strided:
    return _Strided._make((x, *x.stride()))


def _tables(rotary: Rotary) -> _Tables:
    cos, sin, _ = rotary
    return _Tables._make((cos, *cos.stride(), sin, *sin.stride(), *opaque([cos.shape[0]])))


def _rotate_into(out: Tensor, x: Tensor, rotary: Rotary, places: Places, backwards: bool) -> Tensor:
    batch, length, heads, dim = x.shape
    firsts, first = (places.first, 0) if isinstance(places.first, Tensor) else (None, places.first)
    sequences = batch if places.starts is None else places.starts.shape[0] - 1
    form = _Form.of(rotary, x)
    launch(
        kernels.rotate,
        batch * length,
        x,
        _strided(out),
        _strided(x),
        _tables(rotary),
        firsts,
        places.starts,
        opaque([length, sequences, first]),
        heads,
        SIGN=-1 if backwards else 1,
        DIM=2 * form.pairs if out is x else dim,
        FORM=form,
    )
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotary: Rotary, places: Places, backwards: bool) -> Tensor:
        # Saved only so that autograd notices if they change.
        ctx.save_for_backward(*(x for x in (*rotary, *places) if isinstance(x, Tensor) and not x.is_inference()))
        ctx.rotary, ctx.places, ctx.backwards = rotary, places, backwards
        return _rotate_into(x.new_empty(x.shape), x, rotary, places, backwards)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        _ = ctx.saved_tensors
        function = rotate if is_ordinary_backward(d_out) else pytorch.rotate
        return function(d_out, ctx.rotary, ctx.places, not ctx.backwards, False), None, None, None


def rotate(x: Tensor, rotary: Rotary, places: Places, backwards: bool, inplace: bool) -> Tensor:
    """`inplace` is only for a call that needs no gradient."""
    if torch.is_grad_enabled() and (rotary.cos.requires_grad or rotary.sin.requires_grad):
        return pytorch.rotate(x, rotary, places, backwards, inplace)
    if not inplace:
        return _Rotate.apply(x, rotary, places, backwards)
    increment_versions((x,))
    return _rotate_into(x, x, rotary, places, backwards)


def _values(step: CacheStep, prepared: Prepared) -> tuple[Any, ...]:
    return () if step.k is None else (step.q, prepared.q, step.k, step.v, step.k_cache, step.v_cache)


def _indices(step: CacheStep) -> tuple[Tensor | None, ...]:
    lengths = None if isinstance(step.lengths, int) else step.lengths
    return lengths, step.slots, step.left_padding, step.page_table, step.q_start, step.new_start, step.positions


def _common_length(step: CacheStep) -> tuple[int, ...]:
    return opaque([step.lengths]) if isinstance(step.lengths, int) else _NO_LENGTH


_NO_LENGTH = opaque([0])
_NO_VALUES: tuple[Any, ...] = (None,) * 6


class Append:
    """Launches the appending kernel for steps that agree in everything but their addresses and their lengths.

    Once it `is_warm`, it reads only the addresses of a step's tensors.
    """

    _launch: Launch | None = None

    def is_warm(self) -> bool:
        return self._launch is not None and self._launch.is_warm()

    def _search(self, step: CacheStep, prepared: Prepared) -> None:
        q, rotary = step.q, step.rotary
        new_batch, new_len = (0, 0) if step.k is None else step.k.shape[:2]
        slots, slot_len, kv_heads, _ = step.k_cache.shape
        sizes = _Sizes(
            sequences=step.sequences,
            q_len=q.shape[1],
            new_len=new_len,
            new_tokens=new_batch * new_len,
            slots=slots,
            slot_len=slot_len,
            capacity=step.capacity,
            pitch=step.pitch,
        )
        strided: list[Any] = [_strided(x) for x in _values(step, prepared)]
        descales = [None if x is None else _Descale(x, *x.stride()) for x in step.descales]
        tables = None if rotary is None else _tables(rotary)
        self._strides = [x[1:] for x in strided]
        self._table_sizes = None if tables is None else (tables[1:3], tables[4:])
        self._sizes = (_Sizes(*opaque(sizes)), q.shape[2], kv_heads)
        launch = self._launch or Launch(
            kernels.append,
            step.sequences + 1 + sizes.new_tokens + (0 if rotary is None else q.shape[0] * q.shape[1]),
            q.get_device(),
            WRITES=step.k is not None,
            ADVANCE=step.queries_advance,
            DIM=q.shape[3],
            VALUE_DIM=step.v_cache.shape[3],
            FORM=None if rotary is None else _Form.of(rotary, q),
        )
        indices = _Indices._make(_indices(step))
        launch(prepared[1:], *(strided or _NO_VALUES), *descales, tables, indices, *_common_length(step), *self._sizes)
        self._launch = launch

    def _addresses(self, step: CacheStep, prepared: Prepared) -> tuple[Any, ...]:
        """Returns the same arguments with addresses. Triton's launcher would ask the driver about each tensor."""
        _, q_start, kv_start, kv_len = prepared
        strided = _NO_VALUES
        if step.k is not None and step.v is not None:
            of_q, of_rotated, of_k, of_v, of_k_cache, of_v_cache = self._strides
            strided = (
                (step.q.data_ptr(), *of_q),
                (prepared.q.data_ptr(), *of_rotated),
                (step.k.data_ptr(), *of_k),
                (step.v.data_ptr(), *of_v),
                (step.k_cache.data_ptr(), *of_k_cache),
                (step.v_cache.data_ptr(), *of_v_cache),
            )
        descales: Any = step.descales
        if descales[0] is not None or descales[1] is not None:
            descales = [None if x is None else (x.data_ptr(), *x.stride()) for x in descales]
        tables = None
        if step.rotary is not None and self._table_sizes is not None:
            of_cos, of_sin = self._table_sizes
            tables = (step.rotary.cos.data_ptr(), *of_cos, step.rotary.sin.data_ptr(), *of_sin)
        return (
            (q_start.data_ptr(), kv_start.data_ptr(), kv_len.data_ptr()),
            *strided,
            *descales,
            tables,
            tuple([None if x is None else x.data_ptr() for x in _indices(step)]),
            *_common_length(step),
            *self._sizes,
        )

    def __call__(self, step: CacheStep, prepared: Prepared) -> None:
        launch = self._launch
        if launch is not None and (stream := launch.warm_stream()) is not None:
            launch.again(stream, self._addresses(step, prepared))
        else:
            self._search(step, prepared)
        if step.k is not None:
            increment_versions((step.k_cache, step.v_cache))
