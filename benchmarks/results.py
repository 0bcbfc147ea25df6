"""Rows of measurements, and the files in `benchmarks/results/` that keep them."""

from __future__ import annotations

import datetime
import json
import platform
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import peers

FOLDER = Path(__file__).with_name("results")
WITH_TORCH_UNBIND = "fusedops with torch.unbind"
OURS = ("hopper", "triton", "torch", "auto", WITH_TORCH_UNBIND)
YARDSTICKS = (
    "copy",
    "plain PyTorch",
    "cuBLAS, dense",
    "cuSPARSELt, default",
    "FlexAttention",
    "our bf16",
    "our INT8",
    "our FP8",
)
"""Shown beside a row, but not what its ratio is taken against."""


class Row(NamedTuple):
    direction: str
    case: str
    us: dict[str, float]
    flops: float = 0

    @property
    def ours(self) -> float:
        return next(self.us[name] for name in OURS if name in self.us)

    @property
    def best_peer(self) -> float | None:
        return min((us for name, us in self.us.items() if name not in OURS + YARDSTICKS), default=None)

    def against_rate(self, direction: str, teraflops: float) -> Row:
        """Takes a fixed rate for the peer, where a floor has no library to stand against."""
        own = {name: us for name, us in self.us.items() if name in OURS}
        return self._replace(direction=direction, us=own | {"fixed rate": self.flops / teraflops / 1e6})

    def __str__(self) -> str:
        times = "  ".join(f"{name} {us:.1f}" for name, us in self.us.items())
        return f"{self.direction:<8} {self.case:<44} {times}" + (
            f"  x{self.best_peer / self.ours:.2f}" if self.best_peer else ""
        )


def _commit() -> str:
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=FOLDER.parent, capture_output=True, text=True
    )
    return described.stdout.strip() or "unknown"


def environment(on_gpu: bool, commit: str | None) -> dict[str, Any]:
    facts = {
        "date": str(datetime.date.today()),
        "commit": commit or _commit(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    if not on_gpu:
        return facts | {"device": f"{platform.machine()} CPU, {torch.get_num_threads()} threads"}
    xformers = __import__("xformers").__version__ if peers.xformers() else None
    return facts | {
        "device": torch.cuda.get_device_name(),
        "cudnn": torch.backends.cudnn.version(),
        "xformers": xformers,
    }


def save(folder: Path, suite: str, facts: dict[str, Any], rows: list[Row]) -> None:
    lines = [json.dumps(row._replace(us={name: round(us, 1) for name, us in row.us.items()})._asdict()) for row in rows]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{suite}.jsonl").write_text("\n".join([json.dumps(facts), *lines, ""]))


def load(suite: str) -> tuple[dict[str, Any], list[Row]]:
    facts, *rows = map(json.loads, (FOLDER / f"{suite}.jsonl").read_text().splitlines())
    return facts, [Row(**row) for row in rows]
