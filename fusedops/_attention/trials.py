"""Checks and times one backend on a shape that stands for a regime of `calibration.py`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import routes
from .call import BACKWARD, Call, Saved
from .mask import CAUSAL, FULL, Mask, Sequences
from .modifiers import Modifiers
from .planning import kind_of, plan_for
from .problem import Problem

_MOST_ERROR = 0.02
"""Relative to the norm of a float32 result. Correct bf16 kernels reach about 0.004."""
_ROUNDS, _CALLS = 3, 5


class Shape(NamedTuple):
    batch: int
    q_len: int
    kv_len: int
    heads: int
    dim: int
    kv_heads: int = 0
    causal: bool = False
    packed: bool = False
    """The batch entries are laid end to end."""
    bias: bool = False
    float32: bool = False


SHAPES = (
    Shape(4, 4096, 4096, 32, 64, causal=True),
    Shape(4, 4096, 4096, 16, 128, causal=True),
    Shape(256, 200, 200, 16, 64),
    Shape(128, 200, 200, 16, 128),
    Shape(32, 700, 700, 16, 128, causal=True, packed=True),
    Shape(16, 1024, 1024, 16, 64, bias=True),
    Shape(32, 1, 4096, 32, 128, kv_heads=8),
    Shape(4, 2048, 2048, 16, 64, float32=True),
)


class Timing(NamedTuple):
    microseconds: float
    is_right: bool


class Trial:
    """The inputs of one shape, and their results in float32."""

    def __init__(self, shape: Shape, device: torch.device, half: torch.dtype) -> None:
        def random(*size: int) -> Tensor:
            return torch.randn(size, device=device, dtype=torch.float32 if shape.float32 else half)

        batch, mask = shape.batch, Mask(CAUSAL if shape.causal else FULL)
        q, self._d_out = (random(batch, shape.q_len, shape.heads, shape.dim) for _ in range(2))
        k, v = (random(batch, shape.kv_len, shape.kv_heads or shape.heads, shape.dim) for _ in range(2))
        if shape.packed:
            q, k, v, self._d_out = (x.flatten(0, 1)[None] for x in (q, k, v, self._d_out))
            rows = batch * shape.q_len
            starts = torch.arange(0, rows + 1, shape.q_len, dtype=torch.int32, device=device)
            mask = Mask(mask.band, Sequences.from_offsets(starts, starts, rows, rows, shape.q_len, shape.q_len, True))
        bias = random(1, shape.heads, shape.q_len, shape.kv_len) if shape.bias else None
        self._call = Call(q, k, v, mask, Modifiers(bias=bias))
        self.problem: Problem = kind_of(self._call, routes.make_options(self._call)).problem(self._call)

        wide = self._call.with_operands(*(x.float().requires_grad_() for x in (q, k, v)))
        with torch.enable_grad():
            out, lse = routes.attend(wide, routes.make_options(wide, ops=("torch", "torch"), needs_lse=True))
            self._grads = torch.autograd.grad(out, wide.operands, self._d_out.float())
        self._out = out.detach()
        self._saved = Saved(self._call, self._out.to(q.dtype), lse.detach(), self._d_out)

    def run(self, backend: str, backward: bool) -> Timing | None:
        """None if the backend declines, or is not installed."""
        options = routes.make_options(self._call, ops=(backend, backend))
        if backward:
            options = options._replace(passes=BACKWARD)
        if kind_of(self._call, options).select(self.problem, backward).chosen is None:
            return None
        plan = plan_for(self._call, options)
        if backward:
            return self._measure(lambda: plan.backward(self._saved)[:3], self._grads)
        return self._measure(lambda: plan.forward.run(self._call)[:1], [self._out])

    def _measure(self, step: Callable[[], Sequence[Tensor]], wanted: Sequence[Tensor]) -> Timing:
        pairs = zip(step(), wanted, strict=True)
        is_right = all((got - want).norm() < _MOST_ERROR * want.norm() for got, want in pairs)
        device = self._out.device
        synchronize = torch.get_device_module(device).synchronize
        times = []
        for _ in range(_ROUNDS):
            synchronize(device)
            started = time.perf_counter()
            for _ in range(_CALLS):
                step()
            synchronize(device)
            times.append((time.perf_counter() - started) / _CALLS * 1e6)
        return Timing(statistics.median(times), is_right)
