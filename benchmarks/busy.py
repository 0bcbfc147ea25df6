"""GPU time while another kernel holds 16 multiprocessors, as NCCL does while gradients are exchanged."""

from __future__ import annotations

import contextlib
import ctypes as C
import functools
import statistics
import time
from collections.abc import Iterator, Mapping

import torch

import fusedops
from fusedops._runtime import compiler, launch, params

from . import attention, flex, fp8, latent, serving
from .cases import BF16, Case
from .results import Row
from .timing import Call, burst_events, device_us

_BLOCKS, _SHARED_BYTES = 16, 200 << 10
_SOURCE = """
struct Params { volatile int* stop; };
extern "C" __global__ void hold(const Params p) {
  const long long start = clock64();
  while (!*p.stop && clock64() - start < 4000000000) __nanosleep(20000);
}
"""
CASES = [Case(4, 4096, 16, 128), Case(4, 4096, 16, 128, causal=True), Case(128, 197, 16, 64)]
_STEPS = (
    "a chunk of 2048 on 8k and 128 decodes of 2k",
    "a chunk of 64 on 64k",
    "4 drafts of 32 on 16k",
    "4 prompts of 2048",
)


class _Params(C.Structure):
    _fields_ = params.fields(stop=params.POINTER)


@functools.cache
def _holder() -> launch.Launch:
    variant = compiler.Variant("hold.cu", "hold", (("SHARED_BYTES", _SHARED_BYTES),), (("hold.cu", _SOURCE),))
    kernel = launch.load(variant, torch.cuda.current_device())
    return launch.Launch(kernel, _Params(), blocks=_BLOCKS, threads=32, pointers=["stop"])


@contextlib.contextmanager
def _held() -> Iterator[None]:
    """Nothing inside may wait for the whole device. The blocks poll the card's memory, as NCCL's do."""
    stop, stream = torch.empty(1, dtype=torch.int32, device="cuda"), torch.cuda.Stream()
    stop.fill_(0)  # also loads the kernel that ends the hold
    torch.cuda.synchronize()
    _holder()(stream.cuda_stream, {"stop": stop.data_ptr()})
    time.sleep(0.002)
    try:
        yield
        assert not stream.query(), "the holding kernel gave up before the measurement ended"
    finally:
        stop.fill_(1)
        stream.synchronize()


def _busy_us(calls: Mapping[str, Call]) -> dict[str, float]:
    times = {}
    for name, call in calls.items():
        burst_events(call, 1)  # loading a kernel waits for the device
        torch.cuda.synchronize()
        with _held():
            events = burst_events(call, 9)
            torch.cuda.current_stream().synchronize()
        times[name] = statistics.median(start.elapsed_time(end) * 1e3 for start, end in events)
    return times


def rows() -> Iterator[Row]:
    for case in CASES:
        both = attention.checked_calls(case, ("hopper", "FA3", "cuDNN"))
        for direction, calls in zip(("forward", "backward"), both, strict=True):
            yield Row("both", f"{case}, {direction}", _busy_us(calls))
    x, weight = torch.randn(16384, 2048, dtype=BF16, device="cuda"), torch.randn(6144, 2048, dtype=BF16, device="cuda")
    sparse = fusedops.sparsify24(weight)
    calls = {"hopper": lambda: x @ sparse.t(), "cuBLAS": lambda: x @ weight.t()}
    yield Row("both", "2:4 product, 16384x2048x6144", _busy_us(calls))


def against_idle() -> Iterator[Row]:
    """The ideal ratio is 0.88, the share of the multiprocessors that is left."""
    forward, backward = flex.passes(flex.MASKS[2], {"hopper": flex.attend})
    quantized = fusedops.quantize_int8(*CASES[0].tensors()[:3], fp8_product=True)
    calls: dict[str, Call] = {
        f"flex, {flex.MASKS[2]}, forward": forward["hopper"],
        f"flex, {flex.MASKS[2]}, backward": backward["hopper"],
        "8 bits, 4x4096x16x128": functools.partial(fp8.attend, quantized),
        "latent, batch 128 cache 4096, 16 heads": latent.calls_for([4096] * 128, 16, 1)["auto"],
        **{title: serving.ours(serving.STEPS[title].arguments()) for title in _STEPS},
    }
    for name, call in calls.items():
        yield Row("idle", name, _busy_us({"hopper": call}) | device_us({"on an idle card": call}))
