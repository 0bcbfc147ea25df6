"""Loads a compiled kernel on a device, and launches it with as little host work as possible."""

from __future__ import annotations

import ctypes as C
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from . import compiler, driver, params, torch_private
from .dispatch import KernelUnavailable

_MAX_DYNAMIC_SHARED_BYTES = 8
_REFUSALS = (1, 209, 701, 801, 912)
"""Statuses that reject a launch and harm nothing: its values, image, resources, features or cluster size."""

Addresses = Mapping[str, int]


class LoadedKernel:
    """A variant loaded on one device. It stays loaded, since a CUDA graph may refer to it."""

    def __init__(self, variant: compiler.Variant, device: int) -> None:
        constants = dict(variant.constants)
        self.name, self.device = variant.entry, device
        self.shared_bytes = int(constants.get("SHARED_BYTES", 0))
        self._module, self.function = C.c_void_p(), C.c_void_p()
        started = time.perf_counter()
        cubin = compiler.cached_cubin(variant)
        compiler.note_if_slow(variant.entry, time.perf_counter() - started)
        cuda = driver.library()
        with driver.on_device(device):
            status = cuda.cuModuleLoadData(C.byref(self._module), cubin)
            driver.check(status, f"loading {variant}", KernelUnavailable)
            status = cuda.cuModuleGetFunction(C.byref(self.function), self._module, variant.entry.encode())
            driver.check(status, f"finding {variant.entry}", KernelUnavailable)
            status = cuda.cuFuncSetAttribute(self.function, _MAX_DYNAMIC_SHARED_BYTES, self.shared_bytes)
            driver.check(status, f"reserving shared memory for {variant}", KernelUnavailable)

    def symbol(self, name: str) -> tuple[int, int]:
        """The address and size of a `__device__` variable."""
        address, size = C.c_uint64(), C.c_size_t()
        with driver.on_device(self.device):
            status = driver.library().cuModuleGetGlobal_v2(C.byref(address), C.byref(size), self._module, name.encode())
        driver.check(status, f"finding {name}")
        return address.value, size.value


@functools.cache
def load(variant: compiler.Variant, device: int) -> LoadedKernel:
    return LoadedKernel(variant, device)


@functools.cache
def _pointer_slots(structure: type[C.Structure], paths: tuple[str, ...]) -> tuple[tuple[int, str], ...]:
    """Each pointer's place in 8-byte words, and its own name: "table" for "schedule.table", "q" for "q.data"."""
    offsets = params.offsets(structure)
    return tuple((offsets[path] // 8, path.removesuffix(".data").rpartition(".")[2]) for path in paths)


class _Map:
    """A tensor map inside a launch's arguments. It is encoded at its first use, and afterwards only moved."""

    __slots__ = ("address", "layout", "name", "place")

    layout: driver.MapLayout

    def __init__(self, name: str, place: int) -> None:
        self.name = name
        self.place = C.c_void_p(place)
        self.address = 0


class _Grid:
    """A kernel with its numbers of blocks and threads."""

    __slots__ = ("_attribute", "config", "config_pointer", "kernel")

    def __init__(self, kernel: LoadedKernel, blocks: int, threads: int, dependent: bool) -> None:
        self.kernel = kernel
        self._attribute = driver.LaunchAttribute(driver.LaunchAttribute.PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))
        self.config = driver.LaunchConfig(
            (blocks, 1, 1), (threads, 1, 1), kernel.shared_bytes, None, C.pointer(self._attribute), dependent
        )
        self.config_pointer = C.byref(self.config)


class Launch:
    """A launch with everything fixed but its addresses.

    The kernel takes one struct. `pointers` lists the paths of its pointer fields, and `maps` its tensor maps. A call
    gives each an address under the field's own name, or under the one that `sources` has for that. With `dependent`,
    the kernel may start while the one before it runs, and must call `await_previous_kernel()`.

    With `fit`, it serves several sizes. A call then passes a record of its own, and `fit(launch, sizes)` runs if that
    is not the last call's. The record is kept until then, so it must hold no tensor. `fit` may
    write to `arguments`, and call `set_blocks` and `set_maps`.
    """

    def __init__(
        self,
        kernel: LoadedKernel,
        arguments: C.Structure,
        *,
        blocks: int = 0,
        threads: int,
        pointers: Sequence[str],
        maps: Mapping[str, driver.MapLayout] | None = None,
        sources: Mapping[str, str] | None = None,
        dependent: bool = False,
        fit: Callable[[Launch, Any], None] = lambda launch, sizes: None,
    ) -> None:
        self._kernel = kernel
        self._cuda = driver.library()
        # Tensor maps must be encoded at 64-byte boundaries, which also round the struct's size.
        size = C.sizeof(arguments)
        storage = C.create_string_buffer(size + 128)
        start = -C.addressof(storage) % 64
        self.arguments: Any = type(arguments).from_buffer(storage, start)
        C.memmove(C.addressof(self.arguments), C.byref(arguments), size)
        self._words = memoryview(storage).cast("B")[start : start + size].cast("Q")
        self._parameters = (C.c_void_p * 1)(C.addressof(self.arguments))
        self._fit, self._sizes = fit, None

        self._sources = sources or {}
        slots = _pointer_slots(type(arguments), tuple(pointers))
        self._pointers = [(slot, self._sources.get(name, name)) for slot, name in slots]
        self._offsets = params.offsets(type(arguments))
        self._maps: dict[str, _Map] = {}
        self.set_maps(maps or {})

        self._grids = [_Grid(kernel, blocks, threads, dependent)]
        self._context = driver.primary_context(kernel.device).value
        self._scratch = C.c_void_p()
        self._scratch_pointer = C.byref(self._scratch)
        self._lock = threading.Lock()

    def set_blocks(self, blocks: int) -> None:
        self._grids[0].config.grid[0] = blocks

    def add_follower(self, kernel: LoadedKernel, blocks: int, threads: int) -> None:
        """Each call then also launches this kernel, as a dependent one with the same arguments."""
        self._grids.append(_Grid(kernel, blocks, threads, dependent=True))

    def set_maps(self, layouts: Mapping[str, driver.MapLayout]) -> None:
        for field, layout in layouts.items():
            if (each := self._maps.get(field)) is None:
                place = C.addressof(self.arguments) + self._offsets[field]
                each = self._maps[field] = _Map(self._sources.get(field, field), place)
            each.layout, each.address = layout, 0

    def __call__(self, stream: int, addresses: Addresses, sizes: Any = None) -> None:
        with self._lock:
            if sizes is not self._sizes:
                self._sizes = None  # in case it is interrupted
                self._fit(self, sizes)
                self._sizes = sizes
            self._cuda.cuCtxGetCurrent(self._scratch_pointer)
            if self._scratch.value == self._context or self._stays_in_context():
                self._launch(stream, addresses)
            else:
                with driver.on_device(self._kernel.device):
                    self._launch(stream, addresses)

    def _stays_in_context(self) -> bool:
        """Says whether a thread whose context is not the kernel's can launch without a switch and back."""
        if self._scratch.value is not None:
            # Another context on the same device is a green one, whose share of the card the kernel must keep to.
            return driver.current_device() == self._kernel.device
        # A new thread, such as autograd's, has none. It gets the one that PyTorch's first kernel would give it.
        if torch_private.current_device() != self._kernel.device:
            return False
        driver.check(self._cuda.cuCtxSetCurrent(C.c_void_p(self._context)), "entering the device's context")
        return True

    def _launch(self, stream: int, addresses: Addresses) -> None:
        cuda = self._cuda
        for each in self._maps.values():
            address = addresses[each.name]
            if address == each.address:
                continue
            self._scratch.value = address
            if not each.address:
                driver.encode_map(each.place, each.layout, self._scratch)
            elif status := cuda.cuTensorMapReplaceAddress(each.place, self._scratch):
                driver.check(status, "moving a tensor map")
            each.address = address
        words = self._words
        for slot, name in self._pointers:
            words[slot] = addresses[name]
        for grid in self._grids:
            grid.config.stream = stream
            if status := cuda.cuLaunchKernelEx(grid.config_pointer, grid.kernel.function, self._parameters, None):
                error = KernelUnavailable if status in _REFUSALS else RuntimeError
                driver.check(status, f"launching {grid.kernel.name}", error)


def addresses_of(tensors: Mapping[str, Tensor | None]) -> dict[str, int]:
    return {name: 0 if x is None else x.data_ptr() for name, x in tensors.items()}
