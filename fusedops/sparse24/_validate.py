"""Checks of arguments. The exception types are xFormers'."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ._format import ABSENT, ALGORITHMS, DTYPES, masks_shape, meta_shape, values_shape


def matrix(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dim() != 2 or x.layout != torch.strided:
        raise RuntimeError(f"{name} must be a strided 2-D tensor, got shape {tuple(x.shape)} and layout {x.layout}")
    if x.dtype not in DTYPES:
        raise RuntimeError(f"{name} must be float16, bfloat16, float32 or float64, got {x.dtype}")


def one_of(name: str, value: object, known: Collection[str], error: type[Exception]) -> None:
    if not isinstance(value, str) or value not in known:
        raise error(f"{name} must be one of {', '.join(map(repr, known))}, got {value!r}")


def algorithm(name: str, value: object) -> None:
    one_of(name, value, ALGORITHMS, RuntimeError)


def same_place(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    """Both are matrices, whose elements correspond."""
    if x.shape != other.shape:
        raise RuntimeError(f"{name} has shape {tuple(x.shape)}, but {other_name} has {tuple(other.shape)}")
    if x.device != other.device:
        raise RuntimeError(f"{name} is on {x.device}, but {other_name} is on {other.device}")


def factor(name: str, value: object) -> float:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def field(name: str, x: Tensor, shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if tuple(x.shape) not in shapes or x.dtype != dtype or x.device != device:
        raise RuntimeError(
            f"{name} must be {dtype} of shape {shapes[0]} on {device}, as fusedops packs it; "
            f"got {x.dtype} of shape {tuple(x.shape)} on {x.device}"
        )
    if x.storage_offset() * x.element_size() % 16:
        raise RuntimeError(f"{name} must start on a multiple of 16 bytes, got offset {x.storage_offset()}")


def threads_masks(masks: Tensor, shape: Sequence[int], device: torch.device) -> tuple[Tensor, bool]:
    """The masks as they were written, and whether they came transposed."""
    field("threads_masks", masks, [masks_shape(*shape)], torch.uint8, device)
    flipped = masks.stride(0) < masks.stride(1)
    return masks.transpose(0, 1) if flipped else masks, flipped


def fields(
    shape: Sequence[int], packed: Tensor, meta: Tensor, packed_t: Tensor, meta_t: Tensor, masks: Tensor
) -> tuple[Tensor, bool]:
    if len(shape) != 2:
        raise RuntimeError(f"shape must have two sizes, got {tuple(shape)}")
    if not isinstance(packed, Tensor) or packed.dtype not in DTYPES:
        raise RuntimeError("packed must be a float16, bfloat16, float32 or float64 tensor")
    for suffix, values, nibbles, sizes in (("", packed, meta, shape), ("_t", packed_t, meta_t, shape[::-1])):
        field(f"meta{suffix}", nibbles, [meta_shape(*sizes), ABSENT], torch.uint8, packed.device)
        expected = values_shape(*sizes) if nibbles.dim() > 1 else ABSENT
        field(f"packed{suffix}", values, [expected], packed.dtype, packed.device)
    if meta.dim() == meta_t.dim() == 1:
        raise RuntimeError("meta and meta_t are both empty")
    return threads_masks(masks, shape, packed.device)
