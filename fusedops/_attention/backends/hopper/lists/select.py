"""Launches `csrc/fmha/lists/select.cu`."""

from __future__ import annotations

import ctypes as C
from collections.abc import Callable

from torch import Tensor

from ....._runtime import launch, params, torch_private
from ....._runtime.compiler import Variant
from ....._runtime.device import Device
from ....._runtime.params import INT, POINTER, fields

_THREADS = 1024


class _Params(C.Structure):
    _fields_ = fields(scores=POINTER, firsts=POINTER, ends=POINTER, chosen=POINTER, pitch=INT, count=INT)


SELECT = Variant("fmha/lists/select.cu", "fusedops_lists_select", (), (params.header(_Params),))


def _fit(start: launch.Launch, sizes: tuple[int, int, int]) -> None:
    queries, start.arguments.pitch, start.arguments.count = sizes
    start.set_blocks(queries)


def plan(device: Device) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
    """Returns `best_keys` of the `torch` backend, for contiguous tensors and float32 rows of a multiple of 4."""
    pointers = ("scores", "firsts", "ends", "chosen")
    start = launch.Launch(launch.load(SELECT, device.ordinal), _Params(), threads=_THREADS, pointers=pointers, fit=_fit)

    def best_keys(into: Tensor, scores: Tensor, first: Tensor, end: Tensor) -> None:
        addresses = launch.addresses_of({"scores": scores, "firsts": first, "ends": end, "chosen": into})
        start(torch_private.current_stream(device.ordinal), addresses, (first.numel(), scores.shape[2], into.shape[2]))

    return best_keys
