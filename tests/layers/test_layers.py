import cmath
import math

import pytest
import torch
import torch.nn.functional as F

import fusedops
from fusedops.fmha.attn_bias import BlockDiagonalCausalWithOffsetPaddedKeysMask as CacheMask


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_stacking_views(dim):
    x = torch.randn(3, 4, 5, requires_grad=True)
    parts = x.unbind(dim)
    stacked = fusedops.stack_or_none(parts, dim)
    assert (
        stacked.data_ptr() == x.data_ptr()
        and torch.equal(stacked, x)
        and fusedops.get_stack_strides(parts, dim) == x.stride()
    )
    assert torch.equal(torch.autograd.grad(stacked, x, x.detach())[0], x)
    for others in (parts[::-1], parts[:1], [parts[0], parts[1].clone()], [parts[0], parts[2], parts[1]]):
        assert fusedops.stack_or_none(others, dim) is None


def test_unbind_stacks_shared_gradients_without_a_copy():
    x, buffer = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 3, 4)
    assert torch.autograd.grad(fusedops.unbind(x, -2), x, buffer.unbind(1))[0].data_ptr() == buffer.data_ptr()
    for unbind in (fusedops.unbind, torch.compile(fusedops.unbind, fullgraph=True, backend="aot_eager")):
        assert torch.autograd.grad(unbind(x, 1)[2].sum(), x)[0][0, :, 0].tolist() == [0, 0, 1]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("bias", [True, False])
def test_swiglu(place, packed, bias):
    layer, x = (
        fusedops.SwiGLU(6, 1100, 5, bias, _pack_weights=packed).to(place),
        torch.randn(2, 2, 6, device=place, requires_grad=True),
    )
    layer.op = fusedops.SwiGLUEagerOp
    names = ("w12", "w3") if packed else ("w1", "w2", "w3")
    assert list(layer.state_dict()) == [f"{name}.{part}" for name in names for part in ("weight", "bias")[: 1 + bias]]
    if packed:
        (w1, w2), (b1, b2) = layer.w12.weight.chunk(2), layer.w12.bias.chunk(2) if bias else (None, None)
    else:
        w1, b1, w2, b2 = layer.w1.weight, layer.w1.bias, layer.w2.weight, layer.w2.bias
    want = layer.w3(F.silu(F.linear(x, w1, b1)) * F.linear(x, w2, b2))
    leaves, weights = [x, *layer.parameters()], (w1, b1, w2, b2, layer.w3.weight, layer.w3.bias)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for got in (layer(x), fusedops.swiglu(x, *weights), compiled(x)):
        torch.testing.assert_close(
            *((out, torch.autograd.grad(out.square().sum(), leaves, retain_graph=True)) for out in (got, want))
        )
    with pytest.raises(ValueError, match="w2 must have shape"):
        fusedops.swiglu(x, w1, b1, w2[1:], *weights[3:])


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rms_norm_rounds_once(device, weight_dtype):
    layer, (x, y) = fusedops.RMSNorm(50).to(device, weight_dtype), torch.randn(2, 50, 7, device=device).bfloat16().mT
    torch.nn.init.normal_(layer.weight)
    total = (x + y).double()
    out = layer.increment_and_forward_(x, y)
    assert torch.equal(x.double(), total) and out.dtype == x.dtype
    torch.testing.assert_close(
        out.double(), total * (total.square().mean(-1, True) + 1e-6).rsqrt() * layer.weight, rtol=2**-8, atol=1e-6
    )


def test_rms_norm_gradients_through_two_increments():
    def twice(x, y, weight):
        x = x.clone()
        return fusedops.rmsnorm.rms_norm_add(x, fusedops.rmsnorm.rms_norm_add(x, y, weight), weight)

    assert torch.autograd.gradcheck(
        twice, [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 4), (2, 4), (4,))]
    )


def test_masked_matmul():
    a, b, keep = torch.randn(2, 3, 4), torch.randn(2, 4, 3), torch.eye(3, dtype=torch.bool)
    assert torch.equal(fusedops.masked_matmul(a, b, keep), torch.where(keep, a @ b, -torch.inf))
    assert torch.equal(fusedops.masked_matmul(a, b, keep.float()), a @ b + keep)
    with pytest.raises(ValueError, match="does not broadcast"):
        fusedops.masked_matmul(a, b, keep[:2])


def rotated(x, position, adjacents, dynamic):
    x, half = x.cpu().double().clone(), x.shape[-1] // 2
    for c in range(half):
        frequency = 500.0 ** (-c / half)
        if dynamic:
            kept = min(max((64 * frequency / (2 * math.pi) - 1) / 31, 0), 1)
            frequency *= (1 - kept) / 16 + kept
        i, j = (2 * c, 2 * c + 1) if adjacents else (c, c + half)
        turned = torch.complex(x[..., i], x[..., j]) * cmath.exp(1j * position * frequency / 2)
        x[..., i], x[..., j] = turned.real, turned.imag
    return x.float()


@pytest.mark.parametrize("heads", [((4,), (2,)), ((2, 20), (2, 1)), ((3,), "expanded")], ids=str)
@pytest.mark.parametrize("positions", ["slots", "first_seqpos", "seqpos"])
def test_rope_padded(place, heads, positions):
    q_heads, kv_heads = heads[0], (1,) if heads[1] == "expanded" else heads[1]
    mask = CacheMask.from_seqlens([2, 0, 1], 5, [3, 2, 4], device=place)
    mask.k_seqinfo.seqlen += 1
    slots, rows, adjacents = [2, 3, 4], [2, 3, 14], positions != "seqpos"
    given = {"slots": None, "first_seqpos": [10, 0, 30], "seqpos": [7, 1, 90]}[positions]
    expected = {"slots": slots, "first_seqpos": [12, 13, 34], "seqpos": given}[positions]
    xq, (xk, xv), caches = (
        torch.randn(shape, device=place)
        for shape in ((1, 3, *q_heads, 12), (2, 1, 3, *kv_heads, 12), (2, 1, 15, *kv_heads, 12))
    )
    want_caches = caches.cpu().clone()
    keys = [x.expand(-1, -1, *q_heads, -1) if heads[1] == "expanded" else x for x in (xk, xv, *caches)]
    settings = {
        "theta": 500.0,
        "linear_scale": 2.0,
        "use_dynamic_scaling": not adjacents,
        "dynamic_old_context_len": 64.0,
    }
    out = fusedops.rope_padded(
        xq,
        *keys,
        mask,
        adjacents=adjacents,
        **settings,
        **{positions: torch.tensor(given, device=place)} if given else {},
    )
    for token, (row, position) in enumerate(zip(rows, expected, strict=True)):
        torch.testing.assert_close(out[0, token].cpu(), rotated(xq[0, token], position, adjacents, not adjacents))
        want_caches[0, 0, row], want_caches[1, 0, row] = (
            rotated(xk[0, token], position, adjacents, not adjacents),
            xv[0, token],
        )
    torch.testing.assert_close(caches.cpu(), want_caches)


def test_rope_padded_refuses_before_it_writes():
    x, cache = torch.ones(1, 2, 1, 4), torch.zeros(1, 3, 1, 4)
    mask, short = (CacheMask.from_seqlens([2], 3, [length], device="cpu") for length in (2, 1))
    for error, cause, call in (
        (ValueError, "cache_v must have shape", lambda: fusedops.rope_padded(x, x, x, cache, x, mask)),
        (
            ValueError,
            "xk requires grad",
            lambda: fusedops.rope_padded(x, x.clone().requires_grad_(), x, cache, cache, mask),
        ),
        (ValueError, "not both", lambda: fusedops.rope_padded(x, x, x, cache, cache, mask, seqpos=x, first_seqpos=x)),
        (TypeError, "padded cache", lambda: fusedops.rope_padded(x, x, x, cache, cache, None)),
        (RuntimeError, "outside its sequence", lambda: fusedops.rope_padded(x, x, x, cache, cache, short)),
    ):
        with pytest.raises(error, match=cause):
            call()
    assert not cache.any()


def test_rope_padded_with_one_key_head_and_a_longer_expanded_cache(place):
    mask = CacheMask.from_seqlens([1, 1], 4, [2, 3], device=place)
    xq, (xk, xv) = torch.randn(1, 2, 3, 12, device=place), torch.randn(2, 1, 2, 1, 12, device=place)
    exact, longer = torch.zeros(2, 1, 8, 1, 12, device=place), torch.zeros(2, 1, 12, 1, 12, device=place)
    expected = fusedops.rope_padded(xq, xk, xv, *exact, mask)
    torch.testing.assert_close(fusedops.rope_padded(xq, xk, xv, *longer.expand(-1, -1, -1, 3, -1), mask), expected)
    assert exact.any() and torch.equal(longer[:, :, :8], exact) and not longer[:, :, 8:].any()


def test_masked_matmul_defers_to_a_mask_of_another_type():
    class Mask:
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            return function

    assert fusedops.masked_matmul(torch.ones(2, 2), torch.ones(2, 2), Mask()) is fusedops.masked_matmul
