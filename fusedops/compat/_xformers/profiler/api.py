"""`with profile(folder): ...`, and `step()` at the end of each step."""

from __future__ import annotations

import torch

from .profiler import (
    MemSnapshotsProfiler,
    NsightProfiler,
    PyTorchProfiler,
    PyTorchProfiler_CUDAOnly,
    Schedule,
    _Profiler,
)

DEFAULT_SCHEDULE = (
    (MemSnapshotsProfiler, 0, 2),
    (NsightProfiler, 4, 6),
    (PyTorchProfiler, 6, 7),
    (PyTorchProfiler_CUDAOnly, 7, 8),
)


def profile(output_dir: str, module: torch.nn.Module | None = None, schedule: Schedule = DEFAULT_SCHEDULE) -> _Profiler:
    return _Profiler(output_dir, schedule, module)


def step() -> None:
    """Does nothing outside `profile`."""
    if _Profiler._CURRENT_PROFILER is not None:
        _Profiler._CURRENT_PROFILER.step()
