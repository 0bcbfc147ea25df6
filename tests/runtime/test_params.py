"""A kernel whose `Params` differs from the host's declaration does not compile."""

import ctypes as C

import pytest

from fusedops._runtime import compiler, params
from fusedops._runtime.dispatch import KernelUnavailable
from fusedops._runtime.params import FLOAT, INT, POINTER, fields


class Inner(C.Structure):
    _fields_ = fields(rows=INT, columns=INT)


class Declared(C.Structure):
    _fields_ = fields(x=POINTER, y=POINTER, shape=Inner, scale=FLOAT)


SOURCE = """
struct Inner { int rows, columns; };
struct Params { float *x, *y; Inner shape; float scale; };
#include "generated/params.cuh"
extern "C" __global__ void kernel(const Params p) { *p.x = p.scale; }
"""


def build(source):
    return compiler.compile_variant(compiler.Variant("k.cu", "kernel", (), (params.header(Declared), ("k.cu", source))))


def test_the_same_fields_compile(nvrtc):
    assert build(SOURCE)[0].startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "right, wrong",
    [
        ("*x, *y", "*y, *x"),
        ("rows, columns", "columns, rows"),
        ("float scale;", "int scale;"),
        ("float scale;", "float scale; int in_the_padding;"),
        ("Inner shape;", ""),
    ],
)
def test_a_changed_field_does_not(nvrtc, right, wrong):
    with pytest.raises(KernelUnavailable, match="could not compile"):
        build(SOURCE.replace(right, wrong))
