"""What a function captures, as arguments of a kernel: one 64-bit word for each address, size, stride and number."""

from __future__ import annotations

import ctypes as C
import functools
from collections.abc import Callable

import torch

from ...._runtime.params import UINT64, fields
from ...functions.lowering import Program
from ...functions.records import Function

Getter = Callable[[Function], int]
_WORD = (1 << 64) - 1


def _magic(divisor: int) -> int:
    """A multiplier below 2^32, and above it a shift, that together divide any number below 2^31."""
    shift = 31 + (divisor - 1).bit_length()
    return shift << 32 | -(-(1 << shift) // divisor)


class Captured:
    """Printing a function declares the words that it reads. Each method gives the expression for one."""

    def __init__(self, program: Program | None) -> None:
        self._program = program
        self._getters: dict[str, Getter] = {}

    def _word(self, name: str, getter: Getter) -> str:
        self._getters[name] = getter
        return f"captured.{name}"

    def address(self, tensor: int) -> str:
        return self._word(f"tensor{tensor}", lambda function: function.tensors[tensor].data_ptr())

    def gradient(self, tensor: int) -> str:
        assert self._program is not None
        place = self._program.learned.index(tensor)
        return self._word(f"gradient_of{tensor}", lambda function: function.gradients[place].data_ptr())

    def size(self, tensor: int, dim: int) -> str:
        return self._word(f"size{tensor}_{dim}", lambda function: function.tensors[tensor].shape[dim])

    def stride(self, tensor: int, dim: int) -> str:
        """In bytes."""
        assert self._program is not None
        itemsize = self._program.dtypes[tensor].itemsize
        return self._word(f"stride{tensor}_{dim}", lambda function: function.tensors[tensor].stride(dim) * itemsize)

    def integer(self, place: int) -> str:
        return self._word(f"integer{place}", lambda function: function.integers[place] & _WORD)

    def magic(self, place: int) -> str:
        return self._word(f"magic{place}", lambda function: _magic(function.integers[place]))

    def real(self, place: int, dtype: torch.dtype) -> str:
        kind = C.c_double if dtype == torch.float64 else C.c_float
        word = self._word(f"real{place}", lambda function: int.from_bytes(bytes(kind(function.reals[place])), "little"))
        return f"__longlong_as_double({word})" if dtype == torch.float64 else f"__uint_as_float((u32){word})"

    @property
    def _names(self) -> list[str]:
        return list(self._getters) or ["nothing"]

    def declaration(self) -> str:
        return f"struct Captured {{ u64 {', '.join(self._names)}; }};"

    @functools.cached_property
    def structure(self) -> type[C.Structure]:
        return type("Captured", (C.Structure,), {"_fields_": fields(**dict.fromkeys(self._names, UINT64))})

    @property
    def paths(self) -> tuple[str, ...]:
        """For a launch, which takes every word as it takes an address."""
        return tuple(f"captured.{name}" for name in self._getters)

    def words(self, function: Function | None) -> dict[str, int]:
        return {} if function is None else {name: getter(function) for name, getter in self._getters.items()}


@functools.lru_cache(1024)
def with_captured(leading: tuple[tuple[str, type], ...], captured: Captured) -> type[C.Structure]:
    """A kernel's arguments, which end with `captured`."""
    return type("Params", (C.Structure,), {"_fields_": (*leading, *fields(captured=captured.structure))})
