"""The schedule, and the profilers that it starts. Subclasses rely on these attributes and on the files' names."""

from __future__ import annotations

import itertools
import logging
import os
import socket
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity

from fusedops._runtime import torch_private

logger = logging.getLogger(__name__)

Schedule = Sequence[tuple[Any, int, int]]
"""A class of profiler, its first step, and the step after its last."""


class NsightProfiler:
    """Marks the steps for `nsys profile --capture-range=cudaProfilerApi`."""

    def __init__(self, main_profiler: _Profiler) -> None:
        self.main_profiler = main_profiler

    def __enter__(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.profiler.start()

    def __exit__(self, *exception: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.profiler.stop()

    def step(self) -> None:
        """Nsight does not count steps."""


class PyTorchProfiler:
    """Writes a Chrome trace."""

    ACTIVITIES: ClassVar[list[ProfilerActivity]] = [ProfilerActivity.CPU, ProfilerActivity.CUDA]

    def __init__(self, main_profiler: _Profiler) -> None:
        self.main_profiler = main_profiler
        self.num_steps = 0
        details: Any = dict.fromkeys(("record_shapes", "profile_memory", "with_stack", "with_flops"), True)
        # PyTorch refuses to profile nothing, which is what CUDA alone comes to without a GPU.
        activities = self.ACTIVITIES if torch.cuda.is_available() else [ProfilerActivity.CPU]
        self.pytorch_profiler = torch.profiler.profile(activities=activities, on_trace_ready=self._on_trace, **details)

    def _on_trace(self, prof: torch.profiler.profile) -> None:
        main, kinds = self.main_profiler, "_".join(activity.name for activity in self.ACTIVITIES)
        folder = main.output_dir / f"profile_{kinds}_{main.done_steps:06}"
        torch.profiler.tensorboard_trace_handler(str(folder), main.worker_name or None, use_gzip=True)(prof)
        main.summary.append(("Trace", str(folder)))
        self._analyze_trace(prof)

    def _analyze_trace(self, prof: torch.profiler.profile) -> None:
        self.main_profiler.summary.append(("Step time (ms)", f"{self._seconds * 1000 / max(self.num_steps, 1):.1f}"))

    @staticmethod
    def _time_when_idle() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def __enter__(self) -> None:
        self.pytorch_profiler.start()
        self._started = self._time_when_idle()

    def __exit__(self, *exception: Any) -> None:
        self._seconds = self._time_when_idle() - self._started
        self.pytorch_profiler.stop()

    def step(self) -> None:
        self.num_steps += 1
        self.pytorch_profiler.step()


class PyTorchProfiler_CUDAOnly(PyTorchProfiler):
    ACTIVITIES: ClassVar[list[ProfilerActivity]] = [ProfilerActivity.CUDA]


class MemSnapshotsProfiler:
    """Writes a page that plots the GPU's allocations over time."""

    def __init__(self, main_profiler: _Profiler) -> None:
        self.main_profiler = main_profiler

    def __enter__(self) -> None:
        if torch.cuda.is_available():
            torch_private.record_memory_history(max_entries=100_000)

    def __exit__(self, *exception: Any) -> None:
        if torch.cuda.is_available():
            file = self.main_profiler._create_output_filename("memory_trace_plot.html")
            file.write_text(torch_private.plot_memory_history())
            torch_private.record_memory_history(None)
            self.main_profiler.summary.append(("MemTrace", str(file)))

    def step(self) -> None:
        """The plot does not count steps."""


class _Profiler:
    _CURRENT_PROFILER: ClassVar[_Profiler | None] = None

    def __init__(self, output_dir: str, schedule: Schedule, module: torch.nn.Module | None) -> None:
        self.schedule = sorted(schedule, key=lambda entry: entry[1])
        edges = [0, *(edge for _, begin, end in self.schedule for edge in (begin, end))]
        if any(a > b for a, b in itertools.pairwise(edges)) or any(begin == end for _, begin, end in self.schedule):
            raise ValueError(f"schedule: each profiler needs steps of its own, from 0 on; got {schedule}")
        self.last_step = edges[-1]
        self.output_dir = Path(output_dir).absolute()
        self.output_dir.mkdir(parents=True, exist_ok=True)
        self.module = weakref.ref(torch.nn.Module() if module is None else module)
        self.worker_name = ""
        if dist.is_available() and dist.is_initialized():
            self.worker_name = f"rank{dist.get_rank()}_{socket.gethostname()}_{os.getpid()}"
        self.done_steps = 0
        self.summary: list[tuple[str, str]] = []
        self._running: Any = None

    def _create_output_filename(self, filename: str) -> Path:
        """Distributed workers share a folder for each kind of file."""
        if not self.worker_name:
            return self.output_dir / f"{self.done_steps:06}_{filename}"
        kind = self.output_dir / filename
        kind.with_suffix("").mkdir(exist_ok=True)
        return kind.with_suffix("") / f"{self.done_steps:06}_{self.worker_name}{kind.suffix}"

    def _start_due(self) -> None:
        for kind, begin, _ in self.schedule:
            if begin == self.done_steps:
                profiler = kind(self)
                profiler.__enter__()
                self._running = profiler

    def _stop_running(self, *exception: Any) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.__exit__(*exception or (None, None, None))

    def __enter__(self) -> _Profiler:
        if _Profiler._CURRENT_PROFILER is not None:
            raise ValueError("another profile is still running")
        self._start_due()
        _Profiler._CURRENT_PROFILER = self
        return self

    def __exit__(self, *exception: Any) -> None:
        _Profiler._CURRENT_PROFILER = None
        self._stop_running(*exception)

    start, stop = __enter__, __exit__

    def step(self) -> None:
        """Ends a step."""
        self.done_steps += 1
        if self._running is not None:
            self._running.step()
        if any(end == self.done_steps for _, _, end in self.schedule):
            self._stop_running()
        self._start_due()
        if self.done_steps == self.last_step:
            logger.info("Profiling is done.\n%s", self.format_summary())

    def format_summary(self) -> str:
        return "\n".join(f"{title}: {value}" for title, value in self.summary)
