"""Generates the `wgmma` wrappers, whose PTX names every accumulator register."""

from __future__ import annotations

import functools


def _wrapper(n: int, from_registers: bool) -> str:
    count = n // 2
    slots = [f"%{count + i}" for i in range(7)]
    if from_registers:
        template, a = "int TransposeB", "const u32* a"
        inputs = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TransposeB)'
        operands = "{{{1},{2},{3},{4}}}, {5}, p, 1, 1, {6}".format(*slots)
    else:
        template, a = "int TransposeA, int TransposeB", "u64 a"
        inputs = '"l"(a), "l"(b), "n"(TransposeA), "n"(TransposeB)'
        operands = "{1}, {2}, p, 1, 1, {3}, {4}".format(*slots)
    accumulators = ",".join(f"%{i}" for i in range(count))
    outputs = ",".join(f'"+f"(d[{i}])' for i in range(count))
    return (
        f"template <{template}> DEVICE void wgmma(float (&d)[{count}], {a}, u64 b, bool accumulate) {{\n"
        f'  asm volatile("{{.reg .pred p; setp.ne.b32 p, {slots[0]}, 0; wgmma.mma_async.sync.aligned.m64n{n}k16.f32." '
        f'ELEMENT "." ELEMENT " {{{accumulators}}}, {operands};}}" : {outputs} : "r"((int)accumulate), {inputs});\n}}\n'
    )


@functools.cache
def header() -> str:
    """`d = a * b (+ d)` for every width, overloaded on the accumulator; `a` is a descriptor or four registers."""
    return "#pragma once\n" + "".join(_wrapper(n, registers) for n in range(8, 257, 8) for registers in (False, True))
