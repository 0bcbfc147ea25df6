"""Beyond 256 keys, the backward's products subtract the LSE and delta: see `statistics_in_product.cuh`."""

import pytest
import torch

import fusedops
from fusedops.fmha import attn_bias as masks
from tests.support.attention import BF16, check, everywhere
from tests.support.masks import BANDS

SIZES = [(64,), (128,), (40,), (96,)]


@everywhere("dim", SIZES)
@pytest.mark.parametrize("scale, size", [(1e-29, 2.0**46), (1e-29, 1.0), (1e29, 2.0**-50)])
def test_the_lse_is_divided_by_any_scale(target, dim, scale, size):
    q, k, v = target.inputs(1, 70, 270, 1, dim, BF16)
    check(target, q * size, k * size, v, scale=scale)


@everywhere("dim", SIZES)
def test_a_large_lse_keeps_its_digits(target, dim):
    """Scores lie near 1000. V is the identity, so the output holds the forward's weights, and dV the backward's."""
    q, k, _ = target.inputs(1, dim, 270, 1, dim, BF16)
    q[..., 0], k[..., 0] = 10, 100 * dim**0.5
    v = torch.eye(270, dim, dtype=BF16, device=target.device)[None, :, None].requires_grad_()
    with fusedops.backend("hopper"):
        weights = fusedops.memory_efficient_attention(q, k, v)
    (dv,) = torch.autograd.grad(weights, v, v.detach()[:, :dim])
    rebuilt = dv[:, :dim].transpose(1, 3)
    assert (rebuilt - weights).norm() < 0.005 * weights.norm()


@everywhere("dim", SIZES)
@pytest.mark.parametrize("with_sinks", [False, True])
def test_rows_without_keys(target, dim, with_sinks):
    """A sink's gradient is one number, which the plain version may get right by luck. So there are several heads."""
    heads = 4 if with_sinks else 1
    sinks = {"sinks": torch.full((heads,), 3.0, device=target.device, requires_grad=True)} if with_sinks else {}
    inputs = target.inputs(1, 340, 270, heads, dim, BF16)
    _, _, dq, *_ = check(target, *inputs, BANDS["bottom-right"], lse_gradient=True, **sinks)
    assert not dq[:, :70].any()


@everywhere("dim", SIZES)
def test_nan_in_the_statistics_of_a_neighbour(target, dim):
    mask = masks.BlockDiagonalMask.from_seqlens([70, 30], [270, 20])
    q, k, v = target.inputs(1, 100, 290, 1, dim, BF16)
    d_out = torch.randn_like(q)

    def gradients_of_the_first():
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        with fusedops.backend("hopper"):
            out = fusedops.memory_efficient_attention(*leaves, mask)
        dq, dk, dv = torch.autograd.grad(out, leaves, d_out)
        return dq[:, :70], dk[:, :270], dv[:, :270]

    clean = gradients_of_the_first()
    q[:, 70:] = d_out[:, 70:] = torch.nan
    torch.testing.assert_close(gradients_of_the_first(), clean)
