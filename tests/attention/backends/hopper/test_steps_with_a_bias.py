"""Decoding steps with a bias or a boolean mask, on both kernels that take them."""

import pytest
import torch

import fusedops
from fusedops._attention.backends.hopper import choice, tuning
from tests.support.attention import BF16, HOPPER, check, everywhere

KEYS = 777
SIZES = [(3, 5, 64), (1, 5, 128), (16, 1, 256), (1, 1, 40)]


@pytest.fixture(params=[choice.RAGGED, choice.DECODING], autouse=True)
def kernel(request, ragged, monkeypatch):
    """Either one splits the keys, however few they are."""
    monkeypatch.setattr(choice, "_fastest", lambda _: request.param)
    monkeypatch.setattr(tuning, "LEAST_SPLIT_TILES", 1)
    return request.param


def biases(batch, heads, q_len, device):
    keys = torch.arange(KEYS, device=device)
    visible = keys < torch.randint(1, KEYS // 2, (batch, 1, 1, 1), device=device)
    additive = torch.randn(batch, heads, KEYS, q_len, device=device).to(BF16).mT
    return {
        "padding": visible,
        "scattered by head": torch.rand(batch, heads, q_len, KEYS, device=device) < 0.002,
        "additive by head": additive.masked_fill(~visible, -torch.inf),
        "padding on the left": torch.zeros_like(visible, dtype=BF16).masked_fill(~visible.flip(3), -torch.inf),
    }


@everywhere(
    "kind, q_len, group, dim",
    [
        (kind, *sizes)
        for sizes in ((3, 5, 64), (1, 5, 128), (16, 1, 256), (1, 1, 40))
        for kind in biases(1, 1, 1, "cpu")
    ],
    emulated=5,
)
def test_hidden_keys_may_hold_nan(target, kind, q_len, group, dim):
    q, k, v = target.inputs(2, q_len, KEYS, 2 * group, dim, kv_heads=2)
    bias = biases(2, 2 * group, q_len, q.device)[kind].expand(2, 2 * group, q_len, KEYS)
    shown = bias if bias.dtype == torch.bool else bias > -torch.inf
    unseen = ~shown.unflatten(1, (2, group)).any(2).any(2).mT[..., None]
    dirty = [x.masked_fill(unseen, torch.nan) for x in (k, v)]
    check(target, q, *dirty, bias, clean=(q, k, v), backward=False)


@everywhere("dim", [(64,), (128,)])
def test_the_lowest_number_swallows_the_scores(target, dim):
    """So a row of it gives the mean of the values, also through the merge of the splits."""
    q, k, v = target.inputs(2, 3, KEYS, 10, dim, kv_heads=2)
    bias = torch.full((1, 1, 3, 1), torch.finfo(BF16).min, dtype=BF16, device=q.device).expand(2, 10, 3, KEYS)
    with fusedops.backend("hopper"):
        out = fusedops.memory_efficient_attention(q, k, v, bias)
    mean = v.float().mean(1, keepdim=True).repeat_interleave(5, 2).expand_as(out)
    torch.testing.assert_close(out.float(), mean, atol=2e-3, rtol=1e-2)


@everywhere("dim", [(64,), (256,)])
def test_with_a_causal_mask_softcap_and_sinks(target, dim):
    q, k, v = target.inputs(2, 4, KEYS, 4, dim, kv_heads=1)
    bias = fusedops.fmha.attn_bias.LowerTriangularMaskWithTensorBias(target.randn(2, 4, 4, KEYS))
    check(target, q, k, v, bias, backward=False, softcap=4.0, sinks=torch.randn(4, device=q.device))


@pytest.mark.hopper
def test_more_rows_than_a_tile(kernel):
    if kernel == choice.DECODING:
        pytest.skip("the decoding kernel takes a bias for one tile of rows")
    q, k, v = HOPPER.inputs(2, 16, KEYS, 10, 256, kv_heads=2)
    check(HOPPER, q, k, v, biases(2, 10, 16, q.device)["additive by head"], backward=False)
