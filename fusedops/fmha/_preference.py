"""Which backend should run, among those that can. The sm90 rows follow docs/performance.md."""

from __future__ import annotations

from ._problem import Problem

# Cards that have not been measured get the kernels in widest use first. cuDNN comes late because
# it builds a plan for every new shape.
_CAUTIOUS = ("flash2", "cutlass", "cudnn", "hopper", "triton", "torch")

_ORDERS = {
    (90, "general"): ("hopper", "flash2", "triton", "cudnn", "cutlass", "torch"),
    # A few queries on a long cache need the keys split over the multiprocessors, as flash2 does.
    (90, "decode"): ("flash2", "triton", "hopper", "cudnn", "cutlass", "torch"),
}


def regime(problem: Problem, backward: bool) -> str:
    return "decode" if not backward and problem.max_q_len <= 16 and problem.max_kv_len >= 512 else "general"


def preference(problem: Problem, backward: bool) -> tuple[str, ...]:
    if problem.device.kind not in ("cuda", "rocm"):  # Triton's interpreter serves only when asked for
        return ("torch", *_CAUTIOUS[:-1])
    return _ORDERS.get((problem.device.arch, regime(problem, backward)), _CAUTIOUS)
