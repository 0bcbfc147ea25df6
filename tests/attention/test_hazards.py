"""Inputs on which attention kernels are known to go wrong, on every backend that accepts them."""

import pytest
import torch

import fusedops
from fusedops.fmha import attn_bias as masks
from tests.support import DATA
from tests.support.attention import BF16, FP16, FP32, FP64, assert_close_to_plain, check, every_target, plain_attention
from tests.support.checks import attend, check_dropout_pattern, check_large_bias, dropout_pattern

pytestmark = every_target


def test_rows_that_a_bias_empties(target):
    bias = target.randn(1, 1, 8, 8, dtype=target.precise)
    bias[..., 4:, :] = -torch.inf
    out, lse, *grads = check(target, *target.inputs(1, 8, 8, 1, 8, bias.dtype), bias)
    assert not out[:, 4:].any() and (lse[..., 4:] == -torch.inf).all() and not grads[0][:, 4:].any()


def test_rows_that_start_with_a_hidden_tile(target):
    bias = masks.BlockDiagonalCausalMask.from_seqlens([128, 128]).materialize((256, 256), BF16, target.device)
    check(target, *target.inputs(1, 256, 256, 1, 64), bias)


def test_nan_in_keys_that_a_bias_hides(target):
    q, k, v = target.inputs(2, 50, 70, 2, 32)
    visible = torch.arange(70, device=target.device) < torch.tensor([70, 33], device=target.device)[:, None]
    poisoned = (x.masked_fill(~visible[..., None, None], torch.nan) for x in (k, v))
    check(target, q, *poisoned, visible[:, None, None], clean=(q, k, v))


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize(
    "lengths", [([0, 40, 24, 0], [50, 30, 20, 60]), ([30, 40, 300], [0, 400, 0]), ([30, 40, 9], [0, 40, 0])], ids=str
)
def test_sequences_without_queries_or_keys(target, dim, lengths):
    mask = masks.BlockDiagonalMask.from_seqlens(*lengths)
    check(target, *target.inputs(1, sum(lengths[0]), sum(lengths[1]), 2, dim), mask)


@pytest.mark.parametrize("shape", [(2, 4, 0, 2), (2, 0, 4, 2), (0, 4, 4, 2), (2, 4, 4, 0)], ids=str)
def test_empty_inputs(target, shape):
    q, k, v = (x.requires_grad_() for x in target.inputs(*shape, 16))
    target.passes(q, k, v)
    with fusedops.backend(target.backend):
        out, lse = fusedops.memory_efficient_attention_partial(q, k, v)
    assert out.shape == q.shape and not out.any()
    assert lse.shape == (shape[0], shape[3], shape[1]) and (lse == -torch.inf).all()
    for grad, x in zip(torch.autograd.grad(out.sum(), (q, k, v)), (q, k, v), strict=True):
        assert grad.shape == x.shape and not grad.any()


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_row_of_the_lowest_finite_bias(target, dtype):
    if target.interpreted and dtype == BF16:
        pytest.skip("the interpreter has no bfloat16, and float16's lowest value does not swallow a score")
    q, k, v = target.inputs(1, 3, 3, 1, 4, dtype)
    bias = target.randn(1, 1, 3, 3, dtype=dtype)
    bias[..., 0, :] = bias[..., 1, 1] = torch.finfo(bias.dtype).min
    out = check(target, q, k, v, bias)[0]
    torch.testing.assert_close(out[:, 0], v.mean(1))


@pytest.mark.parametrize("size", [1e5, 1e6, 1e7, 1e8, 1e9, 1e20])
@pytest.mark.parametrize("modified", [False, True])
def test_the_backward_rebuilds_the_weights_under_a_large_bias(target, size, modified):
    check_large_bias(target, size, modified)


@pytest.mark.parametrize("lengths", [(1, 1), (70, 400)], ids=str)
def test_huge_equal_scores(target, lengths):
    dtype = FP32 if target.interpreted else BF16
    q, k, v = (torch.full_like(x, 133120) for x in target.inputs(1, *lengths, 1, 64, dtype))
    if lengths[0] > 1 and target.backend not in ("hopper", "triton", "torch"):
        pytest.skip("only a single key is asked of borrowed kernels")
    if target.backend == "flash3":
        pytest.skip("FlashAttention-3 gives NaN on such scores")
    torch.testing.assert_close(attend(target, q, k, v), q)


@pytest.mark.parametrize("lengths", [(192, 192), (1, 128), (100, 150), (300, 330)], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_very_negative_scores(target, lengths, bias):
    q, k, v = target.inputs(1, *lengths, 1, 64)
    q, k = q * 0.01, k * 0.01
    q[..., 0], k[..., 0] = 1, -960
    check(target, q, k, v, q.new_zeros(1, 1, *lengths) if bias else None)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    "steps",
    [(0, 12, 24, 36, 48), (0, 50, 0, 120, 60), (0, 300, -300, 600, 599), (400, 0, -400, 0, 401), (-30000, 0, 3, 0, 9)],
    ids=str,
)
def test_scores_that_jump_between_tiles(target, dtype, dim, steps):
    q, k, v = target.inputs(1, 300, 1000, 2, dim, dtype)
    q[..., 0] = (torch.arange(300, device=q.device) % 3 > 0)[:, None]
    k[..., 0] = torch.tensor(steps, device=q.device).repeat_interleave(200)[:, None]
    q[..., 1:] *= dim**-0.5
    for mask in (None, masks.LowerTriangularFromBottomRightMask()):
        # Plain 16-bit attention is useless on such scores, so the bound is the output's own rounding.
        exact, _ = plain_attention(
            q.double(), k.double(), v.double(), mask and mask.materialize((300, 1000), device=q.device), 1.0
        )
        assert_close_to_plain("out", attend(target, q, k, v, mask, scale=1.0), exact, exact, 0)
        check(target, q, k, v, mask, 1.0)


@pytest.mark.parametrize("scale", [0.0, -0.4])
def test_scale_of_zero_or_less(target, scale):
    q, k, v = target.inputs(1, 40, 40, 2, 16)
    out = check(target, q, k, v, masks.LowerTriangularMask(), scale)[0]
    if scale == 0:
        means = v.float().cumsum(1) / torch.arange(1, 41, device=v.device)[:, None, None]
        torch.testing.assert_close(out, means.to(q.dtype))


@pytest.mark.parametrize("kv_len", [3, 8, 500])
@pytest.mark.parametrize("culprit", [0, 1])
def test_nan_is_not_hidden(target, kv_len, culprit):
    tensors = target.inputs(1, 4, kv_len, 1, 16)
    tensors[culprit][0, 2] = torch.nan
    assert attend(target, *tensors).isnan().all(-1).flatten().tolist() == [
        bool(culprit) or row == 2 for row in range(4)
    ]


@pytest.mark.parametrize("shape", [(1, 10, 65536), (65536, 10, 1)], ids=str)
def test_more_heads_or_batch_entries_than_a_grid_axis(target, shape):
    check(target, *target.inputs(shape[0], shape[1], shape[1], shape[2], 16, target.precise))


@pytest.mark.parametrize("causal", [False, True])
def test_last_row_with_expanded_keys(target, causal):
    q, k, v = target.inputs(1, 65, 200 if causal else 65, 8, 64)
    k, v = (x[:, :, :1].expand(x.shape) for x in (k, v))
    check(target, q, k, v, masks.LowerTriangularMask() if causal else target.randn(1, 8, 65, 65), backward=False)


def test_inputs_expanded_over_the_batch(target):
    q, k, v = target.inputs(3, 65, 300, 2, 64)
    check(target, q[:, :1].expand(q.shape), k[:1].expand(k.shape), v[:1].expand(v.shape))


@pytest.mark.parametrize("length", [5, 300])
def test_layouts_of_the_output_gradient(target, length):
    q, k, v = target.inputs(1, length, length, 2, 8)
    shifted = target.randn(q.numel() + 1)[1:].view(q.shape)
    transposed = target.randn(1, 2, length, 8).transpose(1, 2)
    for d_out in (None, shifted, transposed, q.new_ones(()).expand(q.shape), q[:, :1].expand(q.shape)):
        check(target, q, k, v, d_out=d_out)


def test_saved_tensors_that_come_back_in_another_layout(target):
    qkv, bias = target.randn(2, 70, 3, 2, 64).requires_grad_(), target.randn(70, 77)[:, 7:]
    for mask in (None, bias):
        expected = torch.autograd.grad(attend(target, *qkv.unbind(2), mask).square().sum(), qkv)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
            out = attend(target, *qkv.unbind(2), mask)
        torch.testing.assert_close(torch.autograd.grad(out.square().sum(), qkv), expected, atol=2e-2, rtol=2e-2)


def test_only_the_bias_needs_a_gradient(target):
    q, k, v = target.inputs(1, 64, 64, 2, 32, FP32)
    bias = target.randn(1, 2, 64, 64, dtype=FP32).requires_grad_()
    (got,) = torch.autograd.grad(attend(target, q, k, v, bias).square().sum(), bias)
    (exact,) = torch.autograd.grad(plain_attention(*(x.to(FP64) for x in (q, k, v)), bias)[0].square().sum(), bias)
    torch.testing.assert_close(got, exact)


def test_float32_bias_with_half_inputs(target):
    check(target, *target.inputs(1, 33, 47, 2, 32, FP16), target.randn(1, 2, 33, 47, dtype=FP32) * 3)


@pytest.mark.parametrize("p", [0.25, 0.5])
def test_dropout_is_binomial_and_follows_the_seed(target, p):
    first, second = (dropout_pattern(target, (4, 128, 4), p, None) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(dropout_pattern(target, (4, 128, 4), p, None), first)
    assert abs(first.float().mean() - (1 - p)) < 5 * (p * (1 - p) / first.numel()) ** 0.5
    for other in (second, *(first.roll(1, dim) for dim in range(4))):
        assert abs((first == other).float().mean() - (p * p + (1 - p) ** 2)) < 5 * (0.5 / first.numel()) ** 0.5


@pytest.mark.parametrize("kind", ["dense", "causal", "packed"])
def test_dropout_has_one_pattern_in_both_passes(target, kind):
    check_dropout_pattern(target, kind)


def test_dropout_of_one(target):
    assert not attend(target, *target.inputs(1, 9, 9, 1, 8), p=1.0).any()


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("order", ["causal", "window", "keys reversed"])
def test_activations_of_gpt2(target, dtype, order):
    q, k, v = torch.load(DATA / "gpt2_heads.pt")[None].to(target.device, dtype).unbind(2)
    mask = {"causal": masks.LowerTriangularMask(), "window": masks.LocalAttentionFromBottomRightMask(300, 0)}.get(order)
    k, v = (k, v) if mask else (k.flip(1), v.flip(1))
    out = check(target, q, k, v, mask)[0]
    exact, _ = plain_attention(
        q.double(), k.double(), v.double(), mask and mask.materialize((640, 640), device=q.device)
    )
    assert_close_to_plain("out", out, exact, exact, 0)
