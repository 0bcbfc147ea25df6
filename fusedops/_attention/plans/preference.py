"""Which backend should run, among those that can. The sm90 rows follow benchmarks/README.md."""

from __future__ import annotations

import torch

from ..backends.hopper.lists.choice import prefers_bits
from ..mask import MOST_DECODED_QUERIES
from ..problem import Problem
from . import calibration

# Cards that have not been measured get the kernels in widest use first. cuDNN comes late because
# it builds a plan for every new shape.
_CAUTIOUS = ("flash2", "cutlass", "triton", "cudnn", "hopper", "flash3", "torch", "flash4", "ck")

_HOPPER = {
    "general": ("hopper", "flash3", "flash2", "triton", "cudnn", "cutlass", "torch", "flash4"),
    "float32": ("cutlass", "triton", "hopper", "flash3", "flash2", "cudnn", "torch", "flash4"),
    "FP8 cache": ("hopper", "triton", "torch", "flash3", "flash2", "cudnn", "cutlass", "flash4"),
    "wide decoding": ("triton", "hopper", "flash2", "flash3", "cudnn", "cutlass", "torch", "flash4"),
    "long lists": ("triton", "hopper", "torch", "flash2", "flash3", "cudnn", "cutlass", "flash4"),
    "quantized cache": ("triton", "hopper", "flash2", "flash3", "cudnn", "cutlass", "torch", "flash4"),
}

_BLACKWELL = (100, 103)
"""By NVIDIA's published figures, cuDNN is three times as fast there as FlashAttention-2."""

use_flash3 = True


def _is_small_float32_training(problem: Problem) -> bool:
    """Triton's three kernels take 13 s to compile, and save a fifth of the time: under a millisecond at this size."""
    eager_training = problem.needs_lse and not problem.traced and problem.max_q_len > MOST_DECODED_QUERIES
    plain = problem.dtype == torch.float32 and not problem.allow_tf32 and problem.bias is None
    work = problem.batch * problem.heads * problem.q_len * problem.max_kv_len * problem.head_dim
    return eager_training and plain and not problem.cache_groups and work < 1 << 33


def regime(problem: Problem, backward: bool) -> str:
    if problem.lists is not None:  # the backward pass of `hopper` does not gather
        return "long lists" if backward and not prefers_bits(problem, backward) else "general"
    if _is_small_float32_training(problem):
        return "float32"
    if problem.reads_fp8_cache:
        return "FP8 cache"
    is_wide = max(problem.head_dim, problem.value_dim) > 256 and not problem.latent
    if is_wide and problem.max_q_len <= MOST_DECODED_QUERIES and not backward:  # `hopper` would not split the keys
        return "wide decoding"
    return "quantized cache" if problem.cache_groups and not backward else "general"


def _first(name: str, order: tuple[str, ...]) -> tuple[str, ...]:
    return (name, *(other for other in order if other != name))


def usual_order(problem: Problem, backward: bool) -> tuple[str, ...]:
    """`flash4` and `ck` have never run on real hardware, so they follow `torch`, which takes everything."""
    device = problem.device
    if device.kind not in ("cuda", "rocm"):  # Triton's interpreter serves only when asked for
        return _first("torch", _CAUTIOUS)
    if device.arch == 90:
        return tuple(name for name in _HOPPER[regime(problem, backward)] if use_flash3 or name != "flash3")
    if problem.reads_fp8_cache:  # only our own backends read one in place
        return _first("triton", _first("torch", _CAUTIOUS))
    # Nor has the flash-attn package, which `flash2` would need for these.
    untried = problem.modifiers.softcap or (backward and problem.deterministic and problem.dtype != torch.float32)
    if untried or problem.cache_groups:
        return _first("triton", _CAUTIOUS)
    decoding = problem.max_q_len <= MOST_DECODED_QUERIES  # each step would be a new shape
    return _first("cudnn", _CAUTIOUS) if device.arch in _BLACKWELL and not decoding else _CAUTIOUS


def preference(problem: Problem, backward: bool) -> tuple[str, ...]:
    usual = usual_order(problem, backward)
    finding = None if problem.lists else calibration.finding_for(problem, backward)
    return usual if finding is None else finding.applied_to(usual)
