"""Our 16-bit kernels are as accurate as FlashAttention-2, and within xFormers' tolerances."""

import pytest
import torch

import fusedops
from fusedops.fmha import AttentionBwOpBase
from fusedops.fmha import attn_bias as masks
from tests.support import DATA
from tests.support.attention import (
    BF16,
    EMULATED,
    FP16,
    FP64,
    HOPPER,
    Target,
    alibi_bias,
    assert_close_to_plain,
    dense_bias,
)
from tests.support.attention import plain_attention as plain

MOST_ERROR = 1.1
"""Times FlashAttention-2's, in norm."""
FORWARD_TOLERANCES = {FP16: {"atol": 4e-3, "rtol": 4e-4}, BF16: {"atol": 2e-2, "rtol": 5e-3}}
NAMES = ("out", "dq", "dk", "dv")
CAUSAL = masks.LowerTriangularMask()

on_gpu = pytest.mark.parametrize(
    "target",
    [
        pytest.param(HOPPER, id="hopper", marks=pytest.mark.hopper),
        pytest.param(Target("triton", "cuda"), id="triton", marks=pytest.mark.gpu),
    ],
)
both_dtypes = pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)


def results_of(attention, tensors, d_out):
    """The output, and the gradients if `d_out` is given."""
    leaves = [x.detach().requires_grad_(d_out is not None) for x in tensors]
    out = attention(*leaves)
    if d_out is None:
        return [out]
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out.to(out.dtype))]


def rounded_like_flash2(tensors, d_out, bias, softcap):
    """Float64, but for FlashAttention-2's roundings. It stands in where that has no kernel: see the test below."""
    dtype = tensors[0].dtype

    def rounded(x):
        return x.to(dtype).double()

    q, k, v = (x.double().transpose(1, 2).requires_grad_() for x in tensors)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    logits = scores.detach() + bias
    tiles = logits.split(128, -1)
    running_max = torch.stack([tile.amax(-1, keepdim=True) for tile in tiles]).cummax(0).values.clamp_min(-1e30)
    lse = logits.logsumexp(-1, keepdim=True)
    weights = [rounded((tile - top).exp()) * (top - lse).exp() for tile, top in zip(tiles, running_max, strict=True)]
    results = [rounded(torch.cat(weights, -1) @ v.detach())]
    if d_out is not None:
        d_out = d_out.double().transpose(1, 2)
        exact_weights = (logits - lse).exp()
        d_scores = exact_weights * (d_out @ v.detach().mT - (d_out * results[0]).sum(-1, keepdim=True))
        results += [*torch.autograd.grad(scores, (q, k), rounded(d_scores)), rounded(exact_weights).mT @ d_out]
    return [x.to(dtype).transpose(1, 2) for x in results]


def errors_in_norm(results, exact):
    return [((got - want).norm() / want.norm()).item() for got, want in zip(results, exact, strict=True)]


def check_accuracy(target, tensors, mask=None, *, backward=True, **modifiers):
    q, k, _ = tensors
    d_out = torch.randn_like(q) if backward else None
    softcap, slopes = modifiers.get("softcap"), modifiers.get("alibi_slopes")
    bias = 0.0 if mask is None else dense_bias(mask, q, k).double()
    if slopes is not None:
        bias = bias + alibi_bias(slopes, mask, q, k)

    def on_backend(name):
        with fusedops.backend(name):
            return results_of(lambda *x: fusedops.memory_efficient_attention(*x, mask, **modifiers), tensors, d_out)

    as_tensor = torch.as_tensor(bias, dtype=FP64, device=q.device)
    exact = results_of(lambda *x: plain(*x, as_tensor, softcap=softcap)[0], [x.double() for x in tensors], d_out)
    has_kernel = q.is_cuda and not modifiers
    peer = on_backend("flash2") if has_kernel else rounded_like_flash2(tensors, d_out, bias, softcap)
    got = on_backend(target.backend)

    for name, ours, theirs in zip(NAMES, errors_in_norm(got, exact), errors_in_norm(peer, exact), strict=False):
        assert ours <= MOST_ERROR * theirs, f"{name}: {ours / theirs:.2f} times FlashAttention-2's error"
    torch.testing.assert_close(got[0].double(), exact[0], **FORWARD_TOLERANCES[q.dtype])
    atol, rtol = AttentionBwOpBase.ERROR_ATOL[q.dtype], AttentionBwOpBase.ERROR_RTOL[q.dtype]
    torch.testing.assert_close([x.double() for x in got[1:]], exact[1:], atol=atol, rtol=rtol)


def spread_inputs(target, spread, q_len, kv_len, heads, dim, dtype):
    return [(spread * x).to(dtype) for x in target.inputs(1, q_len, kv_len, heads, dim, torch.float32)]


@on_gpu
@both_dtypes
@pytest.mark.parametrize("spread", [1, 1.4, 2, 3])
@pytest.mark.parametrize("mask", [None, CAUSAL], ids=["full", "causal"])
@pytest.mark.parametrize("length, dim", [(197, 64), (256, 128), (1000, 40), (2048, 64), (2048, 128), (700, 256)])
def test_inputs_of_every_spread(target, dtype, spread, mask, length, dim):
    check_accuracy(target, spread_inputs(target, spread, length, length, 4, dim, dtype), mask)


@on_gpu
@both_dtypes
@pytest.mark.parametrize("mask", [None, CAUSAL], ids=["full", "causal"])
def test_activations_of_gpt2(target, dtype, mask):
    heads = torch.load(DATA / "gpt2_heads.pt").to(target.device, dtype)
    check_accuracy(target, heads[None].unbind(2), mask)


def form(name, length, heads, device):
    """The mask and the modifiers of each further variant that takes the lazy softmax."""
    if name == "window":
        return masks.LocalAttentionFromBottomRightMask(length // 2, 0), {}
    if name == "packed":
        return masks.BlockDiagonalMask.from_seqlens([length // 4, length - length // 4], device=device), {}
    if name == "softcap":
        return None, {"softcap": 100.0}
    return masks.LowerTriangularFromBottomRightMask(), {"alibi_slopes": torch.full((heads,), 0.004, device=device)}


@pytest.mark.hopper
@both_dtypes
@pytest.mark.parametrize("spread", [1, 2, 3])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", ["window", "packed", "softcap", "alibi"])
def test_every_variant(dtype, spread, dim, name):
    mask, modifiers = form(name, 1200, 4, "cuda")
    check_accuracy(HOPPER, spread_inputs(HOPPER, spread, 1200, 1200, 4, dim, dtype), mask, **modifiers)


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [1, 3])
def test_the_stand_in_rounds_like_flash2(spread):
    tensors = spread_inputs(HOPPER, spread, 1024, 1024, 4, 64, FP16)
    d_out = torch.randn_like(tensors[0])
    exact = results_of(lambda *x: plain(*x)[0], [x.double() for x in tensors], d_out)
    with fusedops.backend("flash2"):
        real = results_of(fusedops.memory_efficient_attention, tensors, d_out)
    stand_in = rounded_like_flash2(tensors, d_out, 0.0, None)
    assert errors_in_norm(stand_in, exact) == pytest.approx(errors_in_norm(real, exact), rel=0.04)


@pytest.mark.emulated
@pytest.mark.parametrize("name, spread", [("full", 1), ("full", 1.6), ("full", 3), ("softcap", 3), ("alibi", 3)])
def test_the_forward_in_the_emulator(name, spread):
    mask, modifiers = (None, {}) if name == "full" else form(name, 900, 2, "cpu")
    check_accuracy(EMULATED, spread_inputs(EMULATED, spread, 128, 900, 2, 64, FP16), mask, backward=False, **modifiers)


@pytest.mark.emulated
def test_a_late_key_that_dominates_flat_rows():
    q, k, v = EMULATED.inputs(1, 128, 640, 2, 64, FP16)
    k[:, 512:] = q
    check_accuracy(EMULATED, (q, k, v), backward=False)


@pytest.mark.emulated
def test_the_short_backward_rounds_dq_once():
    check_accuracy(EMULATED, spread_inputs(EMULATED, 1, 130, 250, 2, 64, FP16))


def test_the_harness_sees_a_small_output_that_is_too_large():
    q, k, v = Target("torch", "cpu").inputs(1, 4, 40_000, 1, 16)
    exact, rounded = plain(q.double(), k.double(), v.double())[0], plain(q, k, v)[0]
    assert_close_to_plain("out", exact.to(BF16), exact, rounded, 2)
    with pytest.raises(AssertionError, match="out: error"):
        assert_close_to_plain("out", (1.05 * exact).to(BF16), exact, rounded, 2)
