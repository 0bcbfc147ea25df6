"""Prints the versions, settings and backends of this machine: `python -m fusedops.info`."""

from __future__ import annotations

import itertools
import os
import platform
from collections.abc import Iterator

import torch

from . import __version__, fmha
from ._attention.backends import BACKENDS
from ._runtime import compiler, cubin_cache, triton_support
from ._runtime.device import describe
from ._runtime.dispatch import KernelUnavailable
from .sparse24._backends import BACKENDS as SPARSE_BACKENDS

__all__ = ["main"]


def _rows() -> Iterator[tuple[str, object]]:
    yield "fusedops", __version__
    for op in (*fmha.ALL_FW_OPS, *fmha.ALL_BW_OPS):
        yield f"{op.OPERATOR_CATEGORY}.{op.NAME}", "available" if op.is_available() else "unavailable"
    yield "python", platform.python_version()
    yield "torch", torch.__version__
    no_compiler = None
    try:
        yield "nvrtc", compiler.nvrtc_version()
    except KernelUnavailable as error:
        no_compiler = str(error)
        yield "nvrtc", no_compiler
    yield "kernel cache", cubin_cache.folder()
    yield from sorted(item for item in os.environ.items() if item[0].startswith("FUSEDOPS_"))

    devices = [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]
    for device in devices:
        facts = describe(device)
        yield str(device), f"{facts}, cuDNN {facts.cudnn}" if facts.cudnn else facts
        for name, backend in BACKENDS.items():
            reason = backend.unavailable(facts) or (no_compiler if name == "hopper" else None)
            yield f"  attention.{name}", f"unavailable: {reason}" if reason else "available"
        for name, sparse in SPARSE_BACKENDS.items():
            reason = (
                "; ".join(sparse.objections("product", facts, torch.float16))
                or (name != "torch" and no_compiler)
                or None
            )
            yield f"  sparse24.{name}", f"unavailable: {reason}" if reason else "available"
        for family, name in itertools.product(("indexing", "layers"), ("triton", "torch")):
            reasons = "; ".join(triton_support.objections(name, facts))
            yield f"  {family}.{name}", f"unavailable: {reasons}" if reasons else "available"


def main() -> None:
    for name, value in _rows():
        print(f"{name + ':':<50} {value}")


if __name__ == "__main__":
    main()
