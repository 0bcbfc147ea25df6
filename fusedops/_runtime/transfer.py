"""Sends lengths and offsets to a device without waiting for it."""

from __future__ import annotations

import array
from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 4
"""In elements. Triton compiles anew for a pointer that is not on a 16-byte boundary."""


def index_tensors(lists: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, ...]:
    """An int32 tensor for each list, from one copy. Some list must not be empty."""
    words, sizes = array.array("i"), []
    for values in lists:
        gap = -len(values) % _ALIGNMENT
        words.extend(values)
        words.extend([0] * gap)
        sizes += [len(values), gap]
    whole = torch.frombuffer(words, dtype=torch.int32)
    if device.type == "cuda":
        whole = whole.pin_memory()
    return whole.to(device, non_blocking=device.type == "cuda").split_with_sizes(sizes)[::2]
