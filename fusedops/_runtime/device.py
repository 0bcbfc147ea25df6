"""Facts about a device, as a plain record that tests can make up."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch


class Device(NamedTuple):
    kind: str
    """PyTorch's device type, except that an AMD GPU is "rocm"."""
    ordinal: int = 0
    name: str = ""
    arch: int = 0
    """NVIDIA's compute capability, such as 90."""
    multiprocessors: int = 0
    cudnn: int = 0
    """The cuDNN version that is loaded, such as 91900."""
    bandwidth: float = 3.35e12
    """The peak of its memory, in bytes a second."""

    @property
    def torch_index(self) -> int:
        """Returns the index as `Tensor.get_device` gives it."""
        return self.ordinal if self.kind in ("cuda", "rocm") else -1

    @property
    def shared_bytes(self) -> int:
        """The shared memory that a block may use. An unknown card is taken for a small one."""
        return {0: 64, 80: 163, 90: 227, 100: 227, 103: 227}.get(self.arch, 99) << 10

    def __str__(self) -> str:
        return f"{self.name} (sm{self.arch})" if self.arch else self.name or self.kind


HOPPER = Device("cuda", arch=90)


@functools.cache
def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type, device.index or 0)
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Device("rocm", device.index, card.name)
    arch = card.major * 10 + card.minor
    bandwidth = 2e3 * card.memory_clock_rate * card.memory_bus_width / 8  # in kHz, at two transfers a clock
    return Device("cuda", device.index, card.name, arch, card.multi_processor_count, _cudnn(), bandwidth)


def _cudnn() -> int:
    try:
        return torch.backends.cudnn.version() or 0
    except RuntimeError:  # the library on the path does not match PyTorch's build
        return 0
