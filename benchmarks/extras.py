"""A bias, dropout and float32 beside the peers; softcap, ALiBi and sinks beside plain attention."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedops

from . import peers
from .cases import BF16, FP16, Case
from .results import OURS, Row
from .timing import Call, device_us

_PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FA2": SDPBackend.FLASH_ATTENTION,
    "CUTLASS": SDPBackend.EFFICIENT_ATTENTION,
}
_P = 0.3


def _ours(backend: str, *arguments: Any, **options: Any) -> peers.Attention:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with fusedops.backend(backend):
            return fusedops.memory_efficient_attention(q, k, v, *arguments, **options)

    return run


def _theirs(backend: SDPBackend, **options: Any) -> peers.Attention:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return peers.pytorch_attention(q, k, v, **options)

    return run


def _rows(
    title: str,
    case: Case,
    contenders: Mapping[str, peers.Attention],
    reference: Callable[..., Tensor],
    learned: Sequence[Tensor] = (),
    noise: float = 0.0,
) -> Iterator[Row]:
    """Each contender but "plain" is checked against `reference`. Dropout adds a relative error of about `noise`."""
    *inputs, d_out = case.tensors()
    leaves = [x.requires_grad_() for x in inputs]
    out = reference(*leaves)
    expected = (out.detach(), *torch.autograd.grad(out, [*leaves, *learned], d_out))
    forward: dict[str, Call] = {}
    backward: dict[str, Call] = {}
    for name, attention in contenders.items():
        try:
            out, wanted = attention(*leaves), leaves if name == "plain" else [*leaves, *learned]
            call = functools.partial(torch.autograd.grad, out, wanted, d_out, retain_graph=True)
            results = (out.detach(), *call())
        except RuntimeError as refusal:
            if name in OURS:
                raise
            print(f"  {name} declines {title}: {str(refusal).splitlines()[0][:80]}")
            continue
        errors = [
            float((a - b).norm(dtype=torch.float32) / b.norm(dtype=torch.float32))
            for a, b in zip(results, expected, strict=False)
        ]
        if name != "plain" and not all(abs(error - noise) < 0.015 + 0.15 * noise for error in errors):
            if name in OURS:
                raise AssertionError(f"{name} is wrong on {title}: relative errors {errors}")
            print(f"  {name} is wrong on {title}, and left out: relative errors {errors}")
            continue
        forward[name], backward[name] = functools.partial(torch.no_grad()(attention), *leaves), call
    yield Row("forward", title, device_us(forward), case.flops)
    yield Row("backward", title, device_us(backward), 2.5 * case.flops)


def against_peers() -> Iterator[Row]:
    """The bias is batch x heads x length x length, with rows padded to 16 bytes as xFormers demands, or "unaligned"."""
    for case in (Case(32, 197, 16, 64, FP16), Case(4, 4096, 16, 40, FP16), Case(2, 4096, 8, 128, FP16)):
        bias = torch.randn(
            case.batch, case.heads, case.length, case.length + -case.length % 8, dtype=FP16, device="cuda"
        )
        for kind in ("bias", "bias+grad", f"p={_P}", "fp32", *["unaligned bias"] * (case.length % 8 > 0)):
            mask = bias[..., : case.length].detach().requires_grad_("grad" in kind) if "bias" in kind else None
            mask = mask.contiguous() if mask is not None and "unaligned" in kind else mask
            p, backend = _P * kind.startswith("p="), "triton" if kind == "fp32" else "hopper"
            exact = case._replace(dtype=torch.float32) if kind == "fp32" else case
            contenders = {backend: _ours(backend, mask, p)}
            contenders |= {name: _theirs(peer, attn_mask=mask, dropout_p=p) for name, peer in _PEERS.items()}
            title, learned = (
                str(exact) if kind == "fp32" else f"{case} {kind}",
                [mask] if mask is not None and mask.requires_grad else [],
            )
            for row in _rows(title, exact, contenders, _ours("torch", mask), learned, (p / (1 - p)) ** 0.5):
                yield row._replace(direction=f"unaligned {row.direction}") if "unaligned" in kind else row


def _flex(
    case: Case, softcap: float = 0, alibi_slopes: Tensor | None = None, sinks: Tensor | None = None
) -> peers.Attention:
    from torch.nn.attention import flex_attention as flex

    def modify(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = softcap * torch.tanh(score / softcap) if softcap else score
        return score if alibi_slopes is None else score - alibi_slopes[head] * (i - j).abs()

    causal = (
        flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, case.length, case.length) if case.causal else None
    )

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        results: Any = flex.flex_attention(q, k, v, modify, causal, return_aux=flex.AuxRequest(lse=True))
        out, aux = results
        if sinks is not None:
            out = (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)
        return out.transpose(1, 2)

    torch.compiler.reset()
    return torch.compile(run, dynamic=False)


def against_plain() -> Iterator[Row]:
    """FlexAttention, whose compilation is slow, runs beside the first shape."""
    cases = (Case(4, 4096, 16, 128, BF16, True), Case(4, 4096, 32, 64, BF16, True), Case(4, 4096, 8, 256, BF16, True))
    for case in cases:
        mask, heads = case.mask(fusedops.fmha.attn_bias), torch.arange(1, case.heads + 1, device="cuda")
        sinks = torch.randn(case.heads, device="cuda", requires_grad=True)
        for name, value in (("softcap", 30.0), ("alibi_slopes", 2 ** (-8 * heads / case.heads)), ("sinks", sinks)):
            option: dict[str, Any] = {name: value}
            contenders = {"hopper": _ours("hopper", mask, **option), "plain": _ours("hopper", mask)}
            if case is cases[0]:
                contenders["FlexAttention"] = _flex(case, **option)
            title = f"{case} {name.removesuffix('_slopes')}"
            yield from _rows(title, case, contenders, _ours("torch", mask, **option), [sinks] * (name == "sinks"))
