"""What a state dict or a pickle holds of a frozen weight. Every release reads all earlier versions.

Each version has "format": int64, `[version, out, in]`. Versions 3 and 4 are a layer's own tensors, whose layout
`_format.py` describes. A change to that layout needs a new version, and a migration here.

- "packed": the values of version 3, or the bytes of version 4's FP8 codes
- "packed_meta": their metadata
- "scale_bits", in version 4: int32 `[out]`: the bits of each row's float32 scale, which a cast of the model must spare
- "dtype_marker", in version 4: `[1]`, in the layer's dtype

In version 1, the rows are padded with zeros to whole groups of four:

- "weight": `[out, groups, 2]`, two values of each group in column order
- "positions": uint8, `[out, ceil(groups / 2)]`. Each group has a nibble, an even one the low half of its byte.
  The low two bits are the place of its first value, and the high two the later place of its second.

Version 2 is an FP8 matrix. Its "weight" is float8_e4m3fn, and it adds

- "largest": `[out]`, in the layer's dtype: the magnitude for which each row's code 448 stands
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..._runtime.arithmetic import ceil_div
from ..._runtime.settings import scoped_names
from .. import _codes, _steps
from .._backends import pytorch
from .._format import DTYPES, FP8, codes_shape, meta_shape, values_shape
from .sharded import local

Entries = dict[str, Tensor]

_ROWS_VERSION, _FP8_ROWS_VERSION, _PLAIN_VERSION, _FP8_VERSION = _VERSIONS = (1, 2, 3, 4)
_ROWS_FIELDS = ("format", "weight", "positions")
OWN_FIELDS = ("format", "packed", "packed_meta", "scale_bits", "dtype_marker")
FIELDS = (*OWN_FIELDS, "weight", "positions", "largest")


def _header(version: int, shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([version, *shape], device=device)


def is_fp8(state: Mapping[str, Tensor], prefix: str) -> bool:
    """The entries must have passed their check."""
    return prefix + "largest" in state or prefix + "scale_bits" in state


@torch.inference_mode(False)  # a later backward pass may save them
def encode(matrix: Tensor, largest: Tensor | None = None) -> Entries:
    """The rows of `matrix` are 2:4. With `largest`, it holds the values of FP8 codes."""
    matrix, device = matrix.detach(), matrix.device
    if largest is None:
        masks = pytorch.encode_masks(matrix != 0)
        values, meta, *_ = _steps.pack(scoped_names(), matrix, masks, False, True, False, True)
        return {"format": _header(_PLAIN_VERSION, matrix.shape, device), "packed": values, "packed_meta": meta}
    codes, meta = _codes.pack(matrix)
    return {
        "format": _header(_FP8_VERSION, matrix.shape, device),
        "packed": codes.to(FP8).view(torch.uint8),
        "packed_meta": meta,
        "scale_bits": _codes.scales_for(largest.detach().to(device)).view(torch.int32),
        "dtype_marker": torch.zeros(1, dtype=largest.dtype, device=device),
    }


def encode_as_fp8(matrix: Tensor) -> Entries:
    return encode(*_codes.quantize(matrix.detach()))


@torch.inference_mode(False)
def room_for(shape: Sequence[int], dtype: torch.dtype, device: torch.device, fp8: bool) -> Entries:
    """Allocates entries like those of `encode`, for a load to fill."""
    meta = torch.empty(meta_shape(*shape), dtype=torch.uint8, device=device)
    entries = {"format": _header(_FP8_VERSION if fp8 else _PLAIN_VERSION, shape, device), "packed_meta": meta}
    if not fp8:
        return entries | {"packed": meta.new_empty(values_shape(*shape), dtype=dtype)}
    return entries | {
        "packed": meta.new_empty(codes_shape(*shape)),
        "scale_bits": meta.new_empty(shape[0], dtype=torch.int32),
        "dtype_marker": meta.new_zeros(1, dtype=dtype),
    }


def _form(x: Tensor) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)}"


def _own_objection(state: Mapping[str, Tensor], prefix: str, shape: Sequence[int], fp8: bool) -> str | None:
    for name, like in room_for(shape, torch.float32, torch.device("meta"), fp8).items():
        if not isinstance(x := state.get(prefix + name), Tensor):
            return f"{prefix}{name} is missing from a frozen layer's entries"
        if x.shape != like.shape or x.dtype not in (DTYPES if like.is_floating_point() else (like.dtype,)):
            kind = "floating-point" if like.is_floating_point() else like.dtype
            return f"{prefix}{name} must be {kind} of shape {tuple(like.shape)}, got {_form(x)}"
    meta = local(state[prefix + "packed_meta"])
    if not meta.is_meta and any(((meta >> at & 3) >= (meta >> at + 2 & 3)).any() for at in (0, 4)):
        return f"{prefix}packed_meta is damaged: the two places of a group are not in order"
    return None


def _nibbles(positions: Tensor, groups: int) -> Tensor:
    return torch.stack([positions & 15, positions >> 4], -1).flatten(1)[:, :groups]


def _rows_objection(state: Mapping[str, Tensor], prefix: str, shape: Sequence[int], fp8: bool) -> str | None:
    for name in _ROWS_FIELDS:
        if not isinstance(state.get(prefix + name), Tensor):
            return f"{prefix}{name} is missing from a frozen layer's entries"
    pairs, positions, largest = state[prefix + "weight"], state[prefix + "positions"], state.get(prefix + "largest")
    rows, columns = shape
    groups = ceil_div(columns, 4)
    if pairs.shape != (rows, groups, 2) or pairs.dtype not in ((FP8,) if fp8 else DTYPES):
        kind = FP8 if fp8 else "floating-point"
        return f"{prefix}weight must be {kind} of shape {(rows, groups, 2)}, got {_form(pairs)}"
    if fp8 and not (isinstance(largest, Tensor) and largest.shape == (rows,) and largest.dtype in DTYPES):
        return f"{prefix}largest must be a floating-point tensor of shape {(rows,)}"
    if not fp8 and largest is not None:
        return f"{prefix}largest is no part of version {_ROWS_VERSION}"
    if positions.shape != (rows, ceil_div(groups, 2)) or positions.dtype != torch.uint8:
        return f"{prefix}positions must be torch.uint8 of shape {(rows, ceil_div(groups, 2))}, got {_form(positions)}"
    if pairs.is_meta:
        return None
    nibbles = _nibbles(positions, groups).to(pairs.device)
    if ((nibbles & 3) >= (nibbles >> 2)).any():
        return f"{prefix}positions is damaged: the two places of a group are not in order"
    if columns % 4 and pytorch.join(pairs[:, -1].double(), nibbles[:, -1])[:, columns % 4 :].any():
        return f"{prefix}positions is damaged: it places a value after the last input"
    return None


def objection(state: Mapping[str, Tensor], prefix: str, shape: Sequence[int]) -> str | None:
    """Why the entries under `prefix` are not a matrix of this shape."""
    if not isinstance(header := state.get(prefix + "format"), Tensor):
        return f"{prefix}format is missing from a frozen layer's entries"
    if header.is_meta:
        return _own_objection(state, prefix, shape, is_fp8(state, prefix))
    version, *sizes = numbers = local(header).flatten().tolist() or [None]
    if version not in _VERSIONS:
        return f"{prefix}format is {numbers}, and this release reads versions up to {_VERSIONS[-1]}; upgrade fusedops"
    if sizes != list(shape):
        return f"{prefix}format gives the outputs and inputs as {sizes}, but the layer has {list(shape)}"
    check = _own_objection if version in (_PLAIN_VERSION, _FP8_VERSION) else _rows_objection
    return check(state, prefix, shape, version in (_FP8_ROWS_VERSION, _FP8_VERSION))


def migrated(state: Mapping[str, Tensor], prefix: str) -> Entries:
    """Returns entries to which there is no objection in today's version, without the prefix."""
    if prefix + "positions" not in state:
        return {name: state[prefix + name] for name in OWN_FIELDS if prefix + name in state}
    header, pairs, positions = (state[prefix + name] for name in _ROWS_FIELDS)
    nibbles = _nibbles(positions.to(pairs.device), pairs.shape[1])
    pairs = pairs.detach().to(torch.bfloat16) if pairs.dtype == FP8 else pairs.detach()
    return encode(pytorch.join(pairs, nibbles).flatten(1)[:, : int(header[2])], state.get(prefix + "largest"))
