"""The steps of a serving engine: prompts and decoding in one causal batch, on pages in random order."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fusedops
from fusedops import flash_attn_interface, flex

from . import peers
from .cases import BF16
from .results import Row
from .timing import Call, device_us

Lengths = list[tuple[int, int]]
"""The queries and the keys of each sequence."""


def offsets(lengths: Sequence[int], device: str = "cuda") -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def check_agreement(*results: Any, tolerance: float = 0.02) -> None:
    """Takes our result and the peer's. Each is a tensor, or a tuple of them."""
    for mine, other in zip(*(x if isinstance(x, tuple) else (x,) for x in results), strict=True):
        error = (mine.float() - other.float()).norm() / other.float().norm()
        assert error <= tolerance, f"fusedops disagrees with its peer by {error:.2g}"


class Step(NamedTuple):
    lengths: Lengths
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page: int = 16
    window: int = -1
    spread: float = 1
    """Of the queries. A larger one makes the weights sharper."""

    def arguments(self, device: str = "cuda") -> dict[str, Any]:
        """For FlashAttention-3's `flash_attn_with_kvcache`."""
        queries, keys = zip(*self.lengths, strict=True)
        counts = [-(-length // self.page) for length in keys]
        pages = torch.randperm(sum(counts), device=device).int().split(counts)
        pool = (sum(counts), self.page, self.kv_heads, self.dim)
        return {
            "q": self.spread * torch.randn(sum(queries), self.heads, self.dim, dtype=BF16, device=device),
            "k_cache": torch.randn(pool, dtype=BF16, device=device),
            "v_cache": torch.randn(pool, dtype=BF16, device=device),
            "cache_seqlens": torch.tensor(keys, dtype=torch.int32, device=device),
            "page_table": torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True),
            "cu_seqlens_q": offsets(queries, device),
            "max_seqlen_q": max(queries),
            "causal": True,
            "window_size": (self.window, -1 if self.window < 0 else 0),
        }


def ours(arguments: dict[str, Any]) -> Call:
    return functools.partial(flash_attn_interface.flash_attn_with_kvcache, **arguments)


def flash3(arguments: dict[str, Any]) -> Call:
    """With `num_splits=0`, as its own `flash_attn_with_kvcache` passes, it chooses its splits."""
    q, k, v = (arguments[name] for name in ("q", "k_cache", "v_cache"))
    options = {name: arguments[name] for name in ("page_table", "cu_seqlens_q", "max_seqlen_q")}
    options |= {"seqused_k": arguments["cache_seqlens"], "is_causal": True, "softmax_scale": q.shape[-1] ** -0.5}
    options["window_size_left"], options["window_size_right"] = arguments["window_size"]
    forward = peers.flash3_operators().fwd
    return lambda: forward(q, k, v, num_splits=0, **options)[0]


def decodes(count: int, mean: int, tokens: int = 1) -> Lengths:
    generator = random.Random(count * mean)
    return [(tokens, generator.randint(mean // 4, mean * 7 // 4)) for _ in range(count)]


_DECODES = decodes(96, 4096)
_MIXED = [(2048, 2048), *_DECODES]
STEPS = {
    "96 decodes of 4k": Step(_DECODES),
    "96 decodes of 4k, pages of 1": Step(_DECODES, page=1),
    "a prompt of 2048 and 96 decodes of 4k": Step(_MIXED),
    "the same, pages of 1": Step(_MIXED, page=1),
    "the same, heads 64/8x64": Step(_MIXED, heads=64, dim=64),
    "the same, heads 16/1x128, pages of 64": Step(_MIXED, heads=16, kv_heads=1, page=64),
    "a chunk of 512 on 16k and 200 decodes of 2k": Step([(512, 16384), *decodes(200, 2048)]),
    "a chunk of 2048 on 8k and 128 decodes of 2k": Step([(2048, 8192), *decodes(128, 2048)]),
    "a chunk of 100 on 600 and 7 decodes of 64k": Step([(100, 600), *decodes(7, 65536)]),
    "a chunk of 64 on 64k": Step([(64, 65536)]),
    "4 drafts of 32 on 16k": Step([(32, 16384)] * 4),
    "4 prompts of 2048": Step([(2048, 2048)] * 4),
}
_HARDER_STEPS = {
    "10 prompts of 2048 and 960 decodes of 4k": Step([(2048, 2048)] * 10 + decodes(960, 4096)),
    "a sharp chunk of 2048 on 8k and 128 decodes": Step([(2048, 8192), *decodes(128, 2048)], spread=4),
    "a decode of 256k and 255 of 256": Step([(1, 262144), *decodes(255, 256)]),
}


def _against_flash3(direction: str, steps: dict[str, Step]) -> Iterator[Row]:
    for title, step in steps.items():
        arguments = step.arguments()
        calls = {"auto": ours(arguments), "FA3": flash3(arguments)}
        check_agreement(*(call() for call in calls.values()))
        yield Row(direction, title, device_us(calls))


def rows() -> Iterator[Row]:
    yield from _against_flash3("step", STEPS)
    yield from _against_flash3("harder", _HARDER_STEPS)


def in_fp8(arguments: dict[str, Any]) -> dict[str, Any]:
    """With a scale for each sequence and head, whose values are all alike."""
    scale = arguments["q"].new_full((len(arguments["cache_seqlens"]), arguments["k_cache"].shape[2]), 2**-6).float()
    codes = {name: (arguments[name] * 2**6).to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
    return arguments | codes | {"k_descale": scale, "v_descale": scale}


def _fp8_rows() -> Iterator[Row]:
    titles = list(STEPS)
    for direction, chosen in (("FP8 decoding", titles[:2]), ("FP8 mixed", [titles[2], *titles[6:9]])):
        for title in chosen:
            arguments = STEPS[title].arguments()
            calls = {"auto": ours(in_fp8(arguments)), "16 bits": ours(arguments)}
            check_agreement(*(call() for call in calls.values()), tolerance=0.06)
            yield Row(direction, title, device_us(calls))


def _page_rows() -> Iterator[Row]:
    """Prompts on pages, against the forward kernel on the same keys in one run."""
    for (queries, keys, count), page in itertools.product([(2048, 2048, 4), (2048, 8192, 1)], (1, 16)):
        arguments = Step([(queries, keys)] * count, page=page).arguments()
        q = arguments["q"].unflatten(0, (count, queries))
        k, v = (arguments[name][arguments["page_table"]].flatten(1, 2) for name in ("k_cache", "v_cache"))
        contiguous = functools.partial(flash_attn_interface.flash_attn_func, q, k, v, causal=True)
        calls: dict[str, Call] = {"auto": ours(arguments), "contiguous": contiguous}
        check_agreement(torch.as_tensor(calls["auto"]()).view(q.shape), contiguous())
        yield Row("pages", f"{count} x {queries} queries on {keys} keys, pages of {page}", device_us(calls))


def _masked_rows() -> Iterator[Row]:
    """Every key stays visible, so that each call reads as much as the plain one."""
    for batch, tokens, keys, heads, kv_heads, dim in [(8, 1, 16384, 32, 8, 128), (38, 4, 9160, 8, 4, 64)]:
        q = torch.randn(batch, heads, tokens, dim, dtype=BF16, device="cuda")
        k, v = torch.randn(2, batch, kv_heads, keys, dim, dtype=BF16, device="cuda")
        sdpa = functools.partial(fusedops.scaled_dot_product_attention, q, k, v, enable_gqa=True)
        flexible = functools.partial(flex.flex_attention, q, k, v, enable_gqa=True)
        ends = torch.full((batch,), keys, device="cuda")
        blocks = flex.create_block_mask(_before(ends), batch, None, tokens, keys, device="cuda")
        calls = {
            "a boolean mask": functools.partial(sdpa, torch.ones(batch, 1, 1, keys, dtype=torch.bool, device="cuda")),
            "a bias by head": functools.partial(sdpa, q.new_empty(batch, heads, tokens, keys).normal_()),
            "a score function": functools.partial(flexible, lambda score, *_: 20 * (score / 20).tanh()),
            "a block mask": functools.partial(flexible, block_mask=blocks),
        }
        for name, call in calls.items():
            ours_result = call()
            with fusedops.backend("torch"):
                check_agreement(ours_result, call())
            title = f"{name}, {batch}x{tokens}:{keys}x{heads}/{kv_heads}x{dim}"
            yield Row("masked", title, device_us({"auto": call, "plain": sdpa}))


def _before(ends: Tensor) -> Callable[..., Tensor]:
    return lambda batch, head, query, key: key < ends[batch]


@contextlib.contextmanager
def _deterministic_mode() -> Iterator[None]:
    """PyTorch would also fill every new tensor in that mode."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.utils.deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]
        torch.use_deterministic_algorithms(False)


def _deterministic_rows() -> Iterator[Row]:
    for title, step in STEPS.items():
        usual = ours(step.arguments())
        invariant = _deterministic_mode()(usual)
        check_agreement(invariant(), usual())
        yield Row("deterministic", title, device_us({"auto": invariant, "usual mode": usual}))


def more_rows() -> Iterator[Row]:
    """Each feature against our own call without it."""
    return itertools.chain(_fp8_rows(), _page_rows(), _masked_rows(), _deterministic_rows())
