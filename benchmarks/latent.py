"""Latent attention against FlashMLA on pages, and against FlashAttention-3's `qv` on a padded cache."""

from __future__ import annotations

import functools
import importlib.util
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fusedops
from fusedops.fmha import attn_bias as masks

from . import peers
from .cases import BF16
from .results import Row
from .serving import check_agreement
from .timing import Call, device_us

_KEY_DIM, _VALUE_DIM, _PAGE = 576, 512, 64
_SCALE = _KEY_DIM**-0.5


@functools.cache
def flash_mla() -> Any:
    """SGLang's `sglang-kernel` package has a build of it."""
    package = importlib.util.find_spec("sgl_kernel")
    if package is None or not package.submodule_search_locations:
        raise ModuleNotFoundError("this suite needs FlashMLA: pip install --no-deps sglang-kernel")
    torch.ops.load_library(Path(package.submodule_search_locations[0], "flashmla_ops.abi3.so"))
    return torch.ops.sgl_kernel


def _ours(q: Tensor, cache: Tensor, mask: Any) -> Call:
    rows = cache.view(1, -1, 1, _KEY_DIM)
    attend = functools.partial(
        fusedops.memory_efficient_attention, q.flatten(0, 1)[None], rows, rows[..., :_VALUE_DIM], mask
    )
    return lambda: attend().view(*q.shape[:3], _VALUE_DIM)


def calls_for(
    lengths: Sequence[int], heads: int, tokens: int, paged: bool = True, spread: float = 1
) -> dict[str, Call]:
    """FlashMLA gets its plan from an earlier call, as in an engine. Ours plans inside the time."""
    batch, padding = len(lengths), -(-max(lengths) // _PAGE) * _PAGE
    q = torch.randn(batch, tokens, heads, _KEY_DIM, dtype=BF16, device="cuda") * spread
    cache = torch.randn(batch, padding, 1, _KEY_DIM, dtype=BF16, device="cuda")
    used = torch.tensor(lengths, dtype=torch.int32, device="cuda")
    mask = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([tokens] * batch, padding, list(lengths))
    calls: dict[str, Call] = {}
    if paged:
        table = torch.randperm(batch * padding // _PAGE, device="cuda").int().view(batch, -1)
        on_pages = mask.make_paged(table, _PAGE, masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask)
        pages = cache.view(-1, _PAGE, 1, _KEY_DIM)
        peer = functools.partial(flash_mla().dense_decode_fwd, q, pages, _VALUE_DIM, used, table, _SCALE, True)
        plan = peer(None, None)[2:]
        calls = {"auto": _ours(q, cache, on_pages), "FlashMLA": lambda: peer(*plan)[0]}
    else:
        (qv, rotary_q), (v, rotary_k) = (x.split([_VALUE_DIM, _KEY_DIM - _VALUE_DIM], -1) for x in (q, cache))
        options = {"q_v": qv, "seqused_k": used, "softmax_scale": _SCALE, "is_causal": True, "num_splits": 0}
        forward = peers.flash3_operators().fwd
        calls = {"auto": _ours(q, cache, mask), "FA3": lambda: forward(rotary_q, rotary_k, v, **options)[0]}
    check_agreement(*(call() for call in calls.values()))
    return calls


def row(direction: str, lengths: Sequence[int], heads: int, tokens: int, paged: bool = True, spread: float = 1) -> Row:
    calls, batch, keys = calls_for(lengths, heads, tokens, paged, spread), len(lengths), sum(lengths)
    size = f"cache {lengths[0]}" if min(lengths) == max(lengths) else f"ragged, {keys} keys"
    name = f"batch {batch} {size}, {heads} heads x {tokens}{', paged' * paged}{', sharp' * (spread > 1)}"
    return Row(direction, name, device_us(calls), 2 * keys * heads * tokens * (_KEY_DIM + _VALUE_DIM))


def rows() -> Iterator[Row]:
    for heads, tokens, paged in [(16, 1, True), (128, 1, True), (128, 2, True), (16, 1, False), (128, 2, False)]:
        yield row("forward", [6000] * 96, heads, tokens, paged)
    yield row("forward", [8192], 16, 512, paged=False)
    generator = random.Random(0)
    ragged = [min(int(generator.lognormvariate(8, 1)) + 4, 32768) for _ in range(100)]
    yield row("other", ragged, 16, 1)
    yield row("other", ragged, 128, 2)
    yield row("other", [327680] * 16, 16, 1)
    yield row("other", [32768], 16, 1)
    yield row("other", [8192] * 64, 32, 4)
    yield row("other", [8192] * 64, 128, 2, spread=9)
    yield row("other", [4096] * 2, 128, 2048, paged=False)
