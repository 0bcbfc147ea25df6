"""Checks and times the attention backends on a GPU, and saves their order: `python -m fusedops.calibrate`."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._attention import routes
from ._attention.call import BACKWARD, Call, Saved
from ._attention.mask import CAUSAL, FULL, Mask, Sequences
from ._attention.modifiers import Modifiers
from ._attention.plans import calibration
from ._attention.plans.planning import ATTENTION, kind_of, plan_for
from ._attention.plans.preference import usual_order
from ._attention.problem import Problem
from ._runtime import progress
from ._runtime.device import describe

_MOST_ERROR = 0.02
"""Relative to the norm of a float32 result. Correct bf16 kernels reach about 0.004."""
_ROUNDS, _CALLS = 3, 5


class Shape(NamedTuple):
    batch: int
    q_len: int
    kv_len: int
    heads: int
    dim: int
    kv_heads: int = 0
    causal: bool = False
    packed: bool = False
    """The batch entries are laid end to end."""
    bias: bool = False
    float32: bool = False


SHAPES = (
    Shape(4, 4096, 4096, 32, 64, causal=True),
    Shape(4, 4096, 4096, 16, 128, causal=True),
    Shape(256, 200, 200, 16, 64),
    Shape(128, 200, 200, 16, 128),
    Shape(32, 700, 700, 16, 128, causal=True, packed=True),
    Shape(16, 1024, 1024, 16, 64, bias=True),
    Shape(32, 1, 4096, 32, 128, kv_heads=8),
    Shape(4, 2048, 2048, 16, 64, float32=True),
)


class Timing(NamedTuple):
    microseconds: float
    is_right: bool


class Trial:
    """The inputs of one shape, and their results in float32."""

    def __init__(self, shape: Shape, device: torch.device, half: torch.dtype) -> None:
        def random(*size: int) -> Tensor:
            return torch.randn(size, device=device, dtype=torch.float32 if shape.float32 else half)

        batch, mask = shape.batch, Mask(CAUSAL if shape.causal else FULL)
        q, self._d_out = (random(batch, shape.q_len, shape.heads, shape.dim) for _ in range(2))
        k, v = (random(batch, shape.kv_len, shape.kv_heads or shape.heads, shape.dim) for _ in range(2))
        if shape.packed:
            q, k, v, self._d_out = (x.flatten(0, 1)[None] for x in (q, k, v, self._d_out))
            rows = batch * shape.q_len
            starts = torch.arange(0, rows + 1, shape.q_len, dtype=torch.int32, device=device)
            mask = Mask(mask.band, Sequences.from_offsets(starts, starts, rows, rows, shape.q_len, shape.q_len, True))
        bias = random(1, shape.heads, shape.q_len, shape.kv_len) if shape.bias else None
        self._call = Call(q, k, v, mask, Modifiers(bias=bias))
        self.problem: Problem = kind_of(self._call, routes.make_options(self._call)).problem(self._call)

        wide = self._call.with_operands(*(x.float().requires_grad_() for x in (q, k, v)))
        with torch.enable_grad():
            out, lse, _ = routes.attend(wide, routes.make_options(wide, ops=("torch", "torch"), needs_lse=True))
            self._grads = torch.autograd.grad(out, wide.operands, self._d_out.float())
        self._out = out.detach()
        self._saved = Saved(self._call, self._out.to(q.dtype), lse.detach(), self._d_out)

    def run(self, backend: str, backward: bool) -> Timing | None:
        """None if the backend declines, or is not installed."""
        options = routes.make_options(self._call, ops=(backend, backend))
        if backward:
            options = options._replace(passes=BACKWARD)
        if kind_of(self._call, options).select(self.problem, backward).chosen is None:
            return None
        plan = plan_for(self._call, options)
        if backward:
            return self._measure(lambda: plan.backward(self._saved)[:3], self._grads)
        return self._measure(lambda: plan.forward.run(self._call)[:1], [self._out])

    def _measure(self, step: Callable[[], Sequence[Tensor]], wanted: Sequence[Tensor]) -> Timing:
        pairs = zip(step(), wanted, strict=True)
        is_right = all((got - want).norm() < _MOST_ERROR * want.norm() for got, want in pairs)
        device = self._out.device
        synchronize = torch.get_device_module(device).synchronize
        times = []
        for _ in range(_ROUNDS):
            synchronize(device)
            started = time.perf_counter()
            for _ in range(_CALLS):
                step()
            synchronize(device)
            times.append((time.perf_counter() - started) / _CALLS * 1e6)
        return Timing(statistics.median(times), is_right)


__all__ = ["main"]

_MARGIN = 1.03
"""How much faster a backend must be, for each place that it moves up. Less is noise."""


class _Result(NamedTuple):
    """The result of one regime and pass. The backends are in their usual order."""

    key: str
    timings: dict[str, Timing]
    failures: dict[str, str]

    @property
    def finding(self) -> calibration.Finding:
        right = [name for name, timing in self.timings.items() if timing.is_right]
        order = sorted(right, key=lambda name: self.timings[name].microseconds * _MARGIN ** right.index(name))
        return calibration.Finding(tuple(order), tuple(name for name in self.timings if name not in right))

    def __str__(self) -> str:
        order, wrong = self.finding
        parts = [f"{name} {self.timings[name].microseconds:.0f}" for name in order]
        parts += [f"{name} WRONG" for name in wrong]
        parts += [f"{name} failed ({cause})" for name, cause in self.failures.items()]
        return f"{self.key:<20} {', '.join(parts)}"


def _results(device: torch.device, half: torch.dtype) -> Iterator[_Result]:
    disabled = ATTENTION.override("").disabled
    for done, shape in enumerate(SHAPES):
        progress.show(done, len(SHAPES))
        trial = Trial(shape, device, half)
        regime = calibration.regime(trial.problem)
        if regime is None:  # float32, where the environment allows TF32
            continue
        for backward in (False,) if regime == "decoding" else (False, True):
            result = _Result(calibration.key(regime, backward), {}, {})
            for name in usual_order(trial.problem, backward):
                try:
                    if name not in disabled and (timing := trial.run(name, backward)):
                        result.timings[name] = timing
                except Exception as error:  # an optional package may raise anything
                    result.failures[name] = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
            yield result
    progress.show(len(SHAPES), len(SHAPES))


def _calibrate(device: torch.device) -> None:
    card = describe(device)
    half = torch.float16 if 0 < card.arch < 80 else torch.bfloat16
    results = list(_results(device, half))
    print(f"Microseconds on {card}, in the order that dispatch will use:", *results, sep="\n")
    try:
        print(f"Saved in {calibration.save(card, {result.key: result.finding for result in results})}")
    except OSError as error:
        sys.exit(f"fusedops.calibrate: cannot save the result ({error}); set FUSEDOPS_CACHE_DIR")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fusedops.calibrate", description=__doc__)
    parser.add_argument("--gpu", type=int, default=0, metavar="INDEX", help="default: 0")
    arguments = parser.parse_args(argv)
    if not 0 <= arguments.gpu < torch.cuda.device_count():
        parser.error(f"--gpu is {arguments.gpu}, but PyTorch sees {torch.cuda.device_count()} GPUs")
    _calibrate(torch.device("cuda", arguments.gpu))


if __name__ == "__main__":
    main()
