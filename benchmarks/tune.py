"""Checks and times candidate tiles of the Hopper kernels beside the peers: `python -m benchmarks.tune FILE`.

FILE is a Python script that defines `CANDIDATES`, a list of `(Case, [tiles, ...])`. A `ForwardTiles`
is a forward candidate, a tuple of `BackwardTiles` a backward one, and "forward" or "backward" stands
for the table's own choice. They run in a child process, which is replaced if a kernel hangs or faults.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

import fusedops
from fusedops._attention.backends.hopper.backward import passes as backward_passes
from fusedops._attention.backends.hopper.backward import plan as backward
from fusedops._attention.backends.hopper.backward import splits
from fusedops._attention.backends.hopper.forward import plan as forward
from fusedops._attention.backends.hopper.forward import tiles
from fusedops._attention.call import Options, Saved
from fusedops._attention.plans import planning
from fusedops._runtime.compiler import cached_cubin
from fusedops._runtime.dispatch import KernelUnavailable
from fusedops.fmha._lowering import lower

from . import isolation, peers
from .cases import Case
from .timing import device_us


def _is_forward(candidate: Any) -> bool:
    return candidate == "forward" or isinstance(candidate, tiles.ForwardTiles)


def _precompile(job: tuple[Case, Any]) -> None:
    case, candidate = job
    with contextlib.suppress(Exception):  # the child reports it
        if isinstance(candidate, tiles.ForwardTiles):
            cached_cubin(forward.variant(case.dtype, candidate))
        elif not isinstance(candidate, str):
            for each in candidate:
                cached_cubin(backward_passes.variant(case.dtype, each, splits.UNSPLIT, False))


def describe(candidate: Any) -> str:
    """The fields of its tiles that differ from their defaults, but for the head sizes."""
    if isinstance(candidate, str):
        return "table"
    return " + ".join(
        " ".join(
            f"{name}={value}"
            for name, value in each._asdict().items()
            if name not in ("head_dim", "value_dim") and value != each._field_defaults.get(name)
        )
        for each in ([candidate] if _is_forward(candidate) else candidate)
    )


class _Bench:
    def __init__(self, case: Case, is_forward: bool) -> None:
        self.is_forward = is_forward
        *self.inputs, d_out = case.tensors()
        q, k, v = self.inputs
        self.call = lower(q, k, v, case.mask(fusedops.fmha.attn_bias))
        self.problem = planning.kind_of(self.call, Options(needs_lse=not is_forward)).problem(self.call)
        self.peers: dict[str, Callable[[], Sequence[Tensor]]] = {}
        for name, attention in list(peers.contenders(case).items())[2:]:
            with contextlib.suppress(RuntimeError):
                leaves = [x.detach().requires_grad_(not is_forward) for x in self.inputs]
                out = attention(*leaves)
                call = functools.partial(torch.autograd.grad, out, leaves, d_out, retain_graph=True)
                self.peers[name] = functools.partial(lambda f: [f(q, k, v)], attention) if is_forward else call
        self.expected = next(iter(self.peers.values()))()
        if not is_forward:
            out, lse, *_ = forward.plan(self.problem).run(self.call)
            assert lse is not None
            self.saved = Saved(self.call, out, lse, d_out)

    def measure(self, candidate: Any) -> tuple[float, float]:
        chosen = None if isinstance(candidate, str) else candidate
        call: Any
        if self.is_forward:
            call = functools.partial(forward.plan(self.problem, chosen).run, self.call)
        else:
            call = functools.partial(backward.plan(self.problem, chosen).run, self.saved)
        results: Sequence[Tensor] = call()
        errors = [
            (got - want).float().norm() / want.float().norm() for got, want in zip(results, self.expected, strict=False)
        ]
        return device_us({"": call}, rounds=2, count=3)[""], torch.stack(errors).max().item()


def _work(jobs: list[isolation.Job]) -> Iterator[None]:
    current = None
    for case, candidate in jobs:
        if current != (case, _is_forward(candidate)):
            current = (case, _is_forward(candidate))
            bench = _Bench(*current)
            for call in bench.peers.values():
                call()
            times = device_us(bench.peers, rounds=2, count=3)
            print(
                f"{case} {'forward' if current[1] else 'backward'}:",
                *(f"{name} {us:.0f}" for name, us in times.items()),
                flush=True,
            )
        try:
            us, error = bench.measure(candidate)
            verdict = "" if error < 0.01 else f" WRONG {error:.1e}"
            print(f"  {describe(candidate)}: {us:.1f} x{min(times.values()) / us:.2f}{verdict}", flush=True)
        except (ValueError, KernelUnavailable) as refusal:
            print(f"  {describe(candidate)}: {str(refusal).strip()[-30:]}", flush=True)
        yield


def main(path: str) -> None:
    jobs = [(case, candidate) for case, candidates in runpy.run_path(path)["CANDIDATES"] for candidate in candidates]
    with ThreadPoolExecutor(multiprocessing.cpu_count()) as pool:
        list(pool.map(_precompile, {(case.dtype, candidate): (case, candidate) for case, candidate in jobs}.values()))
    isolation.run(_work, jobs)


if __name__ == "__main__":
    main(sys.argv[1])
