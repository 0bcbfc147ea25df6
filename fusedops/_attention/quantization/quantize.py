"""Quantises q, k and v to FP8 or INT8."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.device import describe
from ..._runtime.settings import scoped_names
from ..._runtime.tracing import needs_operator
from .. import validate
from ..backends.hopper import quantize as hopper
from ..backends.triton.tiles import largest_rotation
from ..plans import small_operators
from . import formats
from .formats import ROTATED_DIMS, Format, Quantized
from .scaled_tensor import ScaledTensor, pack_fp8_tensorwise_per_head

# Dynamo does not trace arithmetic on flags.
_INTEGER, _ROTATED, _CENTRED, _BY_ROW, _BY_TILE, _TRANSPOSED = map(int, Format)


def _with_triton(x: Tensor, form: Format) -> Quantized:
    from ..backends.triton.helpers import quantize

    rotation = formats.rotation(x.shape[3], x.dtype, x.device) if Format.ROTATED in form else None
    codes, scale = quantize(x, rotation, Format.BY_ROW in form, formats.TINY)
    return Quantized(codes, scale, scale.new_empty(0))


def _triton_takes(x: Tensor, form: Format) -> bool:
    device, dim = describe(x.device), x.shape[3]
    fits = device.arch >= 89 and x.element_size() == 2 and dim in ROTATED_DIMS and x.stride(3) == 1
    usual = not form & ~(Format.ROTATED | Format.BY_ROW)
    return fits and usual and (Format.ROTATED not in form or dim <= largest_rotation(device))


def _mostly_with_triton(tensors: Sequence[Tensor], forms: Sequence[Format]) -> list[Quantized]:
    pairs = zip(tensors, forms, strict=True)
    return [_with_triton(x, form) if _triton_takes(x, form) else formats.quantize_plainly(x, form) for x, form in pairs]


def _plainly(tensors: Sequence[Tensor], forms: Sequence[Format]) -> list[Quantized]:
    return list(map(formats.quantize_plainly, tensors, forms))


def _quantize(tensors: Sequence[Tensor], flags: Sequence[int], scoped: str) -> list[Tensor]:
    """The codes, the scale and the shift of each."""
    forms = tuple(map(Format, flags))
    types = tuple((x.dtype, x.shape[3]) for x in tensors)
    hopper_takes = all(map(hopper.takes, tensors))

    def planners() -> small_operators.Planners:
        return {
            "hopper": functools.partial(hopper.plan, types, forms) if hopper_takes else hopper.LIMITS,
            "triton": lambda _: _mostly_with_triton,
            "torch": lambda _: _plainly,
        }

    run = small_operators.choose("quantising", (forms, types, hopper_takes), tensors[0].device, scoped, planners)
    return [part for result in run(tensors, forms) for part in result]


_quantize_operator = torch.library.custom_op("fusedops::_quantize", _quantize, mutates_args=())


@_quantize_operator.register_fake
def _quantized_shapes(tensors: Sequence[Tensor], flags: Sequence[int], scoped: str) -> list[Tensor]:
    return [part for x, form in zip(tensors, flags, strict=True) for part in formats.allocate(x, Format(form))]


def quantize(tensors: Sequence[Tensor], flags: Sequence[int]) -> list[Quantized]:
    run = _quantize_operator if needs_operator(*tensors) else _quantize
    parts = run([x.detach() for x in tensors], flags, scoped_names())
    return [Quantized(*parts[3 * n : 3 * n + 3]) for n in range(len(tensors))]


def int8_formats(rotate: bool, centre: bool, fp8_product: bool) -> list[int]:
    """Returns the formats of q, k and, with `fp8_product`, v."""
    both = _INTEGER + _ROTATED * rotate
    of_keys = both + _CENTRED * centre
    return [both + _BY_ROW, *([of_keys + _BY_TILE, _BY_TILE + _TRANSPOSED] if fp8_product else [of_keys])]


def _check(query: Tensor, key: Tensor, value: Tensor, rotate: bool) -> None:
    validate.check_types(query=query, key=key, value=value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim != 4 or not x.numel():
            raise ValueError(f"{name} must be [batch, length, heads, dim] and not empty, got {list(x.shape)}")
        if isinstance(x, ScaledTensor) or x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            raise TypeError(f"{name} must be float16, bfloat16 or float32, got {x.dtype}")
    if not query.device == key.device == value.device:
        raise ValueError(
            f"query, key and value must be on one device, got {query.device}, {key.device} and {value.device}"
        )
    if rotate and not (query.shape[3] == key.shape[3] and key.shape[3] in ROTATED_DIMS):
        raise ValueError(f"rotate needs one head size among {ROTATED_DIMS}, got {query.shape[3]} and {key.shape[3]}")


def _wrap(codes: Tensor, scale: Tensor, original_dtype: torch.dtype, shift: Tensor | None) -> ScaledTensor:
    if torch.compiler.is_dynamo_compiling():
        from ..routes.dynamo import with_scale

        return with_scale(codes, scale, original_dtype, shift)
    return pack_fp8_tensorwise_per_head(codes, scale, original_dtype, shift)


def _scaled(tensors: Sequence[Tensor], flags: Sequence[int]) -> list[ScaledTensor]:
    return [
        _wrap(codes, scale, x.dtype, shift if form & _CENTRED else None)
        for x, form, (codes, scale, shift) in zip(tensors, flags, quantize(tensors, flags), strict=True)
    ]


def quantize_fp8(
    query: Tensor, key: Tensor, value: Tensor, *, rotate: bool = True
) -> tuple[ScaledTensor, ScaledTensor, ScaledTensor]:
    """The three as `ScaledTensor`s of `float8_e4m3fn`, for the forward pass of attention.

    `query` and `value` get a scale for each row, and `key` one for each head. With `rotate`, `query`
    and `key` are first multiplied by one orthogonal matrix. That leaves their scores as they are, but
    spreads an outlier over all channels. It needs a head size of 16, 32, 64, 128 or 256.

    Args:
        query: `[B, M, H, K]`, like `key` and `value`.
    """
    _check(query, key, value, rotate)
    rotated = _ROTATED * bool(rotate)
    q, k, v = _scaled([query, key, value], [rotated + _BY_ROW, rotated, _BY_ROW])
    return q, k, v


def quantize_int8(
    query: Tensor, key: Tensor, value: Tensor, *, rotate: bool = True, centre: bool = True, fp8_product: bool = False
) -> tuple[ScaledTensor, ScaledTensor, Tensor]:
    """`query` and `key` as `ScaledTensor`s of `int8`, and `value`, for the forward pass of attention.

    INT8 has no NaN, so a value that is not finite makes every result that shares its scale NaN.

    Args:
        query: `[B, M, H, K]`, like `key` and `value`.
        rotate: As for `quantize_fp8`.
        centre: Takes each head's mean key out of the codes, into the key's `shift`. Attention allows for that, also in
            its LSE. Turn it off for keys that will be written into a growing cache.
        fp8_product: Also quantises `value`, to FP8, and lets attention round its weights to FP8. That is faster, and
            less accurate. Otherwise `value` stays in 16 bits, and float32 becomes bfloat16.
    """
    _check(query, key, value, rotate)
    flags = int8_formats(bool(rotate), bool(centre), bool(fp8_product))
    if fp8_product:
        q, k, v = _scaled([query, key, value], flags)
        return q, k, v
    q, k = _scaled([query, key], flags)
    return q, k, value.detach().to(torch.bfloat16) if value.dtype == torch.float32 else value.detach()
