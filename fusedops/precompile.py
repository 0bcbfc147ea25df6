"""Fills the kernel cache ahead of time: `python -m fusedops.precompile`. Needs no GPU."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from ._attention.backends.hopper.variants import LATENT_SIZES, variants
from ._runtime import compiler, cubin_cache, progress
from ._runtime.dispatch import KernelUnavailable

__all__ = ["main"]

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def _head_sizes(text: str) -> tuple[int, int]:
    parts = text.split("/")
    if parts == [str(size) for size in LATENT_SIZES]:
        return LATENT_SIZES
    if len(parts) > 2 or not all(part.isdecimal() and 0 < int(part) <= 512 for part in parts):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a head size from 1 to 512, a pair such as 192/128, or 576/512"
        )
    sizes = [int(part) + -int(part) % 8 for part in parts]
    return sizes[0], sizes[-1]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fusedops.precompile", description=__doc__)
    usual = [(64, 64), (128, 128), (256, 256)]
    parser.add_argument(
        "--head-sizes", nargs="+", type=_head_sizes, default=usual, metavar="K[/Kv]", help="default: 64 128 256"
    )
    parser.add_argument("--dtypes", nargs="+", choices=_DTYPES, default=list(_DTYPES), help="default: both")
    parser.add_argument(
        "--jobs", type=int, default=os.cpu_count() or 1, help="compilations at once; default: one for each core"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {arguments.jobs}")
    wanted = list(
        dict.fromkeys(
            v for name in arguments.dtypes for sizes in arguments.head_sizes for v in variants(_DTYPES[name], *sizes)
        )
    )
    try:
        with ThreadPoolExecutor(arguments.jobs) as pool:
            for done, _ in enumerate(pool.map(compiler.cached_cubin, wanted), 1):
                progress.show(done, len(wanted))
    except KernelUnavailable as error:
        sys.exit(f"fusedops.precompile: {error}")
    if not all(cubin_cache.read(compiler.cache_key(variant)) for variant in wanted):
        sys.exit(f"fusedops.precompile: cannot write to {cubin_cache.folder()}; set FUSEDOPS_CACHE_DIR")
    print(f"{len(wanted)} kernels are ready in {cubin_cache.folder()}")


if __name__ == "__main__":
    main()
