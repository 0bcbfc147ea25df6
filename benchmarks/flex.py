"""`flex_attention` against PyTorch's compiled FlexAttention. Our times include turning the blocks into tiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

import fusedops

from .cases import BF16
from .results import Row
from .timing import Call, device_us, host_us

Mod = Callable[..., Tensor]
_PEER = "PyTorch's Flex"


class Case(NamedTuple):
    name: str
    make: Callable[[Case], tuple[Mod | None, Any]]
    """The score function and the block mask."""
    batch: int = 2
    length: int = 8192
    heads: int = 16
    dim: int = 128
    kv_heads: int = 0
    block: int = 128
    dtype: torch.dtype = BF16
    spread: float = 1
    """Of q and k."""
    has_peer: bool = True
    """Whether PyTorch 2.11 can compile its backward pass on Hopper, with its default options."""

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads else self.heads
        return f"{self.name}, {self.batch}x{self.length}x{heads}x{self.dim}"

    def mask(self, mask_mod: Mod) -> Any:
        return fusedops.create_block_mask(mask_mod, None, None, self.length, self.length, "cuda", self.block)


def causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return q >= k


def _masked(mask_mod: Mod) -> Callable[[Case], tuple[None, Any]]:
    return lambda case: (None, case.mask(mask_mod))


def in_documents(length: int) -> Mod:
    """Cut at the same places in every 8192 tokens."""
    places = torch.arange(length, device="cuda")
    cuts = torch.tensor([700, 1900, 2100, 4500, 5200, 7000], device="cuda")
    ids = torch.bucketize(places % 8192, cuts, right=True) + places // 8192 * 8
    return lambda b, h, q, k: (ids[q] == ids[k]) & (q >= k)


def _documents(case: Case) -> tuple[None, Any]:
    return None, case.mask(in_documents(case.length))


def _random_blocks(case: Case) -> tuple[None, Any]:
    count, size = -(-case.length // case.block), case.block
    chosen = (torch.rand(count, count, device="cuda") < 0.15) | torch.eye(count, dtype=torch.bool, device="cuda")
    return None, case.mask(lambda b, h, q, k: chosen[q // size, k // size])


def _top_blocks(case: Case) -> Tensor:
    count = case.length // case.block
    return torch.rand(case.batch, case.heads, count, count, device="cuda").argsort().int()


def _lists_by_head(case: Case) -> tuple[None, Any]:
    indices = _top_blocks(case)
    counts = torch.full_like(indices[..., 0], indices.shape[-1] // 8)
    return None, pytorch.BlockMask.from_kv_blocks(torch.zeros_like(counts), indices, counts, indices, case.block)


def _relative_bias(case: Case, learned: bool = False) -> tuple[Mod, Any]:
    table = torch.randn(case.heads, 257, device="cuda", requires_grad=learned)
    return lambda s, b, h, q, k: s + table[h, (k - q).clamp(-128, 128) + 128], case.mask(causal)


def _scored(score_mod: Mod) -> Callable[[Case], tuple[Mod, Any]]:
    return lambda case: (score_mod, case.mask(causal))


_CAUSAL = _masked(causal)
_WINDOW = _masked(lambda b, h, q, k: (q >= k) & ((q - k < 1024) | (k < 4)))
MASKS = [
    Case("causal", _CAUSAL),
    Case("prefix", _masked(lambda b, h, q, k: (q >= k) | (k < 2000))),
    Case("documents", _documents),
    Case("window and sinks", _WINDOW),
    Case(
        "neighbours", _masked(lambda b, h, q, k: ((q // 128 - k // 128).abs() <= 8) & ((q % 128 - k % 128).abs() <= 8))
    ),
    Case("random blocks", _random_blocks),
]
RELATIVE_BIAS = Case("relative bias", _relative_bias)
MORE = [
    Case("documents", _documents, 1, 81920),
    Case("frames of 1560", _masked(lambda b, h, q, k: q // 1560 >= k // 1560), 1, 20280, 12),
    Case("window and sinks", _WINDOW, 3, 5003, 32, kv_heads=8, dtype=torch.float16),
    Case("documents, sharp", _documents, spread=3),
    Case("documents", _documents, 8, 2048),
    Case("dilated", _masked(lambda b, h, q, k: ((q - k).abs() < 1024) & ((q - k) % 2 == 0))),
    Case("causal", _CAUSAL, dim=64),
    Case("random blocks", _random_blocks, dim=64),
    Case("documents", _documents, heads=8, dim=256),
    Case("random blocks of 64", _random_blocks, block=64, has_peer=False),
    Case("lists by head, of 64", _lists_by_head, 1, 32768, block=64, has_peer=False),
    Case("ALiBi", _scored(lambda s, b, h, q, k: s + torch.exp2(-(h + 1) / 2) * (k - q))),
    Case("softcap", _scored(lambda s, b, h, q, k: 30 * torch.tanh(s / 30))),
    Case("learned relative bias", functools.partial(_relative_bias, learned=True), 1, 4096, has_peer=False),
]


def attend(*arguments: Any, **options: Any) -> Tensor:
    with fusedops.backend("hopper"):
        return fusedops.flex_attention(*arguments, **options)  # type: ignore[no-any-return]


def _built_in(q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Tensor:
    return fusedops.scaled_dot_product_attention(q, k, v, is_causal=True)


def _compiled(case: Case) -> Callable[..., Any]:
    """A second shape would be compiled as dynamic."""
    torch.compiler.reset()
    return torch.compile(pytorch.flex_attention)


def passes(case: Case, contenders: dict[str, Callable[..., Tensor]]) -> tuple[dict[str, Call], dict[str, Call]]:
    """The forward and the backward call of each, once their results have been seen to agree."""
    torch.manual_seed(0)
    score_mod, mask = case.make(case)
    heads = (case.heads, *(case.kv_heads or case.heads,) * 2, case.heads)
    q, k, v, d_out = (torch.randn(case.batch, n, case.length, case.dim, device="cuda", dtype=case.dtype) for n in heads)
    leaves = [x.requires_grad_() for x in (q * case.spread, k * case.spread, v)]
    forward: dict[str, Call] = {}
    backward: dict[str, Call] = {}
    results = []
    for name, attention in contenders.items():
        forward[name] = run = functools.partial(attention, *leaves, score_mod, mask, enable_gqa=True)
        out = run()
        backward[name] = back = functools.partial(torch.autograd.grad, out, leaves, d_out, retain_graph=True)
        results.append([out.detach(), *back()])
        for got, first in zip(results[-1], results[0], strict=True):
            assert (got.float() - first).norm() < 0.02 * first.float().norm(), f"{name} differs on {case}"
    return forward, backward


def case_rows(case: Case, direction: str = "") -> Iterator[Row]:
    both = passes(case, {"hopper": attend, _PEER: _compiled(case)} if case.has_peer else {"hopper": attend})
    for way, calls in zip(("forward", "backward"), both, strict=True):
        yield Row(direction or way, f"{case}, {way}" if direction else str(case), device_us(calls))


def rows() -> Iterator[Row]:
    for case in MASKS:
        yield from case_rows(case)
    yield from case_rows(RELATIVE_BIAS, "score")
    yield from built_in_rows()


def built_in_rows() -> Iterator[Row]:
    for case in (MASKS[0], MASKS[0]._replace(dim=64)):
        both = passes(case, {"hopper": attend, "our causal mask": _built_in})
        for way, calls in zip(("forward", "backward"), both, strict=True):
            yield Row("built-in", f"{case}, {way}", device_us(calls))


def more_rows() -> Iterator[Row]:
    for case in MORE:
        yield from case_rows(case)


def building_rows() -> Iterator[Row]:
    for name, mask_mod in (("causal", causal), ("documents", in_documents(65536))):
        torch.compiler.reset()
        makers: dict[str, Any] = {"hopper": fusedops.create_block_mask, _PEER: torch.compile(pytorch.create_block_mask)}
        calls = {
            who: functools.partial(make, mask_mod, None, None, 65536, 65536, "cuda") for who, make in makers.items()
        }
        ours, theirs = (call() for call in calls.values())
        assert torch.equal(ours.to_dense(), theirs.to_dense())
        yield Row("create", f"{name}, 65536 tokens", device_us(calls))

    case = Case("", _lists_by_head, 1, 32768, block=64)
    indices = _top_blocks(case)
    counts = torch.full_like(indices[..., 0], 64)
    top, lengths = indices[..., :64].long(), (case.length, case.length)
    from_lists: dict[str, Call] = {
        "hopper": lambda: fusedops.flex.block_mask_from_lists(top, seq_lengths=lengths, BLOCK_SIZE=64),
        _PEER: lambda: pytorch.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=64),
    }
    yield Row("lists", "16 heads, 32768 tokens, on the device", device_us(from_lists))
    yield Row("lists", "16 heads, 32768 tokens, on the host", host_us(from_lists, 5, 10))

    small = Case("documents", _documents, 1, 512, 4, 64)
    forward, _ = passes(small, {"hopper": attend, _PEER: _compiled(small)})
    yield Row("host", f"{small}, forward", host_us(forward))
