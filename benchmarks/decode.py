"""One new token for each sequence, in bf16 at head size 128."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedops

from . import peers
from .results import OURS, Row
from .timing import Call, device_us

SHAPES = [
    (1, 32768, 32, 8),
    (8, 8192, 32, 8),
    (64, 4096, 32, 8),
    (256, 1024, 64, 8),
    (2, 8192, 8, 1),
    (32, 8192, 8, 1),
]
_DIM = 128


def _pytorch(backend: SDPBackend, *tensors: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return peers.pytorch_attention(*tensors, enable_gqa=True)


def _ours(backend: str, *arguments: Any) -> torch.Tensor:
    with fusedops.backend(backend):
        return fusedops.memory_efficient_attention_forward(*arguments)


def right_ones(calls: dict[str, Call], expected: torch.Tensor) -> dict[str, Call]:
    """Without the peers that fail or are wrong."""
    for name, call in list(calls.items()):
        try:
            if not (error := (torch.as_tensor(call()).flatten() - expected).norm() / expected.norm()) < 0.015:
                raise ValueError(f"relative error {error:.2g}")
        except (AttributeError, ImportError, RuntimeError, ValueError) as fault:
            if name in OURS or name.startswith("pages"):
                raise
            print(f"  {name} is left out: {str(fault).splitlines()[0][:80]}")
            del calls[name]
    return calls


def _times(lengths: Sequence[int], padding: int, heads: int, kv_heads: int, tokens: int = 1) -> dict[str, float]:
    batch, group = len(lengths), heads // kv_heads
    q = torch.randn(1, batch * tokens, heads, _DIM, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, 1, batch * padding, kv_heads, _DIM, dtype=torch.bfloat16, device="cuda")

    def mask_of(library: Any) -> Any:
        kind = library.fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask
        return kind.from_seqlens([tokens] * batch, padding, list(lengths))

    mask = mask_of(fusedops)
    calls: dict[str, Call] = {name: functools.partial(_ours, name, q, k, v, mask) for name in ("hopper", "triton")}
    for page in (16, 256):
        order = torch.randperm(batch * padding // page, device="cuda")
        scattered = [
            torch.empty_like(x).view(len(order), -1).index_copy_(0, order, x.view(len(order), -1)).view(x.shape)
            for x in (k, v)
        ]
        kind = fusedops.fmha.attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
        calls[f"pages of {page}"] = functools.partial(
            _ours, "hopper", q, *scattered, mask.make_paged(order.int().view(batch, -1), page, kind)
        )
    if xops := peers.xformers():
        grouped = [q.unflatten(2, (kv_heads, group)), *(x[..., None, :].expand(-1, -1, -1, group, -1) for x in (k, v))]
        theirs = functools.partial(xops.memory_efficient_attention_forward, *grouped, mask_of(xops))
        calls["xFormers"], calls["its split-K"] = theirs, functools.partial(theirs, op=xops.fmha.triton_splitk.FwOp)
        calls["FA3"] = functools.partial(theirs, op=xops.fmha.flash3.FwOp_KVSplit)
    if min(lengths) == padding and tokens == 1:
        dense = [x.view(batch, -1, *x.shape[2:]) for x in (q, k, v)]
        calls["cuDNN"] = functools.partial(_pytorch, SDPBackend.CUDNN_ATTENTION, *dense)
        calls["FA2"] = functools.partial(_pytorch, SDPBackend.FLASH_ATTENTION, *dense)
    else:
        calls["FA2"] = functools.partial(_ours, "flash2", q, k, v, mask)

    expected = _ours("torch", q, k, v, mask).flatten().float()
    return device_us(right_ones(calls, expected))


def rows() -> Iterator[Row]:
    generator = random.Random(0)
    ragged = [min(int(generator.lognormvariate(7.3, 1)) + 1, 16384) for _ in range(64)]
    cases = [
        (
            "full",
            f"batch {batch} cache {cache} heads {heads}/{kv_heads}",
            _times([cache] * batch, cache, heads, kv_heads),
        )
        for batch, cache, heads, kv_heads in SHAPES
    ]
    cases.append(("other", f"batch 64 ragged, {sum(ragged)} keys, heads 32/8", _times(ragged, 16384, 32, 8)))
    cases.append(("other", "batch 16 cache 8192 heads 32/8, 8 tokens", _times([8192] * 16, 8192, 32, 8, 8)))
    for direction, case, us in cases:
        yield Row(direction, case, {name: time for name, time in us.items() if not name.startswith("pages")})
    for _, case, us in cases:
        for page in (16, 256):
            yield Row("paged", case, {"hopper": us[f"pages of {page}"], "contiguous": us["hopper"]})
