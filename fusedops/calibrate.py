"""Checks and times the attention backends on a GPU, and saves their order: `python -m fusedops.calibrate`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ._attention import calibration, trials
from ._attention.planning import ATTENTION
from ._attention.preference import usual_order
from ._attention.trials import Timing
from ._runtime import progress
from ._runtime.device import describe

__all__ = ["main"]

_MARGIN = 1.03
"""How much faster a backend must be, for each place that it moves up. Less is noise."""


class _Result(NamedTuple):
    """Of one regime and pass. The backends are in their usual order."""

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
    for done, shape in enumerate(trials.SHAPES):
        progress.show(done, len(trials.SHAPES))
        trial = trials.Trial(shape, device, half)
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
    progress.show(len(trials.SHAPES), len(trials.SHAPES))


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
