"""Generates the `wgmma` wrappers, whose PTX names every accumulator register."""

from __future__ import annotations

import functools

_FROM_REGISTERS = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)'


def _function(
    name: str, template: str, parameters: str, n: int, shape: str, operands: str, inputs: str, element: str = "ELEMENT"
) -> str:
    """`operands` refers to the `inputs` as {1}, {2} and so on."""
    count = n // 2
    sums, kind, constraint = ("s32", "int", "+r") if element == '"s8"' else ("f32", "float", "+f")
    slots = [f"%{count + i}" for i in range(7)]
    accumulators = ",".join(f"%{i}" for i in range(count))
    outputs = ",".join(f'"{constraint}"(d[{i}])' for i in range(count))
    return (
        f"template <{template}> DEVICE void {name}({kind} (&d)[{count}], {parameters}, bool accumulate) {{\n"
        f'  asm volatile("{{.reg .pred p; setp.ne.b32 p, {slots[0]}, 0; wgmma.mma_async.{shape}.{sums}." '
        f'{element} "." {element} " {{{accumulators}}}, {operands.format(*slots)};}}" '
        f': {outputs} : "r"((int)accumulate), {inputs});\n}}\n'
    )


def _dense(n: int, from_registers: bool) -> str:
    if from_registers:
        template, a = "int TransposeB", "const u32* a"
        inputs = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TransposeB)'
        operands = "{{{1},{2},{3},{4}}}, {5}, p, 1, 1, {6}"
    else:
        template, a = "int TransposeA, int TransposeB", "u64 a"
        inputs = '"l"(a), "l"(b), "n"(TransposeA), "n"(TransposeB)'
        operands = "{1}, {2}, p, 1, 1, {3}, {4}"
    return _function("wgmma", template, f"{a}, u64 b", n, f"sync.aligned.m64n{n}k16", operands, inputs)


def _bfloat16(n: int) -> str:
    forms = [
        ("u64 a, u64 b", "{1}, {2}, p, 1, 1, 0, 0", '"l"(a), "l"(b)'),
        ("const u32* a, u64 b", "{{{1},{2},{3},{4}}}, {5}, p, 1, 1, 0", _FROM_REGISTERS),
    ]
    shape = f"sync.aligned.m64n{n}k16"
    return "".join(
        _function("wgmma_bf16", "int = 0", parameters, n, shape, operands, inputs, element='"bf16"')
        for parameters, operands, inputs in forms
    )


@functools.cache
def bf16_header() -> str:
    """A dense step in bfloat16, whatever the kernel's element is."""
    return "#pragma once\n" + "".join(map(_bfloat16, range(16, 129, 16)))


def _sparse(n: int) -> str:
    return _function(
        "wgmma_sparse",
        "int Selector, int TransposeB",
        "u64 a, u64 b, u32 meta",
        n,
        f"sp.sync.aligned.m64n{n}k32",
        "{1}, {2}, {3}, {4}, p, 1, 1, 0, {5}",
        '"l"(a), "l"(b), "r"(meta), "n"(Selector), "n"(TransposeB)',
    )


def _sparse_fp8(n: int) -> str:
    return _function(
        "wgmma_sparse_fp8",
        "int = 0",
        "u64 a, u64 b, u32 meta",
        n,
        f"sp.sync.aligned.m64n{n}k64",
        "{1}, {2}, {3}, 0, p, 1, 1",
        '"l"(a), "l"(b), "r"(meta)',
        '"e4m3"',
    )


@functools.cache
def header() -> str:
    """`d = a * b (+ d)` for every width, overloaded on the accumulator; `a` is a descriptor or four registers."""
    return "#pragma once\n" + "".join(_dense(n, registers) for n in range(8, 257, 8) for registers in (False, True))


@functools.cache
def sparse_header() -> str:
    """The same with a 2:4 `a`. Selector 0 reads the `meta` of a quad's first two lanes, and 1 that of the others."""
    return "#pragma once\n" + "".join(_sparse(n) + _sparse_fp8(n) for n in range(16, 257, 16))


def _eight_bits(n: int) -> str:
    shape = f"sync.aligned.m64n{n}k32"
    forms = [
        ("wgmma_fp8", "u64 a, u64 b", "{1}, {2}, p, 1, 1", '"l"(a), "l"(b)', '"e4m3"'),
        ("wgmma_fp8", "const u32* a, u64 b", "{{{1},{2},{3},{4}}}, {5}, p, 1, 1", _FROM_REGISTERS, '"e4m3"'),
        ("wgmma_int8", "u64 a, u64 b", "{1}, {2}, p", '"l"(a), "l"(b)', '"s8"'),
    ]
    return "".join(_function(name, "int = 0", parameters, n, shape, *rest) for name, parameters, *rest in forms)


@functools.cache
def fp8_header() -> str:
    """The same for e4m3 and for int8, which sum over 32 columns and cannot transpose."""
    return "#pragma once\n" + "".join(map(_eight_bits, range(8, 257, 8)))
