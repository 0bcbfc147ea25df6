"""What FlashAttention's interfaces cost beyond `memory_efficient_attention`, and a whole step on a cache."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import fusedops
from fusedops import flash_attn, flash_attn_interface

from . import decode, peers
from .results import Row
from .timing import Call, device_us, host_us

_BASE = "memory_efficient_attention"
_HOST_ALLOWANCE_US = 10
_DOCUMENTS = (2100, 300, 1500, 77, 900, 1800, 415, 1100)
_DIM = 128


def same_calls(device: str, documents: Sequence[int] = _DOCUMENTS) -> Iterator[tuple[str, Call, Call]]:
    """A title, a call through an interface, and the same call of `memory_efficient_attention`."""
    q, k, v = torch.randn(3, 1, sum(documents), 16, _DIM, dtype=torch.bfloat16, device=device)
    packed = fusedops.fmha.BlockDiagonalMask.from_seqlens(documents, device=device).make_causal()
    offsets, longest, rows = packed.q_seqinfo.seqstart, max(documents), (q[0], k[0], v[0])
    attention = functools.partial(fusedops.memory_efficient_attention, q, k, v)
    for name, module in (("FA2", flash_attn), ("FA3", flash_attn_interface)):
        dense = functools.partial(module.flash_attn_func, q, k, v, causal=True)
        yield f"{name}'s, dense", dense, functools.partial(attention, fusedops.LowerTriangularMask())
        lengths = (offsets, offsets, longest, longest)
        varlen = functools.partial(module.flash_attn_varlen_func, *rows, *lengths, causal=True)
        yield f"{name}'s, varlen", varlen, functools.partial(attention, packed)


def rows() -> Iterator[Row]:
    with fusedops.backend("hopper"):
        for title, ours, base in same_calls("cuda"):
            torch.testing.assert_close(torch.as_tensor(ours()).flatten(), torch.as_tensor(base()).flatten())
            yield Row("device", title, device_us({"hopper": ours, _BASE: base}))
        for title, ours, base in same_calls("cuda", (100, 28)):
            us = host_us({"hopper": ours, _BASE: base})
            yield Row("host", title, {"hopper": us["hopper"], f"{_BASE} and 10": us[_BASE] + _HOST_ALLOWANCE_US})


def cache_step(batch: int, cache: int, heads: int, kv_heads: int, device: str) -> dict[str, Any]:
    """The arguments that write each sequence's last token, with rotary embedding."""

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    angles = 9 * randn(cache, _DIM // 2)
    return {
        "q": randn(batch, 1, heads, _DIM),
        **{name: randn(batch, cache, kv_heads, _DIM) for name in ("k_cache", "v_cache")},
        **{name: randn(batch, 1, kv_heads, _DIM) for name in "kv"},
        "rotary_cos": angles.cos(),
        "rotary_sin": angles.sin(),
        "cache_seqlens": torch.full((batch,), cache - 1, dtype=torch.int32, device=device),
    }


def _flash_attention_3(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, **rest: Tensor) -> Tensor:
    options = {"seqused_k": rest.pop("cache_seqlens"), "is_rotary_interleaved": True, "num_splits": 0}
    return peers.flash3_operators().fwd(q, k_cache, v_cache, k, v, softmax_scale=_DIM**-0.5, **options, **rest)[0]


def cache_rows() -> Iterator[Row]:
    for batch, cache, heads, kv_heads in decode.SHAPES:
        step = cache_step(batch, cache, heads, kv_heads, "cuda")
        ours = functools.partial(flash_attn_interface.flash_attn_with_kvcache, **step)
        calls: dict[str, Call] = {"hopper": ours, "FA3": functools.partial(_flash_attention_3, **step)}
        with fusedops.backend("torch"):
            expected = ours().float()
        title = f"batch {batch} cache {cache} heads {heads}/{kv_heads}"
        with fusedops.backend("hopper", "triton"):
            calls = decode.right_ones(calls, expected.flatten())
            measured = [Row("step", title, device_us(calls)), Row("host", title, host_us(calls))]
        yield from measured
