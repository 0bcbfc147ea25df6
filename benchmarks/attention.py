"""GPU time of attention, forward and backward, beside the peers."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from . import peers
from .cases import BF16, DETERMINISTIC, SHARP, Case
from .results import OURS, Row
from .timing import Call, device_us, sustained_us

_MOST_ERROR = 0.015
"""Relative to the norm of a float32 result. Correct bf16 kernels reach about 0.004."""


def _reference(case: Case, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The output and gradients in float32, for the last sequence and the last group of heads."""
    q, k, v, d_out = (_checked_part(case, x).float().transpose(0, 1) for x in tensors)
    leaves = [x.requires_grad_() for x in (q, k, v)]
    scores = q @ k.mT * case.dim**-0.5
    if case.causal:
        visible = torch.ones(scores.shape[1:], dtype=torch.bool, device=q.device).tril_()
        scores = scores.masked_fill(~(visible.triu_(1 - case.window) if case.window else visible), -torch.inf)
    out = scores.softmax(-1) @ v
    return [x.transpose(0, 1) for x in (out.detach(), *torch.autograd.grad(out, leaves, d_out))]


def _checked_part(case: Case, x: Tensor) -> Tensor:
    rows = next((length for length in reversed(case.lengths) if length), x.shape[1])
    return x.detach()[-1, -rows:, -(x.shape[2] // (case.kv_heads or case.heads)) :]


def checked_calls(case: Case, names: Sequence[str] | None = None) -> tuple[dict[str, Call], dict[str, Call]]:
    """The forward and backward calls of each contender that takes the case. Their results are checked here."""
    *inputs, d_out = case.tensors()
    exact = _reference(case, [*inputs, d_out])
    forward: dict[str, Call] = {}
    backward: dict[str, Call] = {}
    contenders = peers.contenders(case)
    if names is not None:
        contenders["triton"] = peers.ours(case, "triton")
        contenders = {name: contenders[name] for name in names if name in contenders}
    for name, attention in contenders.items():
        leaves = [x.detach().requires_grad_() for x in inputs]
        results: list[Tensor] = []
        try:
            results.append(attention(*inputs))
            forward[name] = functools.partial(attention, *inputs)
            call = functools.partial(torch.autograd.grad, attention(*leaves), leaves, d_out, retain_graph=True)
            results += call()
            backward[name] = call
        except (RuntimeError, ValueError) as refusal:
            if name in OURS:
                raise
            print(f"  {name} declines {case}: {str(refusal).splitlines()[0][:80]}")
        for got, want in zip(results, exact, strict=False):
            if not (error := (_checked_part(case, got) - want).norm() / want.norm()) < _MOST_ERROR:
                complaint = f"{name} is wrong on {case}: relative error {error:.2g}"
                if name in OURS:
                    raise AssertionError(complaint)
                print(f"  {complaint}; left out")
                forward.pop(name, None), backward.pop(name, None)
    return forward, backward


def bursts(cases: Sequence[Case], names: Sequence[str] | None = None) -> Iterator[Row]:
    for case in cases:
        for direction, calls, share in zip(("forward", "backward"), checked_calls(case, names), (1, 2.5), strict=True):
            yield Row(direction, str(case), device_us(calls), case.flops * share)


def sharp() -> Iterator[Row]:
    """The forward pass where a few keys take most of each row's weight."""
    for case in SHARP:
        yield Row("forward", str(case), device_us(checked_calls(case, ("hopper", "FA3"))[0]), case.flops)


def sustained() -> Iterator[Row]:
    case = Case(4, 4096, 16, 128, BF16, causal=True)
    for direction, calls, share in zip(
        ("forward", "backward"), checked_calls(case, ("hopper", "FA3", "cuDNN")), (1, 2.5), strict=True
    ):
        yield Row(
            direction, str(case), {name: sustained_us(call, 2.0) for name, call in calls.items()}, case.flops * share
        )


def deterministic(cases: Sequence[Case] = DETERMINISTIC) -> Iterator[Row]:
    """Our backward in deterministic mode, against our usual one."""
    for case in cases:
        calls = {"usual": checked_calls(case, ["hopper"])[1]["hopper"]}
        torch.use_deterministic_algorithms(True)
        try:
            calls["hopper"] = checked_calls(case, ["hopper"])[1]["hopper"]
            times = device_us({"hopper": calls["hopper"]})
        finally:
            torch.use_deterministic_algorithms(False)
        yield Row("backward", str(case), times | device_us({"usual": calls["usual"]}), case.flops * 2.5)


def derivatives() -> Iterator[Row]:
    """Forward mode against the forward pass, and a Hessian's product with a vector against both passes."""
    case = Case(2, 4096, 16, 64, causal=True)
    q, k, v, direction = case.tensors()
    ours = peers.ours(case, "hopper")

    def attention(q: Tensor) -> Tensor:
        return ours(q, k, v)

    def gradient(create_graph: bool) -> tuple[Tensor, Tensor]:
        leaf = q.detach().requires_grad_()
        return leaf, torch.autograd.grad(attention(leaf), leaf, direction, create_graph=create_graph)[0]

    def second() -> Tensor:
        leaf, first = gradient(create_graph=True)
        return torch.autograd.grad(first, leaf, direction)[0]

    pairs: dict[str, tuple[Call, Call]] = {
        "forward mode": (lambda: torch.func.jvp(attention, (q,), (direction,)), lambda: attention(q)),
        "second derivative": (second, lambda: gradient(create_graph=False)),
    }
    for name, (derived, fused) in pairs.items():
        yield Row("both", f"{case}, {name}", device_us({"hopper": derived, "fused passes": fused}, rounds=1, count=3))
