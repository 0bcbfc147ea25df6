"""Calls drawn at random, which find the speed cliffs that no table lists. Each is checked against its peer."""

from __future__ import annotations

import functools
import math
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

import fusedops
from fusedops import flash_attn_interface

from . import peers, serving
from .cases import BF16
from .results import Row
from .timing import Call, device_us

COUNT = 60
_HEADS = [(8, 8), (12, 12), (16, 16), (32, 32), (32, 8), (28, 4), (64, 8), (16, 2), (8, 1), (4, 4), (2, 2), (40, 8)]
_SIZES = [64, 64, 128, 128, 128, 128, 256, 96, 80, 192, 32]
_MOST_ELEMENTS = 3e8
_COMPILING_PROCESSES = min(os.cpu_count() or 1, 8)
_WITH_DROPOUT = " with dropout"
"""Each contender draws its own pattern, so such a row's results are not compared."""

Drawn = tuple[str, dict[str, tuple[Call, Call]]]
"""A title, and for each pass our call and the peer's."""


def _log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=BF16)


def _band(rng: random.Random) -> tuple[bool, tuple[int, int]]:
    """Whether it is causal, and the window."""
    return rng.choice(
        [(False, (-1, -1)), (True, (-1, -1)), (True, (-1, -1)), (True, (rng.choice([127, 1023, 4095]), 0))]
    )


def _both_passes(attend: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> tuple[Call, Call]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves)
    return lambda: attend(*inputs), lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True)


def _paired(ours: tuple[Call, Call], theirs: tuple[Call, Call]) -> dict[str, tuple[Call, Call]]:
    return {"forward": (ours[0], theirs[0]), "backward": (ours[1], theirs[1])}


def _against_flash3(
    function: Callable[..., Tensor], inputs: list[Tensor], causal: bool, window: tuple[int, int], **lengths: Any
) -> dict[str, tuple[Call, Call]]:
    grad, operators = _randn(*inputs[0].shape), peers.flash3_operators()
    attend = functools.partial(function, causal=causal, window_size=window, **lengths)
    forward, backward = _both_passes(attend, inputs, grad)
    options = {"is_causal": causal, "window_size_left": window[0], "window_size_right": window[1], **lengths}
    options["softmax_scale"] = inputs[0].shape[-1] ** -0.5
    out, lse, *_ = operators.fwd(*inputs, **options)
    grads = tuple(torch.empty_like(x) for x in inputs)

    def their_backward() -> tuple[Tensor, ...]:
        operators.bwd(grad, *inputs, out, lse, *grads, **options)
        return grads

    return {"forward": (forward, lambda: operators.fwd(*inputs, **options)[0]), "backward": (backward, their_backward)}


def _dense(rng: random.Random) -> Drawn:
    while True:
        (heads, kv_heads), size, (causal, window) = rng.choice(_HEADS), rng.choice(_SIZES), _band(rng)
        batch, keys = _log_uniform(rng, 1, 256), _log_uniform(rng, 16, 131072)
        queries = rng.choice([keys, keys, _log_uniform(rng, 1, keys if causal else 32768)])
        flops = 4 * batch * heads * max(queries, 32) * keys * size
        if 2e9 < flops < 3e12 and batch * max(queries, keys) * heads * size < _MOST_ELEMENTS:
            break
    spread = rng.choice([1, 2])
    inputs = [spread * _randn(batch, queries, heads, size), *(_randn(batch, keys, kv_heads, size) for _ in "kv")]
    title = f"{batch}x{queries}:{keys}x{heads}/{kv_heads}x{size} causal={causal} window={window[0]} spread={spread}"
    return title, _against_flash3(flash_attn_interface.flash_attn_func, inputs, causal, window)


def _packed(rng: random.Random) -> Drawn:
    while True:
        (heads, kv_heads), size, (causal, window) = rng.choice(_HEADS), rng.choice(_SIZES), _band(rng)
        median, skew = _log_uniform(rng, 8, 8192), rng.choice([0.2, 1.0, 2.0])
        documents = _log_uniform(rng, 2, 2000)
        keys = [min(65536, 1 + int(rng.lognormvariate(math.log(median), skew))) for _ in range(documents)]
        most = rng.choice([65536, 65536, 65536, 64])
        queries = [min(n, most) for n in keys]
        flops = 4 * heads * size * sum(m * n for m, n in zip(queries, keys, strict=True))
        if 2e9 < flops < 3e12 and sum(keys) * heads * size < _MOST_ELEMENTS:
            break
    inputs = [_randn(sum(queries), heads, size), *(_randn(sum(keys), kv_heads, size) for _ in "kv")]
    lengths = {"cu_seqlens_q": serving.offsets(queries), "cu_seqlens_k": serving.offsets(keys)}
    longest = {"max_seqlen_q": max(queries), "max_seqlen_k": max(keys)}
    title = f"{documents} documents, {sum(queries)}:{sum(keys)} rows, longest {max(keys)}, "
    title += f"{heads}/{kv_heads}x{size} causal={causal} window={window[0]}"
    function = flash_attn_interface.flash_attn_varlen_func
    return title, _against_flash3(function, inputs, causal, window, **lengths, **longest)


def draw_step(rng: random.Random) -> tuple[str, serving.Step]:
    """Some sequences decode or check drafts, and some read a chunk of their prompt."""
    while True:
        (heads, kv_heads), size = rng.choice(_HEADS), rng.choice([64, 128, 128, 128, 256])
        page, mean, tokens = (
            rng.choice([1, 16, 16, 64, 256]),
            _log_uniform(rng, 200, 65536),
            rng.choice([1, 1, 1, 4, 24]),
        )
        steps = _log_uniform(rng, 1, 257) - 1
        lengths = [(tokens, tokens + rng.randint(mean // 4, mean * 7 // 4)) for _ in range(steps)]
        chunks = [_log_uniform(rng, 20, 4096) for _ in range(rng.choice([0, 1, 1, 3]))]
        lengths += [(n, n + rng.choice([0, _log_uniform(rng, 100, 65536)])) for n in chunks]
        elements = sum(n for _, n in lengths) * kv_heads * size
        if 2e6 < elements < 5e8 and 4 * heads * size * sum(m * n for m, n in lengths) < 3e12:
            break
    window = rng.choice([-1, -1, -1, 1023])
    title = (
        f"{steps} steps of {tokens} on {mean} + chunks {chunks}, {heads}/{kv_heads}x{size} page={page} window={window}"
    )
    return title, serving.Step(lengths, heads, kv_heads, size, page, window)


def _cache(rng: random.Random) -> Drawn:
    title, step = draw_step(rng)
    arguments = step.arguments()
    return title, {"forward": (serving.ours(arguments), serving.flash3(arguments))}


def _model_mask(kind: str, batch: int, heads: int, queries: int, keys: int) -> Tensor:
    ends = torch.randint(keys // 2, keys + 1, (batch, 1, 1, 1), device="cuda")
    visible = torch.arange(keys, device="cuda") < ends
    if kind == "padding":
        return visible
    if kind == "additive padding":
        return torch.zeros_like(visible, dtype=BF16).masked_fill(~visible, torch.finfo(BF16).min)
    if kind == "padded causal":
        return visible & visible.new_ones(queries, keys).tril(max(keys - queries, 0))
    return _randn(1, heads if heads * queries * keys < 5e8 else 1, queries, keys)


def _masked(rng: random.Random) -> Drawn:
    """PyTorch's signature, with the masks that model code passes to it."""
    while True:
        heads, size = rng.choice([4, 8, 12, 16, 32]), rng.choice([64, 64, 128, 128, 32, 256])
        batch, keys = _log_uniform(rng, 1, 256), 8 * _log_uniform(rng, 4, 4096)
        queries = rng.choice([keys, keys, 1, 8 * _log_uniform(rng, 1, 1024)])
        flops = 4 * batch * heads * max(queries, 32) * keys * size
        elements = batch * max(max(queries, keys) * heads * size, queries * keys)
        if 2e9 < flops < 1e12 and elements < _MOST_ELEMENTS:
            break
    kind = rng.choice(["padding", "additive padding", "padded causal", "bias by head"])
    mask = _model_mask(kind, batch, heads, queries, keys)
    *inputs, grad = (_randn(batch, n, heads, size).transpose(1, 2) for n in (queries, keys, keys, queries))
    ours, theirs = (
        _both_passes(functools.partial(attend, attn_mask=mask), inputs, grad)
        for attend in (fusedops.scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    title = f"{batch}x{queries}:{keys}x{heads}x{size} {kind}"
    return title, _paired(ours, theirs)


def _heads_first(rng: random.Random, sizes: Sequence[tuple[int, int]]) -> tuple[str, list[Tensor], Tensor]:
    """Self-attention in either 16-bit dtype. Returns a title, the inputs and the output's gradient."""
    while True:
        (heads, kv_heads), (size, value_size) = rng.choice(_HEADS), rng.choice(sizes)
        batch, length = _log_uniform(rng, 1, 256), _log_uniform(rng, 128, 32768)
        if 2e9 < 4 * batch * heads * length**2 * size < 1e12 and batch * length * heads * size < _MOST_ELEMENTS:
            break
    dtype = rng.choice([torch.float16, BF16])
    shapes = ((heads, size), (kv_heads, size), (kv_heads, value_size), (heads, value_size))
    *inputs, grad = (_randn(batch, length, *shape).to(dtype).transpose(1, 2) for shape in shapes)
    return f"{batch}x{length}x{heads}/{kv_heads}x{size}/{value_size} {str(dtype).removeprefix('torch.')}", inputs, grad


def _features(rng: random.Random) -> Drawn:
    title, inputs, grad = _heads_first(rng, [*((size, size) for size in _SIZES), (192, 128), (96, 64), (64, 128)])
    causal, dropout = rng.choice([False, True]), rng.choice([0.0, 0.125])
    ours, theirs = (
        _both_passes(functools.partial(attend, dropout_p=dropout, is_causal=causal, enable_gqa=True), inputs, grad)
        for attend in (fusedops.scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    return f"{title} causal={causal}{_WITH_DROPOUT if dropout else ''}", _paired(ours, theirs)


def _flex(rng: random.Random) -> Drawn:
    title, inputs, grad = _heads_first(rng, [(64, 64), (128, 128)])
    length, device = inputs[0].shape[2], inputs[0].device
    span = torch.tensor(_log_uniform(rng, 16, length), device=device)
    document = (torch.rand(length, device=device) * span < 1).cumsum(0)
    patterns = {
        "window": lambda b, h, q, k: (q >= k) & (q - k < span),
        "prefix": lambda b, h, q, k: (q >= k) | (k < span),
        "documents": lambda b, h, q, k: (q >= k) & (document[q] == document[k]),
    }
    pattern, softcap = rng.choice(list(patterns)), rng.choice([False, True])
    options: dict[str, Any] = {
        "score_mod": (lambda score, *_: 30 * torch.tanh(score / 30)) if softcap else None,
        "block_mask": fusedops.create_block_mask(patterns[pattern], None, None, length, length, device),
        "enable_gqa": True,
    }
    torch.compiler.reset()  # each row compiles anew, and so never meets the limit on recompiles
    ours, theirs = (
        _both_passes(functools.partial(attend, **options), inputs, grad)
        for attend in (fusedops.flex_attention, torch.compile(flex_attention, dynamic=False))
    )
    return f"{title} {pattern} of {int(span)} softcap={softcap}", _paired(ours, theirs)


FAMILIES = {
    "dense": _dense,
    "packed": _packed,
    "cache": _cache,
    "masked": _masked,
    "features": _features,
    "flex": _flex,
}
_PEERS = {"masked": "sdpa", "features": "sdpa", "flex": "compiled Flex"}


def draw(family: str, seed: int, index: int) -> Drawn:
    """The borrowed FlashAttention-3 is the peer, so dispatch may not pick it."""
    os.environ["FUSEDOPS_DISABLE"] = "flash3"
    torch.manual_seed(index)
    return FAMILIES[family](random.Random(f"{seed} {family} {index}"))


def _compile(family: str, seed: int, index: int) -> None:
    for ours, _ in draw(family, seed, index)[1].values():
        ours()
    torch.cuda.empty_cache()


def rows(family: str, seed: int) -> Iterator[Row]:
    with ProcessPoolExecutor(_COMPILING_PROCESSES, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(functools.partial(_compile, family, seed), range(COUNT)))
    peer = _PEERS.get(family, "FA3")
    for index in range(COUNT):
        title, passes = draw(family, seed, index)
        for direction, (ours, theirs) in passes.items():
            results = ours(), theirs()
            if not title.endswith(_WITH_DROPOUT):
                serving.check_agreement(*results)
            del results  # the timed calls then find this memory, and none waits for the driver
            yield Row(direction, title, device_us({"auto": ours, peer: theirs}, rounds=3, count=2))
