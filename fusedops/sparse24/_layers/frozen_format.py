"""What a state dict or a pickle holds of a frozen weight. It says nothing of the layout in memory.

Every release reads all earlier versions. In version 1, for a matrix `[out, in]` whose rows are padded
with zeros to whole groups of four:

- "format": int64, `[1, out, in]`
- "weight": `[out, groups, 2]`, two values of each group in column order. A plain layer refuses this shape.
- "positions": uint8, `[out, ceil(groups / 2)]`. Each group has a nibble, an even one the low half of its byte.
  The low two bits are the place of its first value, and the high two the later place of its second.

Version 2 is an FP8 matrix. Its "weight" is float8_e4m3fn, and it adds

- "largest": `[out]`, in the layer's dtype: the magnitude for which each row's code 448 stands
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.arithmetic import ceil_div
from .._backends import pytorch
from .._format import DTYPES, FP8
from .._pattern import groups_of_four

_PLAIN_VERSION, _FP8_VERSION = 1, 2
_PLAIN_FIELDS = ("format", "weight", "positions")
FIELDS = (*_PLAIN_FIELDS, "largest")


def fields(fp8: bool) -> tuple[str, ...]:
    return FIELDS if fp8 else _PLAIN_FIELDS


def is_fp8(state: Mapping[str, Tensor], prefix: str) -> bool:
    """The entries must have passed their check."""
    return state[prefix + "weight"].dtype == FP8


def encode(matrix: Tensor, largest: Tensor | None) -> dict[str, Tensor]:
    """The rows of `matrix` are 2:4. With `largest`, it holds the values of FP8 codes."""
    groups = groups_of_four(matrix)
    pairs, nibbles = pytorch.split(groups, groups != 0)
    nibbles = F.pad(nibbles, (0, nibbles.shape[1] % 2))
    version = _PLAIN_VERSION if largest is None else _FP8_VERSION
    entries = {
        "format": torch.tensor([version, *matrix.shape], device="cpu"),
        "weight": pairs,
        "positions": nibbles[:, 0::2] | nibbles[:, 1::2] << 4,
    }
    return entries if largest is None else entries | {"weight": pairs.to(FP8), "largest": largest.clone()}


def _nibbles(positions: Tensor, groups: int) -> Tensor:
    return torch.stack([positions & 15, positions >> 4], -1).flatten(1)[:, :groups]


def objection(state: Mapping[str, Tensor], prefix: str, shape: Sequence[int]) -> str | None:
    """Why the entries under `prefix` are not a matrix of this shape."""
    for name in _PLAIN_FIELDS:
        if not isinstance(state.get(prefix + name), Tensor):
            return f"{prefix}{name} is missing from a frozen layer's entries"
    header, pairs, positions = (state[prefix + name] for name in _PLAIN_FIELDS)
    rows, columns = shape
    groups = ceil_div(columns, 4)
    numbers = header.flatten().tolist()
    if numbers[:1] not in ([_PLAIN_VERSION], [_FP8_VERSION]):
        return f"{prefix}format is {numbers}, and this release reads versions up to {_FP8_VERSION}; upgrade fusedops"
    fp8, largest = numbers[0] == _FP8_VERSION, state.get(prefix + "largest")
    if numbers[1:] != [rows, columns]:
        return f"{prefix}format gives the outputs and inputs as {numbers[1:]}, but the layer has {[rows, columns]}"
    if pairs.shape != (rows, groups, 2) or pairs.dtype not in ((FP8,) if fp8 else DTYPES):
        kind = FP8 if fp8 else "floating-point"
        return f"{prefix}weight must be {kind} of shape {(rows, groups, 2)}, got {_form(pairs)}"
    if fp8 and not (isinstance(largest, Tensor) and largest.shape == (rows,) and largest.dtype in DTYPES):
        return f"{prefix}largest must be a floating-point tensor of shape {(rows,)}"
    if not fp8 and largest is not None:
        return f"{prefix}largest is no part of version {_PLAIN_VERSION}"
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


def _form(x: Tensor) -> str:
    return f"{x.dtype} of shape {tuple(x.shape)}"


def decode(state: Mapping[str, Tensor], prefix: str, device: torch.device) -> Tensor:
    """The dense matrix, from entries to which there is no objection. FP8 codes come without their scales."""
    header, pairs, positions = (state[prefix + name] for name in _PLAIN_FIELDS)
    columns = int(header[2])
    nibbles = _nibbles(positions.to(device), pairs.shape[1])
    pairs = pairs.detach().to(device, torch.bfloat16 if pairs.dtype == FP8 else None)
    return pytorch.join(pairs, nibbles).flatten(1)[:, :columns]
