"""Launches a Triton kernel on the device of its tensors."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import compiler
from .dispatch import KernelUnavailable
from .torch_private import current_device, current_stream


def opaque(values: Iterable[int]) -> tuple[int, ...]:
    """Triton compiles anew when an integer becomes 1 or a multiple of 16. These never do; kernels shift them back."""
    return tuple(4 * value + 2 for value in values)


def _start(kernel: Any, grid: tuple[int], arguments: Sequence[Any], constants: Mapping[str, Any]) -> Any:
    return kernel[grid](*arguments, **constants)


def _launcher(compiled: Any) -> tuple[Any, tuple[Any, ...]]:
    """A function, and the arguments that it takes between the stream and the kernel's own."""
    import triton

    run, metadata = compiled.run, (compiled.packed_metadata, None, None, None)
    known = triton.__version__.startswith("3.6.") and type(run).__name__ == "CudaLauncher"
    if known and not (run.global_scratch_size or run.profile_scratch_size):  # its wrapper only allocates those
        return run.launch, (compiled.function, run.launch_cooperative_grid, run.launch_pdl, None, None, *metadata)
    return run, (compiled.function, *metadata)


def launch(kernel: Any, programs: int, on: Tensor, *arguments: Any, **constants: Any) -> None:
    Launch(kernel, programs, on.get_device(), **constants)(*arguments)


class Launch:
    """A launch that skips Triton's search for the compiled kernel after its first call.

    Triton specialises a kernel on its integers and on the dtypes and 16-byte alignment of its
    tensors, so every call must agree in those. `constants` has the options, and the kernel's last arguments.
    """

    def __init__(self, kernel: Any, programs: int, device: int, **constants: Any) -> None:
        self._kernel, self._programs, self._device = kernel, programs, device
        # `debug` keeps a kernel's own assertions; the overflow checks that come with it are not wanted.
        self._constants = {"debug": True, "sanitize_overflow": False} | constants
        self._compiled: Any = None

    def is_warm(self) -> bool:
        return self._compiled is not None and current_device() == self._device

    def warm_stream(self) -> int | None:
        """The stream for `again`, or None if that cannot be used."""
        warm = self._compiled is not None and current_device() == self._device
        return current_stream(self._device) if warm else None

    def again(self, stream: int, arguments: tuple[Any, ...]) -> None:
        """It also takes addresses in place of tensors, which saves a call to the driver for each."""
        run, handles, last = self._compiled
        run(self._programs, 1, 1, stream, *handles, *arguments, *last)

    def _search(self, programs: int, arguments: tuple[Any, ...]) -> None:
        started = time.perf_counter()
        try:
            with torch.cuda.device(self._device):
                compiled = _start(self._kernel, (programs,), arguments, self._constants)
        except Exception as error:  # from Triton's passes, ptxas, a C compiler, the disk or the driver
            if type(error).__name__ == "InterpreterError":  # the kernel had begun to run
                raise
            cause = f"{type(error).__name__}: {error}"
            raise KernelUnavailable(f"Triton could not start {self._kernel.__name__} ({cause})") from error
        if compiled is not None:  # the interpreter compiles nothing
            compiler.note_if_slow(self._kernel.__name__, time.perf_counter() - started)
            last = [self._constants[name] for name in self._kernel.arg_names[len(arguments) :]]
            self._compiled = *_launcher(compiled), last

    def prepare(self, *arguments: Any) -> None:
        """Compiles and loads the kernel without running it."""
        if self._compiled is None:
            self._search(0, arguments)

    def __call__(self, *arguments: Any) -> None:
        if (stream := self.warm_stream()) is not None:
            self.again(stream, arguments)
        elif self._programs:
            self._search(self._programs, arguments)
