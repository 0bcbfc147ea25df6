"""How times are taken."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]

_SPIN_CYCLES_PER_CALL = 3_000_000


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.zeros(16 << 20, dtype=torch.int64, device="cuda")


def burst_events(call: Call, count: int) -> list[tuple[torch.cuda.Event, torch.cuda.Event]]:
    """The calls queue up behind a spin, which hides their host time. L2 is flushed before each."""
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    torch.cuda._sleep(_SPIN_CYCLES_PER_CALL * count)
    for start, end in events:
        _larger_than_l2().max()
        start.record()
        call()
        end.record()
    return events


def _burst(call: Call, count: int) -> list[float]:
    events = burst_events(call, count)
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in events]


def device_us(calls: Mapping[str, Call], rounds: int = 3, count: int = 4) -> dict[str, float]:
    """Median microseconds on the GPU. The contenders take turns, each round starting with the next one."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    names = list(calls)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name] += _burst(calls[name], count)
    return {name: statistics.median(taken) for name, taken in times.items()}


def sustained_us(call: Call, seconds: float) -> float:
    """Microseconds a call when they run back to back, long enough for the power limit to set the clock."""
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        for _ in range(32):
            call()
        torch.cuda.synchronize()
        calls += 32
    return elapsed / calls * 1e6


def host_us(calls: Mapping[str, Call], rounds: int = 15, count: int = 100) -> dict[str, float]:
    """Median microseconds that the host spends on a call, without waiting for the GPU."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(count):
                call()
            times[name].append((time.perf_counter() - started) / count * 1e6)
    return {name: statistics.median(taken) for name, taken in times.items()}


def wall_us_in_turns(step: Call, switches: Mapping[str, Call], rounds: int, device: str) -> dict[str, float]:
    """Median microseconds of `step` after each contender's switch. A first round warms up."""
    synchronize = torch.get_device_module(device).synchronize
    times: dict[str, list[float]] = {name: [] for name in switches}
    for _ in range(1 + rounds):
        for name, switch in switches.items():
            switch()
            synchronize()
            started = time.perf_counter()
            step()
            synchronize()
            times[name].append((time.perf_counter() - started) * 1e6)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}
