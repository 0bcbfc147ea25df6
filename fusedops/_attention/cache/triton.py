"""Launches the kernels of `kernels.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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


def _tables(rotary: Rotary, pointer: Callable[[Tensor], Any] = lambda x: x) -> _Tables:
    cos, sin, _ = rotary
    return _Tables._make((pointer(cos), *cos.stride(), pointer(sin), *sin.stride(), *opaque([cos.shape[0]])))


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


class Append:
    """Launches the appending kernel for steps that agree in everything but their addresses and their lengths."""

    _launch: Launch | None = None

    def _plan(self, step: CacheStep, values: Sequence[Tensor]) -> Launch:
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
        self._strides = [x.stride() for x in values]
        self._sizes = (_Sizes(*opaque(sizes)), q.shape[2], kv_heads)
        return Launch(
            kernels.append,
            step.sequences + 1 + sizes.new_tokens + (0 if rotary is None else q.shape[0] * q.shape[1]),
            q.get_device(),
            WRITES=step.k is not None,
            ADVANCE=step.queries_advance,
            DIM=q.shape[3],
            VALUE_DIM=step.v_cache.shape[3],
            FORM=None if rotary is None else _Form.of(rotary, q),
        )

    def __call__(self, step: CacheStep, prepared: Prepared) -> None:
        values: Sequence[Tensor] = ()
        if step.k is not None and step.v is not None:
            values = (step.q, prepared.q, step.k, step.v, step.k_cache, step.v_cache)
        launch = self._launch = self._launch or self._plan(step, values)
        # Triton's launcher asks the driver about each tensor, but takes an address as it is.
        stream = launch.warm_stream()
        pointer: Callable[[Tensor], Any] = (lambda x: x) if stream is None else Tensor.data_ptr
        lengths, length = (None, step.lengths) if isinstance(step.lengths, int) else (step.lengths, 0)
        indices = (
            lengths,
            step.slots,
            step.left_padding,
            step.page_table,
            step.q_start,
            step.new_start,
            step.positions,
        )
        strided: list[Any] = [_Strided(pointer(x), *strides) for x, strides in zip(values, self._strides, strict=True)]
        arguments = (
            tuple(map(pointer, prepared[1:])),
            *(strided or [None] * 6),
            None if step.rotary is None else _tables(step.rotary, pointer),
            _Indices._make([None if x is None else pointer(x) for x in indices]),
            *opaque([length]),
            *self._sizes,
        )
        if stream is None:
            launch(*arguments)
        else:
            launch.again(stream, arguments)
        if values:
            increment_versions((step.k_cache, step.v_cache))
