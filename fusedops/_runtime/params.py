"""The arguments of a CUDA kernel: one struct, declared in Python, to which the compiler holds the kernel's own."""

from __future__ import annotations

import ctypes as C
import functools
from collections.abc import Iterator
from typing import Any

POINTER: Any = C.c_void_p
INT, UINT, INT64, UINT64, FLOAT = C.c_int, C.c_uint, C.c_int64, C.c_uint64, C.c_float
TENSOR_MAP = C.c_char * 128

HEADER = "generated/params.cuh"
"""A kernel includes this after its `struct Params`."""

_KINDS = {POINTER: "POINTER", FLOAT: "REAL"}
_PRELUDE = """#pragma once
namespace params_check {
enum Kind { POINTER, REAL, OTHER };
template <class T> constexpr Kind KIND = OTHER;
template <class T> constexpr Kind KIND<T*> = POINTER;
template <> constexpr Kind KIND<float> = REAL;
#ifdef __CUDACC_RTC__
#define OFFSET(path) __INTADDR__(&((Params*)0)->path)
#else
#define OFFSET(path) __builtin_offsetof(Params, path)
#endif
"""


def fields(**types: Any) -> tuple[tuple[str, Any], ...]:
    """The `_fields_` of a ctypes structure, in order. The names are those of the CUDA source."""
    return tuple(types.items())


def _walk(structure: Any, prefix: str = "", start: int = 0) -> Iterator[tuple[str, int, Any]]:
    """The path, offset and type of each field, and of the fields within it."""
    for name, kind in structure._fields_:
        offset = start + getattr(structure, name).offset
        yield prefix + name, offset, kind
        if issubclass(kind, C.Structure):
            yield from _walk(kind, f"{prefix}{name}.", offset)


@functools.cache
def offsets(structure: type[C.Structure]) -> dict[str, int]:
    """Returns each field's offset by its path, such as "schedule.table"."""
    return {path: offset for path, offset, _ in _walk(structure)}


def _binding(structure: Any, value: str) -> str:
    """Compiles only for exactly this many fields, so it finds one that hides in padding."""
    return f"  {{ auto& [{', '.join(name for name, _ in structure._fields_)}] = {value}; }}"


@functools.cache
def header(structure: type[C.Structure]) -> tuple[str, str]:
    """The name and text of a header that fails to compile unless `Params` has the same fields in the same places."""
    checks = []
    bindings = [_binding(structure, "all_params")]
    for path, offset, kind in _walk(structure):
        same_place = f"OFFSET({path}) == {offset} && sizeof(((Params*)0)->{path}) == {C.sizeof(kind)}"
        same_kind = f"KIND<decltype(((Params*)0)->{path})> == {_KINDS.get(kind, 'OTHER')}"
        checks.append(f'static_assert({same_place} && {same_kind}, "Params.{path} differs from the host\'s");')
        if issubclass(kind, C.Structure):
            bindings.append(_binding(kind, f"all_params.{path}"))
    counts = ["inline void count_fields(Params& all_params) {", *bindings, "}"]
    return HEADER, "\n".join([_PRELUDE, *checks, *counts, "#undef OFFSET", "}", ""])


def enumeration(name: str, **values: int) -> tuple[str, str]:
    """The name and text of a header that gives a kernel these constants."""
    return name, "#pragma once\n" + "".join(f"constexpr int {key} = {value};\n" for key, value in values.items())
