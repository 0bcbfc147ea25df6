"""Attention over lists of 2048 keys against FlashMLA and our causal kernel, and their selection against DeepGEMM."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import fusedops
from fusedops.fmha import LowerTriangularMask

from .latent import flash_mla
from .results import Row
from .serving import check_agreement
from .timing import Call, device_us

COUNT, QUERIES = 2048, 4096
_KEY_DIM, _VALUE_DIM = 576, 512
LATENT = [(128, 8192, False), (128, 32768, False), (128, 131072, False), (64, 32768, False), (64, 32768, True)]
LATENT += [(64, 8192, False), (16, 32768, False)]
"""Heads, keys, and whether neighbouring queries choose alike."""
BACKWARD_RATES = {(8192, False): 250, (32768, True): 250, (32768, False): 180}
"""The backward pass has no peer, and must reach so many TFLOP/s. Random lists on many keys miss L2."""
APART = [(length, 16, 2, 256, 1) for length in (8192, 16384)] + [(8192, 32, 32, 128, 1)]
APART += [(length, 64, 4, 128, 128) for length in (8192, 16384, 32768, 65536, 131072)]
"""Tokens, heads, key heads, head size and block size. Blocks come in a list for each key head."""

_measure = functools.partial(device_us, rounds=2, count=2)


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _lists(queries: int, keys: int, block_size: int = 1, alike: bool = False) -> Tensor:
    """For the last `queries` positions. If `alike`, neighbours share about nine keys in ten, as trained lists do."""
    scores = torch.rand(queries, keys // block_size, device="cuda")
    scores = torch.rand(scores.shape[1], device="cuda") + 0.02 * scores if alike else scores
    own = torch.arange(keys - queries, keys, device="cuda")[:, None] // block_size
    scores.masked_fill_(torch.arange(scores.shape[1], device="cuda") > own, -1)
    chosen = scores.topk(COUNT // block_size, sorted=False).indices
    return chosen.masked_fill(chosen > own, -1).int()


def _backward(attention: Callable[..., Tensor], *inputs: Tensor) -> Call:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attention(*leaves)
    return functools.partial(torch.autograd.grad, out, leaves, torch.randn_like(out), retain_graph=True)


def _latent_rows(heads: int, keys: int, alike: bool) -> Iterator[Row]:
    q, k, indices = _randn(1, QUERIES, heads, _KEY_DIM), _randn(1, keys, 1, _KEY_DIM), _lists(QUERIES, keys, 1, alike)
    ours = functools.partial(fusedops.sparse_attention, v=_VALUE_DIM, indices=indices[None])
    padded = torch.nn.functional.pad(q[0], (0, 0, 0, -heads % 64))
    theirs = functools.partial(flash_mla().sparse_prefill_fwd, padded, k[0], indices[:, None], _KEY_DIM**-0.5, 512)
    check_agreement(ours(q, k)[0], theirs()[0][:, :heads])
    title, pairs = f"{heads} heads, {keys} keys, {'alike' if alike else 'random'}", QUERIES * COUNT * heads
    times = _measure({"auto": lambda: ours(q, k), "FlashMLA": theirs})
    yield Row("latent" if heads >= 64 else "few heads", title, times, 2 * pairs * (_KEY_DIM + _VALUE_DIM))
    if heads >= 64:
        times = _measure({"auto": _backward(ours, q, k)})
        row = Row("latent backward", title, times, 2 * pairs * (3 * _KEY_DIM + 2 * _VALUE_DIM))
        rate = BACKWARD_RATES.get((keys, alike))
        yield row if rate is None else row.against_rate(row.direction, rate)


def _apart_rows(length: int, heads: int, kv_heads: int, dim: int, block_size: int) -> Iterator[Row]:
    q, k, v = _randn(1, length, heads, dim), _randn(1, length, kv_heads, dim), _randn(1, length, kv_heads, dim)
    indices = torch.stack([_lists(length, length, block_size) for _ in range(kv_heads if block_size > 1 else 1)], 1)
    contenders: dict[str, Callable[..., Tensor]] = {
        "auto": functools.partial(fusedops.sparse_attention, indices=indices[None], block_size=block_size, causal=True),
        "causal": functools.partial(fusedops.memory_efficient_attention, attn_bias=LowerTriangularMask()),
    }
    check_agreement(*(attention(q, k, v)[:, :COUNT] for attention in contenders.values()))
    title = f"{length} tokens, {heads}/{kv_heads} heads of {dim}, blocks of {block_size}"
    prefix = "short" if length <= 16384 else "long" if length < 131072 else "longest"
    measure = _measure if prefix == "short" else functools.partial(device_us, rounds=1, count=1)
    yield Row(f"{prefix} forward", title, measure({n: functools.partial(f, q, k, v) for n, f in contenders.items()}))
    calls = {name: _backward(attention, q, k, v) for name, attention in contenders.items()}
    for call in calls.values():
        call()
    yield Row(f"{prefix} backward", title, measure(calls))


def _decoding_row(batch: int = 128, heads: int = 16, keys: int = 8192) -> Row:
    """The peer moves as many bytes as the listed rows have, half of them in and half out."""
    q, k = _randn(batch, 1, heads, _KEY_DIM), _randn(batch, keys, 1, _KEY_DIM)
    indices, half = _lists(batch, keys)[:, None], k.view(-1)[: batch * COUNT * _KEY_DIM // 2]
    ours = functools.partial(fusedops.sparse_attention, q, k, _VALUE_DIM, indices)
    ours()
    return Row("decoding", f"batch {batch}, {heads} heads", device_us({"auto": ours, "copy of the rows": half.clone}))


def _selection_rows(length: int = 32768, heads: int = 32, dim: int = 128) -> Iterator[Row]:
    import deep_gemm

    q, k = (_randn(*shape).to(torch.float8_e4m3fn) for shape in ((length, heads, dim), (length, dim)))
    weights, scales = torch.randn(length, heads, device="cuda"), torch.ones(length, device="cuda")
    ends = torch.arange(1, length + 1, device="cuda").int()
    scores = functools.partial(deep_gemm.fp8_mqa_logits, q, (k, scales), weights, torch.zeros_like(ends), ends)
    is_later = torch.arange(length, device="cuda") >= ends[-64:, None]  # DeepGEMM leaves those unwritten
    last_scores = scores()[-64:].masked_fill(is_later, -torch.inf)
    best = last_scores.topk(COUNT).values.sum(1)
    for name, dtype in (("bf16", torch.bfloat16), ("FP8", q.dtype)):
        ours = functools.partial(
            fusedops.select_keys, q[None].to(dtype), k[None].to(dtype), weights[None], COUNT, causal=True
        )
        torch.testing.assert_close(last_scores.gather(1, ours()[0, -64:].long()).sum(1), best, rtol=1e-4, atol=0)
        times = _measure({"auto": ours, "DeepGEMM and topk": lambda: scores().topk(COUNT, sorted=False)})
        yield Row(f"{name} selection", f"{length} tokens, {heads} heads", times, length * length * heads * dim)


def rows() -> Iterator[Row]:
    yield from itertools.chain.from_iterable(itertools.starmap(_latent_rows, LATENT))
    yield _decoding_row()
    yield from itertools.chain.from_iterable(itertools.starmap(_apart_rows, APART))
    yield from _selection_rows()
