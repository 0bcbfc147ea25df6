"""Compiles a variant of a CUDA kernel as a library for the CPU."""

import functools
import hashlib
import os
import re
import subprocess
from pathlib import Path

from fusedops._runtime import compiler

HERE = Path(__file__).parent
OPTIONS = "-std=c++20 -Og -w -Wno-narrowing -fwrapv -fno-strict-aliasing -fno-gnu-unique -fPIC"
OPTIONS += " " + os.environ.get("CXXFLAGS", "")
STRING = r'"(?:[^"\\]|\\.)*"'
# The text, and everything up to the parenthesis and semicolon that end the statement.
ASM = re.compile(rf'\basm(?: volatile)?\(((?:{STRING}|[\s\w])+?)\s*(:(?:{STRING}|[^";])*?)?\)(?=;|\n(?!\s*:))')
LAUNCH = """
extern "C" const char* launch(unsigned blocks, unsigned threads, unsigned shared_bytes, const Params* given) {
  static const Params* params;
  params = given, gridDim.x = blocks;
  // The stacks are freed after each launch, since a process loads hundreds of kernels and never unloads one.
  const auto stacks = std::make_unique_for_overwrite<char[]>(threads * emulator::STACK_BYTES);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    if (auto fault = emulator::run_block(threads, shared_bytes, stacks.get(), [] { ENTRY(*params); })) return fault;
  return nullptr;
}
"""


def operands(text):
    """The expressions in parentheses."""
    depth = 0
    for i, letter in enumerate(text):
        if letter == "(" and (depth := depth + 1) == 1:
            start = i
        elif letter == ")" and (depth := depth - 1) == 0:
            yield text[start : i + 1]


def translate(source):
    source = source.replace("\\\n", "")
    source = ASM.sub(lambda found: f"ptx<{found[1]}>({', '.join(operands(found[2] or ''))})", source)
    dynamic = r"extern __shared__ __align__\(\d+\) char (\w+)\[\]"
    return re.sub(dynamic, r"char* const \1 = emulator::shared + emulator::SHARED_START", source)


def expand(text, sources, seen):
    """With every included file in place, once."""

    def include(found):
        if found[1] in seen or found[1].startswith("generated/wgmma"):
            return ""
        seen.add(found[1])
        return expand(translate(sources[found[1]].decode().replace("#pragma once", "")), sources, seen)

    return re.sub(r'#include "(.*)"', include, text)


def compiled(path, *options, source=None):
    """Several processes may do this at once."""
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        command = ["g++", *OPTIONS.split(), *options, "-I", HERE, "-o", draft]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr[:4000]
        draft.replace(path)
    return path


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@functools.cache
def library(variant, folder):
    define = '-DELEMENT="{}"'.format(dict(variant.constants).get("ELEMENT", "f16"))
    folder = Path(folder, digest(define + "".join(header.read_text() for header in sorted(HERE.glob("*.h")))))
    folder.mkdir(exist_ok=True)
    compiled(folder / "emulator.h.gch", define, "-xc++-header", HERE / "ptx.h")
    source = (
        '#include "emulator.h"\n'
        + expand(variant.text(), compiler.sources_of(variant), set())
        + LAUNCH.replace("ENTRY", variant.entry)
    )
    return compiled(folder / f"{digest(source)}.so", define, "-I", folder, "-shared", "-xc++", "-", source=source)
