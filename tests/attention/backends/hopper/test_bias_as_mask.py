"""Masks as model code passes them: boolean, -inf or the lowest finite number, and often the same for all queries."""

import pytest
import torch

import fusedops
from fusedops._attention.backends.hopper import choice, tuning
from fusedops._attention.backends.hopper.block_mask import bias_as_mask
from tests.support.attention import BF16, FP16, check
from tests.support.flex import ON_GPU, on_own_kernels

LENGTH = 1100 if ON_GPU else 140
KEYS = LENGTH + 60


@pytest.fixture(params=["tiles", "bias"])
def gates(request, monkeypatch):
    """Sends every call one way. It lists what each packing found: None for booleans, or whether the bias is general."""
    monkeypatch.setattr(tuning, "LEAST_KEYS_FOR_TILES", 0 if request.param == "tiles" else 1 << 30)
    monkeypatch.setattr(tuning, "LEAST_SCORES_FOR_TILES", {False: 0, True: 0})
    monkeypatch.setattr(choice, "kernel_for", lambda _: choice.FORWARD)
    fusedops._runtime.plan_cache.forget_plans()
    found, pack = [], bias_as_mask._Packer.__call__

    def noting(*arguments):
        call, gate = pack(*arguments)
        found.append(gate if gate is None else bool(gate))
        return call, gate

    monkeypatch.setattr(bias_as_mask._Packer, "__call__", noting)
    yield lambda verdict, packings=3: found == [verdict] * packings * (request.param == "tiles")
    fusedops._runtime.plan_cache.forget_plans()


def additive(visible, dtype=BF16, hiding=-torch.inf):
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, hiding)


def check_with_nan_in_hidden_keys(target, bias, dim=64, dtype=BF16, keys=KEYS, **extras):
    q, k, v = target.inputs(2, LENGTH, keys, 2 + 2 * ON_GPU, dim, dtype, kv_heads=1 + ON_GPU)
    hidden = [x.index_fill(1, torch.arange(50, 130, device=x.device), torch.nan) for x in (k, v)]
    check(target, q, *hidden, bias, clean=(q, k, v), **extras)


def drawn(target, *shape):
    visible = torch.rand(shape, device=target.device) < 0.7
    visible[..., 50:130] = False
    return visible


@on_own_kernels
@pytest.mark.parametrize("kind", ["by head", "unaligned", "padding", "with sinks and softcap"])
def test_booleans(target, gates, kind):
    keys = KEYS + 3 * (kind == "unaligned")
    outer = {"unaligned": (LENGTH,), "padding": (2, 1, 1)}.get(kind, (2, 2 + 2 * ON_GPU, LENGTH))
    sinks = torch.randn(2 + 2 * ON_GPU, device=target.device, requires_grad=True)
    extras = {"sinks": sinks, "softcap": 20.0} if "sinks" in kind else {}
    check_with_nan_in_hidden_keys(target, drawn(target, *outer, keys), keys=keys, **extras)
    assert gates(None)


@on_own_kernels
@pytest.mark.parametrize("rows, dim", [(1, 64), (LENGTH, 128), (1, 128), (1, 192), *[(LENGTH, 256)] * ON_GPU])
def test_minus_infinity(target, gates, rows, dim):
    visible = drawn(target, 2, 1, rows, KEYS)
    visible[1, :, -1] = False
    check_with_nan_in_hidden_keys(target, additive(visible), dim)
    assert gates(False)


@on_own_kernels
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_padding_with_the_lowest_number(target, gates, dtype):
    ends = torch.tensor([KEYS, 70], device=target.device).view(2, 1, 1, 1)
    bias = additive(torch.arange(KEYS, device=target.device) < ends, dtype, torch.finfo(dtype).min)
    check(target, *target.inputs(2, LENGTH, KEYS, 2, 64, dtype), bias)
    assert gates(False)


@on_own_kernels
@pytest.mark.parametrize("rows", [1, LENGTH])
@pytest.mark.parametrize("exception", [-2.0, 90.0])
def test_one_other_element_makes_it_a_bias(target, gates, rows, exception):
    bias = additive(drawn(target, 2, 1, rows, KEYS))
    bias[1, 0, -1, -1] = exception
    check_with_nan_in_hidden_keys(target, bias)
    assert gates(True)


@on_own_kernels
def test_a_row_of_the_lowest_number_gives_the_mean_of_the_values(target, gates):
    visible = torch.ones(LENGTH, KEYS, dtype=torch.bool, device=target.device).tril(-1)
    q, k, v = (x.requires_grad_() for x in target.inputs(1, LENGTH, KEYS, 2, 64))
    with fusedops.backend(target.backend):
        for _ in range(2):
            out = fusedops.memory_efficient_attention(q, k, v, additive(visible, hiding=torch.finfo(BF16).min))
        (dv,) = torch.autograd.grad(out[:, 0].sum(), v)
    torch.testing.assert_close(out[:, 0], v.mean(1), atol=2e-3, rtol=2e-2)
    torch.testing.assert_close(dv, torch.full_like(v, 1 / KEYS))
    assert gates(True)


@on_own_kernels
@pytest.mark.parametrize("rows", [1, LENGTH])
def test_with_a_causal_mask(target, gates, rows):
    bias = additive(torch.rand(rows, KEYS, device=target.device) < 0.5)
    check(
        target, *target.inputs(1, LENGTH, KEYS, 2, 64), fusedops.fmha.attn_bias.LowerTriangularMaskWithTensorBias(bias)
    )
    assert gates(False)


@on_own_kernels
@pytest.mark.parametrize("dim", [64, *[256] * ON_GPU])
def test_few_queries_take_tiles_in_the_backward_pass(target, gates, dim):
    q, k, v = target.inputs(2, 3, KEYS, 2, dim, kv_heads=1)
    hidden = [x.index_fill(1, torch.arange(50, 130, device=x.device), torch.nan) for x in (k, v)]
    check(target, q, *hidden, drawn(target, 2, 1, 1, KEYS), clean=(q, k, v))
    assert gates(None, packings=1)


@on_own_kernels
def test_a_learned_bias_that_all_queries_share(target):
    bias = target.randn(2, 2, 1, KEYS).requires_grad_()
    check(target, *target.inputs(2, LENGTH, KEYS, 2, 128), bias)
