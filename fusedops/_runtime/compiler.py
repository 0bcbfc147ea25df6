"""Compiles a variant of a kernel in `csrc/` with the NVRTC that PyTorch brings. Needs no GPU."""

from __future__ import annotations

import functools
import hashlib
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import cubin_cache, wgmma
from .dispatch import KernelUnavailable

_OPTIONS = (
    "-std=c++20",
    "--diag-suppress=177,128",  # a variant leaves some constants and some code unused
    "--use_fast_math",
    "--device-as-default-execution-space",
    "--ptxas-options=-v",
)

Constants = tuple[tuple[str, int | str], ...]


class Variant(NamedTuple):
    source: str
    """The path below `csrc/`."""
    entry: str
    constants: Constants
    """Defined ahead of the source: an int or bool as a `constexpr`, a string as a macro."""
    headers: tuple[tuple[str, str], ...] = ()
    """The name and text of each header that is generated for this variant."""
    arch: int = 90

    @property
    def target(self) -> str:
        return f"--gpu-architecture=sm_{self.arch}{'a' * (self.arch == 90)}"

    def __str__(self) -> str:
        return f"{self.entry}({', '.join(f'{name}={value}' for name, value in self.constants)})"

    def text(self) -> str:
        lines = [
            f'#define {name} "{value}"'
            if isinstance(value, str)
            else f"constexpr {type(value).__name__} {name} = {str(value).lower()};"
            for name, value in self.constants
        ]
        return "\n".join([*lines, f'#include "{self.source}"\n'])


@functools.cache
def _sources() -> dict[str, bytes]:
    package = Path(__file__).parent.parent
    root = package / "_csrc" if (package / "_csrc").is_dir() else package.parent / "csrc"
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(root.rglob("*.cu*"))}
    generated = {
        "wgmma": wgmma.header(),
        "wgmma_bf16": wgmma.bf16_header(),
        "wgmma_sparse": wgmma.sparse_header(),
        "wgmma_fp8": wgmma.fp8_header(),
    }
    return files | {f"generated/{name}.cuh": text.encode() for name, text in generated.items()}


@functools.cache
def _load_nvrtc() -> tuple[Any, str]:
    """The bindings and their version, or None and the cause."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # the bindings raise their own types when the library is missing
        cause = f"{type(error).__name__}: {error}"
        major = (torch.version.cuda or "13").partition(".")[0]
        packages = f'"cuda-bindings=={major}.*" "cuda-toolkit[nvrtc]=={major}.*"'
        return None, f"NVRTC could not be loaded ({cause}); to get it, pip install {packages}"
    return nvrtc, f"{major}.{minor}"


def nvrtc_version() -> str:
    nvrtc, detail = _load_nvrtc()
    if nvrtc is None:
        raise KernelUnavailable(detail)
    return detail


@functools.cache
def _toolchain_digest() -> bytes:
    return hashlib.sha256(repr((nvrtc_version(), _OPTIONS, _sources())).encode()).digest()


def sources_of(variant: Variant) -> dict[str, bytes]:
    return _sources() | {name: text.encode() for name, text in variant.headers}


def compile_variant(variant: Variant) -> tuple[bytes, str]:
    """The cubin and ptxas' report, bypassing the cache."""
    nvrtc_version()
    nvrtc = _load_nvrtc()[0]
    sources = sources_of(variant)
    names = [name.encode() for name in sources]
    _, program = nvrtc.nvrtcCreateProgram(
        variant.text().encode(), b"variant.cu", len(names), list(sources.values()), names
    )
    try:
        options = [option.encode() for option in (variant.target, *_OPTIONS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        report = log.decode(errors="replace").rstrip("\0")
        if status:
            raise KernelUnavailable(f"NVRTC could not compile {variant}: {report}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin, report
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_key(variant: Variant) -> str:
    own = repr((variant.target, variant.text(), variant.headers))
    return hashlib.sha256(_toolchain_digest() + own.encode()).hexdigest()[:40]


_failures: dict[Variant, str] = {}


def cached_cubin(variant: Variant) -> bytes:
    if variant in _failures:
        raise KernelUnavailable(_failures[variant])
    key = cache_key(variant)
    cubin = cubin_cache.read(key)
    if cubin is None:
        try:
            cubin, _ = compile_variant(variant)
        except KernelUnavailable as error:
            _failures[variant] = str(error)
            raise
        cubin_cache.write(key, cubin)
    return cubin


_SLOW_SECONDS = 2.0
_said = False


def note_if_slow(kernel: str, seconds: float) -> None:
    """Prints one line in a process, after the first slow compile."""
    global _said
    if seconds > _SLOW_SECONDS and not _said:
        _said = True
        print(f"fusedops: compiling {kernel} took {seconds:.1f} s. Later runs find it on disk.", file=sys.stderr)
