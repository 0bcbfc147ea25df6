"""Checks of attention that run on real backends, on the emulator and on stand-ins alike."""

import pytest
import torch

import fusedops
from fusedops import fmha
from fusedops.fmha import attn_bias as masks
from tests.support.attention import BF16, FP16, FP32, FP64, assert_close_to_plain, check, dense_bias, plain_attention
from tests.support.masks import build, cache_masks


def check_mask_case(target, case):
    mask = build(case).to(target.device)
    q, k, v = target.inputs(1, case["q_len"], case["k_len"], 2, 64, target.precise)
    if isinstance(mask, masks.LowerTriangularMaskWithTensorBias):
        mask = mask.add_bias(mask._bias.to(q.dtype))
    check(target, q, k, v, mask)

    # With equal scores and one-hot values, the output shows exactly which keys were seen.
    one_hot = torch.eye(case["k_len"], 64, dtype=q.dtype, device=q.device)[None, :, None].repeat(1, 1, 2, 1)
    with fusedops.backend(target.backend):
        out = fusedops.memory_efficient_attention(q * 0, k, one_hot, mask)
    assert ["".join(str(int(x > 0)) for x in row[: case["k_len"]]) for row in out[0, :, 1].tolist()] == case["visible"]


def check_with_nan_in_unseen_keys(target, q, k, v, mask):
    unseen = (dense_bias(mask, q, k) == -torch.inf).all(0)[:, None, None]
    check(target, q, k.masked_fill(unseen, torch.nan), v.masked_fill(unseen, torch.nan), mask, clean=(q, k, v))


def check_cache_with_nan(target, kind, q_lengths, padding):
    mask = cache_masks(q_lengths, padding, target.device)[kind]
    check_with_nan_in_unseen_keys(target, *target.inputs(1, sum(q_lengths), 4 * padding, 4, 64, kv_heads=2), mask)


def attend(target, q, k, v, mask=None, **arguments):
    target.passes(q, k, v, mask, **arguments)
    with fusedops.backend(target.backend):
        return fusedops.memory_efficient_attention(q, k, v, mask, **arguments)


def check_large_bias(target, size, modified):
    """V is the identity, so the output holds the forward's weights, and under the same gradient dV the backward's."""
    if target.backend in ("cutlass", "cudnn") and size < 1e9:
        pytest.skip("PyTorch's kernels have no place for a correction of the LSE")
    dtype = FP32 if target.interpreted else BF16
    q, k, _ = target.inputs(2, 48, 64, 2, 64, dtype)
    v = torch.eye(64, dtype=dtype, device=q.device)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()
    bias = q.new_full((2, 2, 48, 64), -size)
    keywords = {"softcap": 20.0, "alibi_slopes": q.new_tensor([0.25, 0.03125])} if modified else {}
    if not target.passes(q, k, v, bias, **keywords):
        pytest.skip("the backend declines the backward pass")
    weights = attend(target, q * 3, k, v, bias, **keywords)
    (dv,) = torch.autograd.grad(weights, v, v.detach()[:, :48])
    rebuilt = dv[..., :48].transpose(1, 3)
    assert (rebuilt - weights).norm() < 0.01 * weights.norm()


def dropout_pattern(target, shape, p, mask):
    """With equal scores and one-hot values, the output is the pattern."""
    batch, length, heads = shape
    zeros = torch.zeros(batch, length, heads, length, dtype=FP16, device=target.device, requires_grad=True)
    one_hot = torch.eye(length, dtype=FP16, device=target.device)[None, :, None].repeat(batch, 1, heads, 1)
    return (attend(target, zeros, zeros, one_hot, mask, p=p) != 0).transpose(1, 2)


def check_dropout_pattern(target, kind):
    mask = {
        "dense": None,
        "causal": masks.LowerTriangularMask(),
        "packed": masks.BlockDiagonalMask.from_seqlens([50, 14, 64]),
    }[kind]
    kept = dropout_pattern(target, (1, 128, 2), 0.5, mask) * 2
    *inputs, d_out = *target.inputs(1, 128, 128, 2, 128, FP16), target.randn(1, 128, 2, 128, dtype=FP16)
    bias = mask and mask.materialize((128, 128), device=target.device)

    def run(attention, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        torch.manual_seed(0)
        out = attention(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out.to(dtype))

    exact, plain = (run(lambda *x: plain_attention(*x, bias, kept=kept)[0], dtype) for dtype in (FP64, FP16))
    for name, *results in zip(
        ("out", "dq", "dk", "dv"), run(lambda *x: attend(target, *x, mask, p=0.5), FP16), exact, plain, strict=True
    ):
        assert_close_to_plain(name, *results, 3)


FP8 = torch.float8_e4m3fn


def check_forward(target, q, k, v, mask, **options):
    unseen = (dense_bias(mask, q, k) == -torch.inf).all(0)[:, None, None]
    poisoned = (x.masked_fill(unseen, torch.nan) for x in (k, v))
    return check(target, q, *poisoned, mask, backward=False, clean=(q, k, v), **options)


def check_fp8(target, inputs, real, mask):
    target.passes(*inputs, mask)
    with fusedops.backend(target.backend):
        out, lse = fusedops.memory_efficient_attention_partial(*inputs, mask)
    bias = dense_bias(mask, *real[:2])
    exact, plain = (plain_attention(*(x.to(dtype) for x in real), bias) for dtype in (torch.float64, BF16))
    assert out.dtype == BF16
    assert_close_to_plain("out", out, exact[0], plain[0], 2)
    assert_close_to_plain("lse", lse, exact[1], plain[1], 2)


def check_fp8_scales(target):
    lengths = [100, 0, 270, 30]
    data, scales = (
        [x.to(FP8) for x in target.inputs(1, 400, 400, 4, 64, kv_heads=2)],
        torch.rand(3, 4, 2, device=target.device) + 0.5,
    )
    by_row = scales.repeat_interleave(torch.tensor(lengths, device=target.device), 1)
    real = [
        x.float() * scale.repeat_interleave(x.shape[2] // 2, 1)[..., None]
        for x, scale in zip(data, by_row, strict=True)
    ]
    inputs = [fmha.common.pack_fp8_tensorwise_per_head(x, scale, BF16) for x, scale in zip(data, scales, strict=True)]
    check_fp8(target, inputs, real, masks.BlockDiagonalMask.from_seqlens(lengths).make_causal())


def check_negative_fp8_scales(target, dim):
    q, k, v = target.inputs(1, 150, 300, 2, dim, FP32)
    k[:, 200] *= 60  # the kernel computes that tile again
    data = [x.to(FP8) for x in (q, k, v)]
    by_row, by_head = torch.randn(1, 150, 2, device=target.device), torch.tensor([[-0.5, 1.0]], device=target.device)
    scales = (by_row, by_head, -by_head)
    inputs = [fmha.common.pack_fp8_tensorwise_per_head(x, scale, BF16) for x, scale in zip(data, scales, strict=True)]
    check_fp8(target, inputs, [x.float() * scale[..., None] for x, scale in zip(data, scales, strict=True)], None)
