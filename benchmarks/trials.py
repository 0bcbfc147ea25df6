"""Checks and times each form of `hopper/trials.py` beside the default: `python -m benchmarks.trials [GROUP...]`."""

from __future__ import annotations

import argparse
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import fusedops
from fusedops._runtime import launch
from fusedops._runtime.compiler import Variant, cached_cubin
from fusedops.fmha import _call, _plan
from fusedops.fmha import attn_bias as masks
from fusedops.fmha._backends.hopper.trials import Trial, trying

from . import decode, isolation
from .cases import BF16, LONG, Case
from .timing import device_us

Arguments = tuple[Tensor, Tensor, Tensor, Any]
"""q, k, v and the lowered mask."""


class Decoding(NamedTuple):
    batch: int
    cache: int
    heads: int
    kv_heads: int
    page: int = 0
    tokens: int = 1

    def arguments(self, device: str) -> Arguments:
        q = torch.randn(1, self.batch * self.tokens, self.heads, 128, dtype=BF16, device=device)
        k, v = torch.randn(2, 1, self.batch * self.cache, self.kv_heads, 128, dtype=BF16, device=device)
        mask: Any = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
            [self.tokens] * self.batch, self.cache, [self.cache] * self.batch
        )
        if self.page:
            table = torch.randperm(k.shape[1] // self.page, device=device).int().view(self.batch, -1)
            mask = mask.make_paged(table, self.page, masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask)
        return _call.prepare(q, k, v, mask, 0.0, None)[:4]


class Dense(NamedTuple):
    case: Case
    fp8: bool
    """Otherwise, it has ALiBi."""

    def __str__(self) -> str:
        return f"{self.case} {'FP8' if self.fp8 else 'ALiBi'}"

    def arguments(self, device: str) -> Arguments:
        q, k, v = torch.randn(3, *self.case[:4], dtype=BF16, device=device)
        slopes = 2 ** (-8 * torch.arange(1, self.case.heads + 1, device=device) / self.case.heads)
        q, k, v = fusedops.quantize_fp8(q, k, v) if self.fp8 else (q, k, v)
        return _call.prepare(q, k, v, self.case.mask(masks), 0.0, None, (None, None if self.fp8 else slopes, None))[:4]


def _decoding_jobs() -> Iterator[isolation.Job]:
    cases = [Decoding(*shape, page) for shape in decode.SHAPES for page in (0, 16, 256)]
    for case in (*cases, Decoding(16, 8192, 32, 8, tokens=8)):
        each = [Trial(prefetch=True), Trial(by_slab=True), *[Trial(constant_page_size=True)] * bool(case.page)]
        together = Trial(prefetch=True, by_slab=True, constant_page_size=True)
        yield from ((case, trial) for trial in (*each, together))


def _fp8_jobs() -> Iterator[isolation.Job]:
    for case in LONG[:18]:
        for shape in (None, *[(2, 64, 2)] * (case.dim == 128)):
            yield Dense(case, fp8=True), Trial(widens=True, forward_shape=shape)


def _alibi_jobs() -> Iterator[isolation.Job]:
    for dim in (64, 128, 256):
        for shape in (None, *[(3, 64, 2)] * (dim == 128)):
            case = Case(4, 4096, 2048 // dim, dim, causal=True)
            yield Dense(case, fp8=False), Trial(reversed_keys=True, forward_shape=shape)


GROUPS = {"decode": _decoding_jobs, "fp8": _fp8_jobs, "alibi": _alibi_jobs}


def planned(arguments: Arguments, trial: Trial) -> Callable[[], Tensor]:
    with trying(trial):
        forward = _plan.Plan(*arguments, _plan.Options(forward_op="hopper")).forward
    return lambda: forward(*arguments)[0]


def variants_of(jobs: Sequence[isolation.Job], device: str) -> set[Variant]:
    """Found by planning without loading anything."""
    arguments_of = functools.lru_cache(1)(lambda case: case.arguments(device))
    with mock.patch.object(launch, "load") as load, mock.patch.object(launch, "Launch"):
        load.return_value.device, load.return_value.symbol.return_value = 0, (0, 4)
        for case, trial in jobs:
            for each in (Trial(), trial):
                planned(arguments_of(case), each)
    return {call.args[0] for call in load.call_args_list}


def _work(jobs: list[isolation.Job]) -> Iterator[None]:
    for case, its_jobs in itertools.groupby(jobs, lambda job: job[0]):
        print(case, flush=True)
        default = planned(arguments := case.arguments("cuda"), Trial())
        expected = default().float()
        for _, trial in its_jobs:
            name = ", ".join(name if x is True else str(x) for name, x in trial._asdict().items() if x)
            call = planned(arguments, trial)
            error = (call() - expected).norm() / expected.norm()
            before, after = device_us({"default": default, "trial": call}).values()
            verdict = "" if error < 0.01 else f" WRONG {error:.1e}"
            print(f"  {name}: {before:.1f} to {after:.1f} us, x{before / after:.2f}{verdict}", flush=True)
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; all by default")
    names = parser.parse_args().groups or list(GROUPS)
    if unknown := [name for name in names if name not in GROUPS]:
        parser.error(f"groups must be among {', '.join(GROUPS)}, not {unknown[0]}")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("this needs a Hopper GPU")
    jobs = [job for name in names for job in GROUPS[name]()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for variant in variants_of(jobs, "cuda"):
            pool.submit(cached_cubin, variant)
    isolation.run(_work, jobs)


if __name__ == "__main__":
    main()
