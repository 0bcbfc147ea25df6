"""`create_block_mask` gives what PyTorch's does, and long masks take little memory."""

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops
from fusedops._attention.functions import partial_count
from tests.support.flex import OWN_KERNELS, TORCH, Shape, check, on_own_kernels
from tests.support.flex_patterns import PATTERNS, causal, documents


@pytest.mark.parametrize("target", [TORCH, OWN_KERNELS])
@pytest.mark.parametrize("pattern", ["causal", "documents", "by entry and head"])
@pytest.mark.parametrize("size", [128, (64, 32), 50, 512], ids=str)
def test_it_is_pytorchs(target, pattern, size):
    shape, mask_mod = Shape(2, 3, 333, 256), PATTERNS[pattern](333, target.device)
    ours = shape.block_mask(target, mask_mod, BLOCK_SIZE=size)
    theirs = pytorch.create_block_mask(mask_mod, *shape[:4], target.device, size)
    for own, wanted in zip(ours.as_tuple(), theirs.as_tuple(), strict=True):
        assert torch.equal(own, wanted) and own.is_contiguous() if isinstance(own, torch.Tensor) else own == wanted


@on_own_kernels
def test_a_long_mask_counts_its_partial_blocks_again_once_its_lists_change(target, monkeypatch):
    monkeypatch.setattr(partial_count, "room_is_cheap", lambda *_: False)
    shape = Shape(1, 1, 300, 300)
    mask = shape.block_mask(target, lambda b, h, q, k: (q // 64 == k // 64) & (q + k > 3), BLOCK_SIZE=64)
    check(target, *shape.inputs(target), block_mask=mask)
    other = shape.block_mask(target, lambda b, h, q, k: (q + k) % 2 == 0, BLOCK_SIZE=64)
    for own, new in zip(mask.as_tuple(), other.as_tuple(), strict=True):
        if isinstance(own, torch.Tensor):
            own.copy_(new)
    mask.mask_mod = other.mask_mod
    check(target, *shape.inputs(target), block_mask=mask)


@pytest.mark.hopper
def test_no_sync_and_little_memory_at_128k_tokens():
    length = 1 << 17
    mask_mod = documents(length, "cuda", range(3000, length, 3000))
    q = torch.randn(1, 1, length, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    fusedops.create_block_mask(mask_mod, None, None, 128, 128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        mask = fusedops.create_block_mask(mask_mod, None, None, length, length)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    out = fusedops.flex_attention(q, q, q, block_mask=mask)
    (gradient,) = torch.autograd.grad(out.sum(), q)
    assert torch.cuda.max_memory_allocated() - before < length**2 // 8 // 8

    last = q[:, :, length // 3000 * 3000 :].detach().requires_grad_()
    wanted = fusedops.scaled_dot_product_attention(last, last, last, is_causal=True)
    torch.testing.assert_close(out[:, :, -last.shape[2] :], wanted, atol=2e-2, rtol=2e-2)
    torch.testing.assert_close(
        gradient[:, :, -last.shape[2] :], torch.autograd.grad(wanted.sum(), last)[0], atol=5e-2, rtol=5e-2
    )


@pytest.mark.hopper
def test_pytorchs_kernels_take_our_mask():
    q = torch.randn(1, 2, 300, 64, device="cuda", dtype=torch.float16, requires_grad=True)
    mask = fusedops.create_block_mask(causal, None, None, 300, 300)
    outs = [run(q, q, q, block_mask=mask) for run in (torch.compile(pytorch.flex_attention), fusedops.flex_attention)]
    torch.testing.assert_close(*((out, *torch.autograd.grad(out.sum(), q)) for out in outs), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(
    "blocks, count, name",
    [([9, 0], 2, "indices"), ([-5, 0], 2, "indices"), ([1, 0], 5, "counts"), ([1, 0], -2, "counts")],
)
def test_lists_with_bad_values_are_refused(blocks, count, name):
    with pytest.raises(ValueError, match=name):
        fusedops.flex.block_mask_from_lists(torch.tensor([[[blocks]]]), torch.tensor([[[count]]]), seq_lengths=(9, 256))


def test_few_small_blocks_need_no_grid_of_all_blocks():
    largest = 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            nonlocal largest
            result = function(*arguments, **options or {})
            largest = max(largest, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    length, rows = 4096, 1024
    q, blocks = torch.randn(1, 1, length, 8), torch.randint(rows, (1, 1, rows, 1))
    mask = fusedops.flex.block_mask_from_lists(blocks, seq_lengths=(length, length), BLOCK_SIZE=4)
    with Watch():
        out = fusedops.flex_attention(q, q, q, block_mask=mask)
    assert largest <= q.numel()
    queries = q.view(rows, 4, 8)
    keys = queries[blocks.flatten()]
    torch.testing.assert_close(
        out.view(rows, 4, 8), torch.nn.functional.scaled_dot_product_attention(queries, keys, keys)
    )
