"""Many queries on pages whose keys start anywhere, because of left padding or a window."""

import random

import pytest
import torch

from fusedops import flash_attn as fa2
from fusedops._attention.adapters import GatherPages
from tests.support import flash_attn as reference
from tests.support.attention import FP16, assert_close_to_plain


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("page, alibi", [(16, False), (192, False), (16, True)])
def test_keys_before_the_start_are_never_seen(target, monkeypatch, page, alibi, seed):
    if target.backend != "hopper" and seed:
        pytest.skip("one seed is enough where no copy is clipped")
    monkeypatch.delattr(GatherPages, "inputs")
    draw, pages = random.Random(seed), 384 // page
    q_len, window = draw.choice([17, 70, 200]), draw.choice([-1, 0, 5, 150])
    causal = alibi or draw.random() < 0.5
    ends = [384, draw.randint(1, 384), draw.randint(16, 384), 0]
    starts = [draw.randint(0, 300), draw.randint(0, ends[1]), ends[2] - draw.randint(1, 9), 0]

    q, k, v = target.inputs(4, q_len, 384, 2, 64, FP16, kv_heads=1)
    order = torch.randperm(4 * pages, device=q.device)
    table, caches = order.int().view(4, pages), [x.clone() for x in (k, v)]
    for b, (start, end) in enumerate(zip(starts, ends, strict=True)):
        first_seen = start if window < 0 else max(start, end - q_len - window)
        table[b, : first_seen // page] = -1
        for cache in caches:
            cache[b, :first_seen] = cache[b, end:] = torch.nan
    caches = [x.view(-1, page, 1, 64)[order.argsort()] for x in caches]
    slopes = torch.rand(2, device=q.device) / 8 if alibi else None
    options = {"causal": causal, "window_size": (window, -1)}
    lengths, padding = torch.tensor([ends, starts], device=q.device).int()
    out = fa2.flash_attn_with_kvcache(
        q, *caches, cache_seqlens=lengths, cache_leftpad=padding, block_table=table, alibi_slopes=slopes, **options
    )

    for b, (start, end) in enumerate(zip(starts, ends, strict=True)):
        inputs = (q[b], k[b, start:end], v[b, start:end])
        exact, plain = (
            reference.one_sequence(*(x.to(dtype) for x in inputs), slopes=slopes, **options)[0]
            for dtype in (torch.float64, FP16)
        )
        assert_close_to_plain(f"sequence {b}", out[b], exact, plain, 2)
