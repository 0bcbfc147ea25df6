"""Saving and copying a `Sparse24Tensor`.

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

import copy
from typing import Any

import torch
import torch.nn.functional as F

from ._backends import pytorch
from ._packed import Packed
from ._tensor import CLASSES, Sparse24Tensor, parts_of

_VERSION = 1
_WITNESS = list(b"sparse24")


def _with_flags(x: Any, requires_grad: bool, parameter: bool) -> Sparse24Tensor:
    x.requires_grad, x._is_param = requires_grad, parameter
    return x


def restore(state: dict[str, Any]) -> Sparse24Tensor:
    """Rebuilds a saved tensor, on the device that its parts were loaded to."""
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
        dense[keep.view(rows, columns)] = values
    parts = Packed.under_mask(dense, keep.view(rows, columns), state["rows_24"], state["columns_24"])
    x = CLASSES.get(state["backend"], Sparse24Tensor)._of(parts)
    return _with_flags(x, state["requires_grad"], state["parameter"])


restore.__module__ = "fusedops.sparse24"
torch.serialization.add_safe_globals([restore])


def stored_form(x: Sparse24Tensor) -> tuple[Any, ...]:
    parts = parts_of(x)
    keep = parts.keep().flatten()
    state = {
        "version": _VERSION,
        "shape": tuple(x.shape),
        "mask": pytorch.to_bits(F.pad(keep, (0, -len(keep) % 8)).view(-1, 8)),
        "values": x.packed.new_empty(0) if x.is_meta else parts.to_dense().flatten()[keep],
        "rows_24": parts.straight,
        "columns_24": parts.transposable,
        "backend": next((name for name, kind in CLASSES.items() if isinstance(x, kind)), ""),
        "requires_grad": x.requires_grad,
        "parameter": isinstance(x, torch.nn.Parameter),
        "witness": torch.tensor(_WITNESS, dtype=torch.uint8, device="cpu"),
    }
    return restore, (state,)


def deep_copy(x: Sparse24Tensor, memo: dict[int, Any]) -> Sparse24Tensor:
    """Tensors that share a mask still do when they are copied together."""
    parts = Packed._make(copy.deepcopy(field, memo) for field in parts_of(x))
    return _with_flags(x._of(parts), x.requires_grad, isinstance(x, torch.nn.Parameter))
