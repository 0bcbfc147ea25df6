"""What each suite must reach: the fastest peer's time over ours, as a geometric mean and in its worst row."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from .results import Row

FLOORS = {
    ("models", "step"): (1.15, 0.98),
    ("compiled", "step"): (0.98, 0.98),
    ("diffusers", "step"): (0.98, 0.98),
    ("trainers", "step"): (1.00, 1.00),
    ("long", "forward"): (1.08, 1.00),
    ("sharp", "forward"): (0.97, 0.0),
    ("activations", "real"): (1.04, 0.97),
    ("activations", "doubled"): (1.00, 0.95),
    ("long", "backward"): (1.04, 0.97),
    **{("wide", way): (1.00, 1.00) for way in ("forward rate", "backward rate", "long backward")},
    ("vision", "forward"): (1.15, 0.95),
    ("vision", "backward"): (1.25, 0.90),
    ("packed", "forward"): (1.20, 0.95),
    ("packed", "backward"): (1.45, 1.08),
    **{(f"triton-{suite}", way): (1.0, 0.0) for suite in ("long", "vision") for way in ("forward", "backward")},
    ("busy", "both"): (1.15, 0.95),
    ("flex", "forward"): (1.85, 1.50),
    ("flex", "backward"): (1.50, 1.30),
    ("flex", "score"): (4.5, 4.0),
    ("flex", "built-in"): (0.926, 0.926),
    ("flex-build", "create"): (1.0, 1.0),
    ("extras", "forward"): (1.30, 0.90),
    ("extras", "backward"): (1.30, 0.90),
    ("modifiers", "forward"): (0.80, 0.80),
    ("modifiers", "backward"): (0.80, 0.80),
    ("decode", "full"): (1.00, 0.92),
    ("decode", "paged"): (0.91, 0.91),
    ("serving", "step"): (1.05, 0.95),
    ("serving-more", "FP8 decoding"): (1.6, 0.0),
    ("serving-more", "FP8 mixed"): (1.2, 0.0),
    ("serving-more", "pages"): (0.91, 0.91),
    ("serving-more", "masked"): (0.85, 0.75),
    ("serving-more", "deterministic"): (0.80, 0.80),
    ("random-cache", "forward"): (1.10, 0.85),
    ("random-dense", "forward"): (1.15, 0.85),
    ("random-dense", "backward"): (1.55, 0.85),
    ("random-packed", "forward"): (1.35, 0.95),
    ("random-packed", "backward"): (1.55, 0.85),
    **{("random-masked", way): (1.40, 0.85) for way in ("forward", "backward")},
    ("latent", "forward"): (1.00, 0.95),
    ("top-k", "latent"): (1.00, 0.95),
    ("top-k", "latent backward"): (1.00, 1.00),
    ("top-k", "longest forward"): (4.0, 4.0),
    ("top-k", "few heads"): (1.3, 1.3),
    ("top-k", "decoding"): (0.70, 0.70),
    **{("top-k", f"short {way}"): (0.85, 0.85) for way in ("forward", "backward")},
    ("top-k", "bf16 selection"): (1.8, 1.8),
    ("top-k", "FP8 selection"): (2.5, 2.5),
    ("fp8", "forward"): (1.10, 0.95),
    ("eight-bits", "unmasked"): (1.10, 1.00),
    ("fp8-error", "error"): (1.00, 1.00),
    ("sparse24", "prune"): (3.0, 2.3),
    ("sparse24", "product"): (0.97, 0.90),
    ("sparse24", "weights"): (1.08, 0.0),
    ("sparse24", "activations"): (1.08, 0.0),
    ("sparse24", "functional"): (1.20, 1.00),
    ("fused", "weights"): (1.28, 1.10),
    ("fused", "activations"): (1.28, 1.10),
    ("fused", "fp8"): (1.25, 1.10),
    ("frozen", "host"): (0.67, 0.67),
    ("indexing", "both"): (1.10, 0.85),
    ("indexing", "host"): (2.0, 2.0),
    ("scatter", "forward"): (1.00, 0.80),
    ("host", "forward"): (0.65, 0.65),
    ("interfaces", "device"): (0.98, 0.97),
    ("kvcache", "step"): (1.00, 1.00),
    ("kvcache", "host"): (0.65, 0.0),
    ("deterministic", "backward"): (0.77, 0.77),
    ("cpu", "forward"): (0.91, 0.91),
    ("cpu", "backward"): (0.91, 0.91),
}
BEHIND, MOST_BEHIND = 0.97, 0.1
"""In a random suite, at most this share of the rows may be under this ratio."""


class Summary(NamedTuple):
    suite: str
    direction: str
    mean: float
    worst: float
    worst_automatic: float | None
    """With dispatch left to itself."""
    behind: float
    """The share of the rows under `BEHIND`."""

    @property
    def floor(self) -> tuple[float, float] | None:
        return FLOORS.get((self.suite, self.direction))

    @property
    def met(self) -> bool:
        if self.floor is None:
            return True
        few_behind = self.behind <= MOST_BEHIND or not self.suite.startswith("random")
        return self.mean >= self.floor[0] and self.worst >= self.floor[1] and few_behind

    def __str__(self) -> str:
        floor = (
            ""
            if self.floor is None
            else f"; floor {self.floor[0]:.2f} ({self.floor[1]:.2f}) {'met' if self.met else 'MISSED'}"
        )
        ratios = f"mean {self.mean:.2f}, worst {self.worst:.2f}, {self.behind:.0%} under {BEHIND}"
        return f"{self.suite} {self.direction}: {ratios}{floor}"


def summaries(suite: str, rows: list[Row]) -> Iterator[Summary]:
    for direction in dict.fromkeys(row.direction for row in rows):
        compared = [(row, best) for row in rows if row.direction == direction and (best := row.best_peer)]
        if ratios := [best / row.ours for row, best in compared]:
            automatic = min((best / row.us["auto"] for row, best in compared if "auto" in row.us), default=None)
            behind = sum(ratio < BEHIND for ratio in ratios) / len(ratios)
            yield Summary(suite, direction, statistics.geometric_mean(ratios), min(ratios), automatic, behind)
