"""Launches `csrc/fmha/quantize.cu`."""

from __future__ import annotations

import ctypes as C
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...._runtime import launch, params, torch_private
from ...._runtime.arithmetic import ceil_div
from ...._runtime.compiler import Variant
from ...._runtime.device import Device
from ...._runtime.params import INT, INT64, POINTER, fields
from ...quantization.formats import SCALE_TILE, Format, Quantized, allocate
from .operands import ELEMENTS, Strided, readable

FIND_CENTRE, FIND_LARGEST, BY_ROW, BY_TILE, BY_HEAD = range(5)
_STEPS = params.enumeration(
    "generated/quantize_steps.cuh",
    FIND_CENTRE=FIND_CENTRE,
    FIND_LARGEST=FIND_LARGEST,
    BY_ROW=BY_ROW,
    BY_TILE=BY_TILE,
    BY_HEAD=BY_HEAD,
)
_THREADS = 256
_BLOCKS = {64: 4, 128: 2, 256: 1}
"""That a multiprocessor holds, by head size. Each prefetches for the one that will take its place."""


class _Params(C.Structure):
    _fields_ = fields(
        x=Strided,
        codes=POINTER,
        code_strides=INT64 * 3,
        scales=POINTER,
        centres=POINTER,
        largest=POINTER,
        rows=INT,
        heads=INT,
        tiles=INT,
        ahead=INT,
    )


LIMITS = f"takes float16 and bfloat16 at head sizes {list(_BLOCKS)}"


def takes(x: Tensor) -> bool:
    return x.dtype in ELEMENTS and x.shape[3] in _BLOCKS and x.shape[1] < 1 << 30


@functools.cache
def variant(dtype: torch.dtype, dim: int, form: Format, step: int) -> Variant:
    constants = (
        ("ELEMENT", ELEMENTS[dtype]),
        ("DIM", dim),
        ("BLOCKS", _BLOCKS[dim]),
        ("STEP", step),
        ("INTEGER", Format.INTEGER in form),
        ("ROTATED", Format.ROTATED in form),
        ("CENTRED", Format.CENTRED in form and step != FIND_CENTRE),
        ("TRANSPOSED", Format.TRANSPOSED in form),
    )
    return Variant("fmha/quantize.cu", "fusedops_fmha_quantize", constants, (params.header(_Params), _STEPS))


def steps_of(form: Format) -> list[int]:
    last = [BY_ROW] if Format.BY_ROW in form else [BY_TILE] if Format.BY_TILE in form else [FIND_LARGEST, BY_HEAD]
    return [FIND_CENTRE] * (Format.CENTRED in form) + last


def _fit(form: Format, step: int, start: launch.Launch, layout: tuple[tuple[int, ...], ...]) -> None:
    (batch, rows, heads, _), strides, (of_batch, of_rows, of_heads, of_channels) = layout
    arguments = start.arguments
    arguments.x.set(strides)
    arguments.code_strides = of_batch, of_channels if Format.TRANSPOSED in form else of_rows, of_heads
    arguments.rows, arguments.heads = rows, heads
    arguments.tiles = tiles = 1 if step == FIND_CENTRE else ceil_div(rows, SCALE_TILE)
    start.set_blocks(batch * tiles * heads)


def plan(
    kinds: Sequence[tuple[torch.dtype, int]], forms: Sequence[Format], device: Device
) -> Callable[[Sequence[Tensor], Sequence[Format]], list[Quantized]]:
    """Plans for tensors of these dtypes and head sizes.

    A centre is found first, so that its kernel hides under the next.
    """
    steps = [(place, step) for place, form in enumerate(forms) for step in steps_of(form)]
    steps.sort(key=lambda each: each[1] != FIND_CENTRE)
    launches = [
        launch.Launch(
            launch.load(variant(*kinds[place], forms[place], step), device.ordinal),
            _Params(ahead=0 if step == FIND_CENTRE else _BLOCKS[kinds[place][1]] * device.multiprocessors),
            threads=_THREADS,
            pointers=("x.data", "codes", "scales", "centres", "largest"),
            dependent=order > 0,
            fit=functools.partial(_fit, forms[place], step),
        )
        for order, (place, step) in enumerate(steps)
    ]
    by_head = [BY_HEAD in steps_of(form) for form in forms]

    def run(tensors: Sequence[Tensor], forms: Sequence[Format]) -> list[Quantized]:
        inputs = [readable(x)[0] for x in tensors]
        results = list(map(allocate, tensors, forms))
        largest = [
            torch.zeros_like(each.scale) if wanted else None for each, wanted in zip(results, by_head, strict=True)
        ]
        stream = torch_private.current_stream(device.ordinal)
        for (place, _), start in zip(steps, launches, strict=True):
            x, (codes, scale, shift) = inputs[place], results[place]
            named = {"x": x, "codes": codes, "scales": scale, "centres": shift, "largest": largest[place]}
            start(stream, launch.addresses_of(named), (x.shape, x.stride(), codes.stride()))
        return results

    return run
