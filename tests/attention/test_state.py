"""State that changes between calls, passes or threads."""

import threading

import pytest
import torch

import fusedops
from fusedops import memory_efficient_attention as attention
from fusedops.fmha import attn_bias as masks
from tests.support.attention import FP16, every_target

Padded = masks.BlockDiagonalPaddedKeysMask


@every_target
@pytest.mark.parametrize("queries, padding", [(1, 8), (1, 256), (70, 256)])
def test_a_cache_may_be_longer_than_its_mask(target, queries, padding):
    mask = Padded.from_seqlens([queries] * 2, padding, [3, padding - 1], device=target.device)
    q, k, v = target.inputs(1, 2 * queries, 3 * padding, 2, 64, FP16)
    k[:, 2 * padding :] = v[:, 2 * padding :] = torch.nan
    leaves = [x.requires_grad_(target.passes(q, k, v, mask)) for x in (q, k, v)]
    with fusedops.backend(target.backend):
        got, expected = attention(q, k, v, mask), attention(q, k[:, : 2 * padding], v[:, : 2 * padding], mask)
    torch.testing.assert_close(got, expected)
    if q.requires_grad:
        torch.testing.assert_close(
            *(torch.autograd.grad(x.sum(), leaves) for x in (got, expected)), atol=2e-2, rtol=2e-3
        )


def test_a_mask_from_inference_mode_that_changes_before_the_backward():
    with torch.inference_mode():
        mask = Padded.from_seqlens([1, 1], 8, [3, 4], device="cpu")
    q, k = torch.randn(1, 2, 2, 8, requires_grad=True), torch.randn(1, 16, 2, 8)
    expected = torch.autograd.grad(attention(q, k, k, mask).sum(), q)
    out = attention(q, k, k, mask)
    with torch.inference_mode():
        mask.k_seqinfo.seqlen += 2
    torch.testing.assert_close(torch.autograd.grad(out.sum(), q), expected)


def test_two_threads_may_enter_one_backend_block():
    x, block = torch.zeros(1, 4, 2, 8), fusedops.backend("hopper")
    entered, left, seen = threading.Event(), threading.Event(), []

    def other():
        with block:
            entered.set()
            left.wait(10)
            seen.append(fusedops.explain(x, x, x).forward)
        seen.append(fusedops.explain(x, x, x).forward)

    thread = threading.Thread(target=other)
    with fusedops.backend("torch", "triton"), block:
        thread.start()
        entered.wait(10)
    assert fusedops.explain(x, x, x).forward == "torch"
    left.set()
    thread.join()
    assert seen == [None, "torch"]
