"""Latent attention: keys of 576 channels, whose first 512 are the values."""

import pytest
import torch

import fusedops
from fusedops import flash_attn_interface as fa3
from fusedops.fmha import attn_bias as masks
from tests.support.attention import BF16, FP16, assert_close_to_plain, dense_bias, plain_attention
from tests.support.flex import ON_GPU, OWN_KERNELS, TORCH, TRITON
from tests.support.masks import Padded, paged

every_target = pytest.mark.parametrize("target", [TORCH, TRITON, OWN_KERNELS])


def check(target, q, cache, mask=None, **options):
    """What no query sees is NaN."""
    bias = dense_bias(mask, q, cache)
    poisoned = cache if bias is None else cache.masked_fill((bias == -torch.inf).all(0)[:, None, None], torch.nan)
    with fusedops.backend(target.backend):
        out, lse = fusedops.memory_efficient_attention_partial(q, poisoned, poisoned[..., :512], mask, **options)
    exact, plain = (
        plain_attention(q.to(dtype), cache.to(dtype), cache[..., :512].to(dtype), bias, **options)
        for dtype in (torch.float64, q.dtype)
    )
    assert_close_to_plain("out", out, exact[0], plain[0], 2)
    torch.testing.assert_close(lse.double(), exact[1], atol=2e-4, rtol=2e-5)


def sizes(*cases):
    """The first two without a GPU."""
    return pytest.mark.parametrize("tokens, heads", cases if ON_GPU else cases[:2])


@every_target
@sizes((1, 16), (3, 24), (2, 128), (4, 128), (1, 1), (16, 5))
def test_a_padded_cache(target, tokens, heads):
    lengths = [1500 if ON_GPU else 330, 4, 0, 64, 129]
    mask = Padded.from_seqlens([tokens, min(tokens, 4), 1, 0, tokens], lengths[0], lengths)
    q = target.randn(1, int(mask.q_seqinfo.seqstart[-1]), heads, 576)
    check(target, q, target.randn(1, 5 * lengths[0], 1, 576), mask, scale=0.1)


@every_target
@pytest.mark.parametrize("page", [64, 3, *[1, 8, 16, 256, 48] * ON_GPU])
def test_a_paged_cache(target, page):
    mask, rows = paged([2, 1, 2], [1700 if ON_GPU else 200, 17, 128], page, target.device)
    check(target, target.randn(1, 5, 16, 576, dtype=FP16), target.randn(1, rows, 1, 576, dtype=FP16), mask)


@every_target
@pytest.mark.parametrize("mask", [None, masks.LowerTriangularFromBottomRightMask(), masks.LowerTriangularMask()])
def test_a_dense_batch_with_two_key_heads(target, mask):
    check(target, target.randn(2, 2, 8, 576), target.randn(2, 150, 2, 576), mask)


@every_target
@pytest.mark.parametrize("window", [None, 70])
def test_prompts_beside_steps_with_sinks(target, window):
    q_lengths, kv_lengths = ([700, 1, 40], [900, 5000, 40]) if ON_GPU else ([30, 1], [150, 200])
    mask = masks.BlockDiagonalMask.from_seqlens(q_lengths, kv_lengths)
    mask = mask.make_causal_from_bottomright() if window is None else mask.make_local_attention_from_bottomright(window)
    q, cache = target.randn(1, sum(q_lengths), 5, 576), target.randn(1, sum(kv_lengths), 1, 576)
    check(target, q, cache, mask, sinks=torch.randn(5, device=target.device) + 4)


@pytest.mark.parametrize("target", [OWN_KERNELS])
def test_in_deterministic_mode_no_bit_depends_on_the_batch(ragged, deterministic, target):
    batch, keys = (300, 3000) if ON_GPU else (7, 250)
    q, cache = target.randn(batch, 1, 8, 576), target.randn(batch, keys, 1, 576)
    with fusedops.backend("hopper"):
        together, alone = (
            fusedops.memory_efficient_attention(q[:n], cache[:n], cache[:n, ..., :512]) for n in (batch, 1)
        )
    assert torch.equal(together[:1], alone)
    check(target, q[:1], cache[:1])


@pytest.mark.parametrize("target", [TRITON])
def test_what_only_triton_takes(target):
    mask, rows = paged([1, 1], [70, 9], 1, target.device)
    check(target, target.randn(1, 2, 16, 576), target.randn(1, rows, 1, 576), mask, softcap=2.0)


def test_values_that_are_not_that_view_are_not_taken_for_it(device):
    q, cache, other = (torch.randn(1, *rows, 576, device=device, dtype=BF16) for rows in ((1, 16), (99, 1), (99, 1)))
    fusedops.memory_efficient_attention(q, cache, cache[..., :512])
    for v in (cache[..., 64:], other[..., :512], cache[:, :1, :, :512].expand(-1, 99, -1, -1)):
        exact, plain = (plain_attention(*(x.to(dtype) for x in (q, cache, v)))[0] for dtype in (torch.float64, BF16))
        assert_close_to_plain("out", fusedops.memory_efficient_attention(q, cache, v), exact, plain, 2)


def test_it_has_a_gradient(device):
    q, cache = (
        torch.randn(1, n, heads, 576, device=device, dtype=FP16, requires_grad=True) for n, heads in ((1, 4), (70, 1))
    )
    got, wanted = (
        torch.autograd.grad(attention(q, cache, cache[..., :512]).sum(), (q, cache))
        for attention in (fusedops.memory_efficient_attention, lambda *inputs: plain_attention(*inputs)[0])
    )
    torch.testing.assert_close(got, wanted, atol=5e-3, rtol=1e-2)


@every_target
@pytest.mark.parametrize("one_buffer", [False, True])
def test_qv_copies_no_cache(target, monkeypatch, one_buffer):
    cache, q = target.randn(5, 64, 1, 576), target.randn(2, 2, 16, 576)
    table = torch.tensor([[3, 1], [0, 4]], dtype=torch.int32, device=target.device)
    lengths = torch.tensor([100, 7], dtype=torch.int32, device=target.device)
    v_cache, k_cache = (x if one_buffer else x.contiguous() for x in cache.split([512, 64], -1))
    joined, cat = [], torch.cat
    monkeypatch.setattr(torch, "cat", lambda parts, *rest: joined.extend(parts[0].shape) or cat(parts, *rest))
    with fusedops.backend(target.backend):
        out = fa3.flash_attn_with_kvcache(
            q[..., 512:], k_cache, v_cache, qv=q[..., :512], cache_seqlens=lengths, page_table=table, causal=True
        )
    assert target.backend == "torch" or 5 * 64 not in joined
    for n in range(2):
        keys = cache[table[n]].flatten(0, 1)[None, : lengths[n]]
        inputs, bias = (
            (q[n : n + 1], keys, keys[..., :512]),
            dense_bias(masks.LowerTriangularFromBottomRightMask(), q, keys),
        )
        exact, plain = (plain_attention(*(x.to(dtype) for x in inputs), bias)[0] for dtype in (torch.float64, q.dtype))
        assert_close_to_plain("out", out[n : n + 1], exact, plain, 2)


@pytest.mark.hopper
def test_a_cuda_graph_reads_new_lengths_and_is_repeatable():
    cache, q = (torch.randn(64, n, heads, 576, device="cuda", dtype=BF16) for n, heads in ((3000, 1), (2, 128)))
    lengths = torch.full((64,), 3000, dtype=torch.int32, device="cuda")

    def step():
        return fa3.flash_attn_with_kvcache(
            q[..., 512:], cache[..., 512:], cache[..., :512], qv=q[..., :512], cache_seqlens=lengths, causal=True
        )

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    lengths.random_(2, 3000)
    graph.replay()
    assert all(torch.equal(out, step()) for _ in range(50))
    with fusedops.backend("triton"):
        torch.testing.assert_close(out, step(), atol=2e-2, rtol=2e-2)
