"""Head size 512 against PyTorch's attention, and a long call at head size 256 against FlashAttention-3."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from . import peers
from .cases import Case, document_lengths, packed
from .results import Row
from .serving import check_agreement
from .timing import Call, device_us

CASES = [
    Case(1, 8192, 8, 512, causal=True),
    Case(1, 32768, 4, 512, causal=True),
    Case(1, 8192, 32, 512, causal=True, kv_heads=4),
    Case(4, 4096, 1, 512),
    Case(2, 4096, 8, 384, causal=True),
    Case(1, 8192, 8, 512, causal=True, spread=2.0, title="1x8192, sharp,"),
]
ALONE = [
    Case(1, 8192, 64, 512, causal=True, kv_heads=1, window=128),
    packed("32 documents", document_lengths(32), 8, 512, causal=True),
]
"""PyTorch would need a dense mask for these."""
RATES = {"forward": 400, "backward": 250}
"""The first case must reach so many TFLOP/s."""
LONG = Case(1, 65536, 4, 256, causal=True)


def _pytorch(case: Case) -> peers.Attention:
    """Its only kernel for these sizes takes no grouped heads."""

    def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        k, v = (x.repeat_interleave(case.heads // x.shape[2], 2) for x in (k, v))
        return peers.pytorch_attention(q, k, v, is_causal=case.causal)

    return run


def _rows(case: Case, others: dict[str, peers.Attention], prefix: str = "") -> Iterator[Row]:
    *inputs, d_out = case.tensors()
    forward: dict[str, Call] = {}
    backward: dict[str, Call] = {}
    for name, attention in ({"hopper": peers.ours(case, "hopper")} | others).items():
        leaves = [x.detach().requires_grad_() for x in inputs]
        forward[name] = functools.partial(attention, *inputs)
        backward[name] = functools.partial(torch.autograd.grad, attention(*leaves), leaves, d_out, retain_graph=True)
    for direction, calls, share in (("forward", forward, 1), ("backward", backward, 2.5)):
        for name in others:
            check_agreement(calls["hopper"](), calls[name]())
        yield Row(prefix + direction, str(case), device_us(calls, rounds=2, count=2), case.flops * share)


def rows() -> Iterator[Row]:
    for case in CASES:
        for row in _rows(case, {"sdpa": _pytorch(case)}):
            yield row
            if case is CASES[0]:
                yield row.against_rate(f"{row.direction} rate", RATES[row.direction])
    for case in ALONE:
        yield from _rows(case, {})
    yield from _rows(LONG, {"FA3": peers.contenders(LONG)["FA3"]}, "long ")
