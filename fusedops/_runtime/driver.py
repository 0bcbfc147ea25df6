"""The few calls of the CUDA driver API that loading and launching need, through ctypes."""

from __future__ import annotations

import contextlib
import ctypes as C
import functools
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from .dispatch import KernelUnavailable


@functools.cache
def library() -> C.CDLL:
    try:
        return C.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise KernelUnavailable(f"the CUDA driver could not be loaded ({error})") from error


def check(status: int, doing: str, error: type[Exception] = RuntimeError) -> None:
    if status:
        message = C.c_char_p()
        library().cuGetErrorString(status, C.byref(message))
        raise error(f"CUDA error {status} while {doing}: {(message.value or b'unknown').decode()}")


@functools.cache
def primary_context(index: int) -> C.c_void_p:
    """The context that PyTorch uses for a device."""
    device, context = C.c_int(), C.c_void_p()
    check(library().cuDeviceGet(C.byref(device), index), "finding the device")
    check(library().cuDevicePrimaryCtxRetain(C.byref(context), device), "retaining the device's context")
    return context


def current_device() -> int | None:
    """That of the calling thread's context, if it has one."""
    device = C.c_int()
    return None if library().cuCtxGetDevice(C.byref(device)) else device.value


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    check(library().cuCtxPushCurrent_v2(primary_context(index)), "entering the device's context")
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(C.byref(C.c_void_p()))


class LaunchAttribute(C.Structure):
    _fields_ = (("id", C.c_int), ("pad", C.c_int), ("value", C.c_int * 16))

    PROGRAMMATIC_STREAM_SERIALIZATION = 6


class LaunchConfig(C.Structure):
    _fields_ = (
        ("grid", C.c_uint * 3),
        ("block", C.c_uint * 3),
        ("shared_bytes", C.c_uint),
        ("stream", C.c_void_p),
        ("attributes", C.POINTER(LaunchAttribute)),
        ("attribute_count", C.c_uint),
    )


@dataclass(slots=True)
class MapLayout:
    """A swizzled TMA view of a tensor. Dimensions run from the contiguous one outwards."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """These count bytes, and leave out the first dimension."""
    box: tuple[int, ...]
    itemsize: int = 2


_UNIT_STEPS = struct.pack("5I", *[1] * 5)
_WORDS = [struct.Struct(f"{count}Q").pack for count in range(6)]


@functools.cache
def _box_and_swizzle(box: tuple[int, ...], itemsize: int) -> tuple[bytes, int]:
    return struct.pack(f"{len(box)}I", *box), {32: 1, 64: 2, 128: 3}[box[0] * itemsize]


def encode_map(into: C.c_void_p, layout: MapLayout, address: C.c_void_p) -> None:
    rank = len(layout.sizes)
    uint8_or_uint16, no_interleave, promote_128_bytes, fill_with_zeros = layout.itemsize - 1, 0, 2, 0
    box, swizzle = _box_and_swizzle(layout.box, layout.itemsize)
    status = library().cuTensorMapEncodeTiled(
        into, uint8_or_uint16, rank, address, _WORDS[rank](*layout.sizes), _WORDS[rank - 1](*layout.strides), box,
        _UNIT_STEPS, no_interleave, swizzle, promote_128_bytes, fill_with_zeros,
    )  # fmt: skip
    if status:
        check(status, f"encoding {layout}", KernelUnavailable)
