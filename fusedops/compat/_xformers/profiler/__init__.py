"""Runs PyTorch's profilers during chosen steps of a training loop."""

from .api import profile, step
from .profiler import MemSnapshotsProfiler, NsightProfiler, PyTorchProfiler

__all__ = ["MemSnapshotsProfiler", "NsightProfiler", "PyTorchProfiler", "profile", "step"]
