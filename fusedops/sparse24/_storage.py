"""What a file holds of a `Sparse24Tensor`.

A file holds a call of `fusedops.sparse24.restore` on a dictionary, which says nothing of the layout
in memory. Every release reads all earlier versions. Version 1 has:

- "version": 1
- "shape": rows and columns
- "mask": uint8, a bit for each element in row-major order, the lowest bit of a byte first
- "values": the kept elements, in that order
- "rows_24", "columns_24": whether the mask was chosen to be 2:4 in each direction
- "backend": "cutlass", "cusparselt", or "" for the base class
- "requires_grad", "parameter": booleans
- "witness": the bytes of `_WITNESS` as a tensor
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ._backends import pytorch
from ._packed import Packed
from ._pattern import rows_are_24

_VERSION = 1
_WITNESS = list(b"sparse24")


def _check_pattern(keep: torch.Tensor, rows_24: bool, columns_24: bool) -> None:
    if not (rows_24 or columns_24) or (rows_24 and not rows_are_24(keep)) or (columns_24 and not rows_are_24(keep.t())):
        raise RuntimeError("this Sparse24Tensor is damaged: its mask is not 2:4")


def decode(state: dict[str, Any]) -> Packed:
    if state.get("version") != _VERSION:
        raise RuntimeError(f"this Sparse24Tensor has format version {state.get('version')!r}; upgrade fusedops")
    (rows, columns), values = state["shape"], state["values"]
    dense = values.new_zeros(rows, columns)
    keep = pytorch.from_bits(state["mask"]).flatten()[: rows * columns]
    if not values.is_meta:
        # PyTorch's legacy container fills its tensors only after everything has been rebuilt.
        if state["witness"].tolist() != _WITNESS:
            raise RuntimeError("a Sparse24Tensor cannot be read with _use_new_zipfile_serialization=False")
        if keep.numel() != rows * columns or values.shape != (keep.sum().item(),):
            raise RuntimeError("this Sparse24Tensor is damaged: its mask does not match its shape and values")
        _check_pattern(keep.view(rows, columns), state["rows_24"], state["columns_24"])
        dense[keep.view(rows, columns)] = values
    masks = pytorch.encode_masks(keep.view(rows, columns))
    return Packed.under_masks(dense, masks, state["rows_24"], state["columns_24"], "")


def encode(parts: Packed, backend: str, requires_grad: bool, parameter: bool) -> dict[str, Any]:
    keep = parts.keep().flatten()
    return {
        "version": _VERSION,
        "shape": (parts.rows, parts.columns),
        "mask": pytorch.to_bits(F.pad(keep, (0, -len(keep) % 8)).view(-1, 8)),
        "values": parts.values.new_empty(0) if parts.values.is_meta else parts.to_dense().flatten()[keep],
        "rows_24": parts.straight,
        "columns_24": parts.transposable,
        "backend": backend,
        "requires_grad": requires_grad,
        "parameter": parameter,
        "witness": torch.tensor(_WITNESS, dtype=torch.uint8, device="cpu"),
    }
