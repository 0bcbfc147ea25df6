"""Time on the host: of a warm call, of a first call, and of attention on a CPU."""

from __future__ import annotations

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedops

from . import peers
from .results import Row
from .timing import Call, host_us

_FIRST_CALL = """
import time, torch, fusedops
q = torch.randn(2, 4096, 16, 128, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
started = time.perf_counter()
with fusedops.backend("hopper"):
    fusedops.memory_efficient_attention(q, q, q)
torch.cuda.synchronize()
print(time.perf_counter() - started)
"""


def _over_new_tensors(attention: Callable[..., Tensor], shape: tuple[int, ...], training: bool) -> Call:
    """Each call gets other addresses than the one before."""
    sets = itertools.cycle(
        [
            [torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=training) for _ in "qkv"]
            for _ in range(8)
        ]
    )
    return lambda: attention(*next(sets))


def warm_calls() -> Iterator[Row]:
    """Each contender gets its own layout, so that none pays for a transpose."""
    ours, causal, xops = fusedops.memory_efficient_attention, fusedops.LowerTriangularMask(), peers.xformers()
    for is_causal, training in ((False, False), (True, False), (True, True)):
        mask = causal if is_causal else None
        calls = {
            "hopper": _over_new_tensors(lambda q, k, v, mask=mask: ours(q, k, v, mask), (2, 512, 4, 64), training),
            "PyTorch": _over_new_tensors(
                lambda q, k, v, on=is_causal: F.scaled_dot_product_attention(q, k, v, is_causal=on),
                (2, 4, 512, 64),
                training,
            ),
        }
        if xops:
            theirs = xops.LowerTriangularMask() if is_causal else None
            calls["xFormers"] = _over_new_tensors(
                lambda q, k, v, mask=theirs: xops.memory_efficient_attention(q, k, v, mask), (2, 512, 4, 64), training
            )
        with fusedops.backend("hopper"):
            times = host_us(calls)
        yield Row("forward", f"2x512x4x64 bf16{' causal' * is_causal}{', with autograd' * training}", times)


def both_passes() -> Iterator[Row]:
    def step(attention: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return torch.autograd.grad(attention(*inputs), inputs, inputs[0].detach())[0]

    ours = functools.partial(fusedops.memory_efficient_attention, attn_bias=fusedops.LowerTriangularMask())
    theirs = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    calls = {
        "hopper": _over_new_tensors(functools.partial(step, ours), (2, 512, 4, 64), True),
        "PyTorch": _over_new_tensors(functools.partial(step, theirs), (2, 4, 512, 64), True),
    }
    with fusedops.backend("hopper"):
        times = host_us(calls)
    yield Row("both", "2x512x4x64 bf16 causal, both passes", times)
    with fusedops.backend("hopper"), torch.autograd.set_multithreading_enabled(False):
        times = host_us(calls)
    yield Row("one thread", "the same, with autograd on the calling thread", times)


def fresh_lengths() -> Iterator[Row]:
    """Every call has a length that none had before. A packed one also builds its mask."""
    x = torch.randn(1, 3100, 8, 64, dtype=torch.bfloat16, device="cuda")

    def flash_2(q: Tensor, k: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return peers.pytorch_attention(q, k, k)

    def ours(q: Tensor, k: Tensor) -> Tensor:
        return fusedops.memory_efficient_attention(q, k, k)

    def packed(library: Any, q: Tensor, k: Tensor) -> Tensor:
        mask = library.fmha.BlockDiagonalMask.from_seqlens([1000, k.shape[1] - 1000])
        return library.memory_efficient_attention(q, k, k, mask)

    libraries = {"hopper": fusedops} | ({"xFormers": peers.xformers()} if peers.xformers() else {})
    cases: dict[str, dict[str, Callable[[Tensor, Tensor], Tensor]]] = {
        "one query": {"hopper": ours, "FA2": flash_2},
        "self-attention": {"hopper": ours, "FA2": flash_2},
        "two packed documents": {name: functools.partial(packed, library) for name, library in libraries.items()},
    }
    for title, functions in cases.items():
        inputs = [(x[:, : 1 if title == "one query" else length], x[:, :length]) for length in range(2100, 3100)]
        calls = {name: itertools.starmap(function, inputs).__next__ for name, function in functions.items()}
        with fusedops.backend("hopper"):
            times = host_us(calls, rounds=len(inputs), count=1)
        yield Row("host", f"8 heads of 64, {title}", times)


def first_calls() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            seconds = subprocess.check_output(
                [sys.executable, "-c", _FIRST_CALL],
                env=os.environ | {"FUSEDOPS_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"},
            )
            yield Row("forward", f"first call, {state} kernel cache", {"hopper": float(seconds) * 1e6})


def on_cpu() -> Iterator[Row]:
    def pytorch(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        return peers.pytorch_attention(q, k, v, is_causal=causal)

    def ours(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        return fusedops.memory_efficient_attention(q, k, v, fusedops.LowerTriangularMask() if causal else None)

    for shape, causal in (((8, 197, 6, 64), False), ((2, 1024, 8, 64), True), ((1, 4096, 2, 128), True)):
        *leaves, d_out = (torch.randn(shape, requires_grad=True) for _ in range(4))
        times: dict[str, dict[str, list[float]]] = {"forward": {}, "backward": {}}
        for _ in range(15):
            for name, attention in (("torch", ours), ("PyTorch", pytorch)):
                started = time.perf_counter()
                out = attention(leaves[0], leaves[1], leaves[2], causal)
                between = time.perf_counter()
                torch.autograd.grad(out, leaves, d_out)
                times["backward"].setdefault(name, []).append(time.perf_counter() - between)
                times["forward"].setdefault(name, []).append(between - started)
        for direction, taken in times.items():
            yield Row(
                direction,
                f"{'x'.join(map(str, shape))} fp32{' causal' * causal}",
                {name: statistics.median(x) * 1e6 for name, x in taken.items()},
            )
