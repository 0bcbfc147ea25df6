"""Loads a compiled kernel on a device, and launches it with as little host work as possible."""

from __future__ import annotations

import ctypes as C
import functools
import threading
from collections.abc import Mapping, Sequence

import torch

from . import compiler, driver
from .selection import KernelUnavailable

_MAX_DYNAMIC_SHARED_BYTES = 8


class Kernel:
    """A variant loaded on one device. It stays loaded, since a CUDA graph may refer to it."""

    def __init__(self, variant: compiler.Variant, device: int) -> None:
        constants = dict(variant.constants)
        self.name, self.device = variant.entry, device
        self.shared_bytes = int(constants.get("SHARED_BYTES", 0))
        self._module, self.function = C.c_void_p(), C.c_void_p()
        cubin, cuda = compiler.cached_cubin(variant), driver.library()
        with driver.on_device(device):
            try:
                driver.check(cuda.cuModuleLoadData(C.byref(self._module), cubin), f"loading {variant}")
            except RuntimeError as error:
                raise KernelUnavailable(str(error)) from error
            status = cuda.cuModuleGetFunction(C.byref(self.function), self._module, variant.entry.encode())
            driver.check(status, f"finding {variant.entry}")
            status = cuda.cuFuncSetAttribute(self.function, _MAX_DYNAMIC_SHARED_BYTES, self.shared_bytes)
            driver.check(status, f"reserving shared memory for {variant}")

    def symbol(self, name: str) -> tuple[int, int]:
        """The address and size of a `__device__` variable."""
        address, size = C.c_uint64(), C.c_size_t()
        with driver.on_device(self.device):
            status = driver.library().cuModuleGetGlobal_v2(C.byref(address), C.byref(size), self._module, name.encode())
        driver.check(status, f"finding {name}")
        return address.value, size.value


@functools.cache
def load(variant: compiler.Variant, device: int) -> Kernel:
    return Kernel(variant, device)


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def params_bytes(structure: type[C.Structure], alignment: int = 8) -> tuple[str, int]:
    """The constant with which a kernel checks that its `Params` matches the host's."""
    return "PARAMS_BYTES", C.sizeof(structure) + -C.sizeof(structure) % alignment


def _offset(structure: type[C.Structure], path: str) -> int:
    name, _, rest = path.partition(".")
    inner = {field[0]: field[1] for field in structure._fields_}[name]
    return getattr(structure, name).offset + (_offset(inner, rest) if rest else 0)  # type: ignore[arg-type]


class Launch:
    """A launch with everything fixed but its addresses.

    The kernel takes one struct. `maps` names its tensor maps and `pointers` its pointer fields, and
    a call passes their addresses in those orders. With `dependent`, the kernel may start while the
    one before it runs, and must call `await_previous_kernel()`.
    """

    def __init__(
        self,
        kernel: Kernel,
        params: C.Structure,
        *,
        blocks: int,
        threads: int,
        pointers: Sequence[str],
        maps: Mapping[str, driver.MapLayout] | None = None,
        dependent: bool = False,
    ) -> None:
        self._kernel, self._cuda = kernel, driver.library()
        # Tensor maps must be encoded at 64-byte boundaries, which also round the struct's size.
        self._storage = C.create_string_buffer(C.sizeof(params) + 128)
        start = -C.addressof(self._storage) % 64
        address = C.addressof(self._storage) + start
        C.memmove(address, C.byref(params), C.sizeof(params))
        self._words = memoryview(self._storage).cast("B")[start : start + C.sizeof(params)].cast("Q")
        self._slots = [_offset(type(params), name) // 8 for name in pointers]
        self._maps = [
            (C.c_void_p(address + _offset(type(params), name)), layout) for name, layout in (maps or {}).items()
        ]
        self._mapped = [0] * len(self._maps)
        self._arguments = (C.c_void_p * 1)(address)
        self._attribute = driver.LaunchAttribute(driver.LaunchAttribute.PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))
        self._config = driver.LaunchConfig(
            (blocks, 1, 1), (threads, 1, 1), kernel.shared_bytes, None, C.pointer(self._attribute), dependent
        )
        self._config_pointer = C.byref(self._config)
        self._context = driver.primary_context(kernel.device).value
        self._scratch = C.c_void_p()
        self._scratch_pointer = C.byref(self._scratch)
        self._lock = threading.Lock()

    def __call__(self, stream: int, pointers: Sequence[int], mapped: Sequence[int] = ()) -> None:
        with self._lock:
            self._cuda.cuCtxGetCurrent(self._scratch_pointer)
            if self._scratch.value == self._context:
                self._launch(stream, pointers, mapped)
            else:  # another device is current, or none, as on a new thread of autograd's
                with driver.on_device(self._kernel.device):
                    self._launch(stream, pointers, mapped)

    def _launch(self, stream: int, pointers: Sequence[int], mapped: Sequence[int]) -> None:
        cuda, words, known = self._cuda, self._words, self._mapped
        for i, address in enumerate(mapped):
            if address != known[i]:
                where, layout = self._maps[i]
                if known[i]:
                    self._scratch.value = address
                    if status := cuda.cuTensorMapReplaceAddress(where, self._scratch):
                        driver.check(status, "moving a tensor map")
                else:
                    driver.encode_map(where, layout, address)
                known[i] = address
        for slot, address in zip(self._slots, pointers):  # noqa: B905 (strict= costs as much as the loop)
            words[slot] = address
        self._config.stream = stream
        if status := cuda.cuLaunchKernelEx(self._config_pointer, self._kernel.function, self._arguments, None):
            driver.check(status, f"launching {self._kernel.name}")
