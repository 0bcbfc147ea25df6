"""A large boolean bias goes through the tile mask."""

import pytest
import torch

import fusedops
from fusedops._attention.backends.hopper import tuning
from fusedops._attention.backends.hopper.block_mask import tile_mask
from tests.support.attention import check
from tests.support.flex import ON_GPU, on_own_kernels

LENGTH = 1100 if ON_GPU else 200


@pytest.fixture
def builds(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(tuning, "LEAST_SCORES_FOR_TILES", 0)
    found, build = [], tile_mask.Builder.__call__
    monkeypatch.setattr(tile_mask.Builder, "__call__", lambda *arguments: found.append(1) or build(*arguments))
    return found


@on_own_kernels
@pytest.mark.parametrize("kind", ["whole", "shared", "padding", "with sinks and softcap"])
def test_it_is_right_and_hides_nan(target, builds, kind):
    shape = {"shared": (LENGTH, LENGTH + 7), "padding": (2, 1, 1, LENGTH + 7)}.get(kind, (2, 4, LENGTH, LENGTH + 7))
    bias = torch.rand(shape, device=target.device) < 0.7
    bias[..., 50:150] = False
    q, k, v = target.inputs(2, LENGTH, LENGTH + 7, 4, 64, kv_heads=2)
    hidden = [x.index_fill(1, torch.arange(50, 150, device=x.device), torch.nan) for x in (k, v)]
    sinks = torch.randn(4, device=target.device, requires_grad=True)
    check(target, q, *hidden, bias, clean=(q, k, v), **{"sinks": sinks, "softcap": 20.0} if "sinks" in kind else {})
    assert len(builds) == 3


@on_own_kernels
def test_with_a_causal_mask(target, builds):
    bias = torch.rand(LENGTH, LENGTH + 90, device=target.device) < 0.5
    mask = fusedops.fmha.attn_bias.LowerTriangularMaskWithTensorBias(bias)
    check(target, *target.inputs(1, LENGTH, LENGTH + 90, 2, 64), mask)
    assert len(builds) == 3
