"""The forms of `hopper/trials.py`: in the emulator, and on a GPU if there is one."""

import pytest
import torch

import fusedops
from fusedops._runtime import launch
from fusedops.fmha import _plan
from fusedops.fmha import attn_bias as masks
from fusedops.fmha._backends.hopper import fp8
from fusedops.fmha._backends.hopper.trials import Trial, trying

from . import test_extras, test_inference
from .harness import EMULATED, FP16, Target, check, poison_free_memory
from .test_conformance import BANDS

pytestmark = pytest.mark.parametrize(
    "target",
    [
        pytest.param(EMULATED, id="emulated", marks=pytest.mark.emulated),
        pytest.param(Target("hopper", "cuda"), id="gpu", marks=pytest.mark.hopper),
    ],
)


@pytest.fixture
def loaded(emulation, monkeypatch):
    """The names of the constants that some kernel was compiled with, other than as 0."""
    names, load = set(), launch.load

    def recording(variant, device):
        names.update(name for name, value in variant.constants if value)
        return load(variant, device)

    monkeypatch.setattr(launch, "load", recording)
    _plan.PLANS.clear()
    yield names
    _plan.PLANS.clear()


@pytest.mark.parametrize("band", ["causal", "bottom-right", "window"])
@pytest.mark.parametrize("lengths", [(400, 330), (270, 600)], ids=str)
def test_reversed_keys(target, loaded, band, lengths):
    slopes = torch.tensor([0.7, -0.4, 0.002], device=target.device)
    with trying(Trial(reversed_keys=True, shortcut=True)):
        check(target, *target.inputs(1, *lengths, 3, 64, FP16), BANDS[band], backward=False, alibi_slopes=slopes)
    assert "REVERSED_KEYS" in loaded


def test_reversed_keys_keep_their_dropout_pattern(target):
    q, k, v = target.inputs(1, 200, 300, 2, 64, FP16)
    options, outs = test_extras.extras(target, 2, ["alibi_slopes"]), []
    for trial in (Trial(), Trial(reversed_keys=True)):
        _plan.PLANS.clear(), torch.manual_seed(1)
        with trying(trial), fusedops.backend("hopper"):
            outs.append(fusedops.memory_efficient_attention(q, k, v, BANDS["bottom-right"], 0.5, **options))
    _plan.PLANS.clear()
    torch.testing.assert_close(*outs, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("dim, batch, kv_heads", [(64, 1, 4), (128, 3, 2), (256, 3, 1)])
def test_widening_ahead_changes_no_bit(target, loaded, monkeypatch, dim, batch, kv_heads):
    inputs, outs = fusedops.quantize_fp8(*target.inputs(batch, 130, 333, 4, dim, kv_heads=kv_heads)), []
    for early in (batch * kv_heads, min(kv_heads, 2)):
        monkeypatch.setattr(fp8, "_early_units", lambda *_, early=early: early)
        _plan.PLANS.clear(), poison_free_memory(target.device)
        with trying(Trial(widening_warps=2)), fusedops.backend("hopper"):
            outs.append(fusedops.memory_efficient_attention(*inputs, BANDS["bottom-right"]))
    assert torch.equal(*outs)


@pytest.mark.parametrize("cap", [21.0, 50.0, 1e4])
@pytest.mark.parametrize("dim", [64, 128])
def test_softcap_inside_and_beyond_the_polynomial(target, loaded, cap, dim):
    """In each head, late keys have a logit near one of `peaks`, and so leave the range that the first tile set."""
    peaks = torch.tensor([0.0, 0.2, 0.4, 0.5, 0.8, 30.0, -0.5, -1.0, -30.0], device=target.device) * min(cap, 50)
    q, k, v = target.inputs(1, 64, 500, len(peaks), dim, FP16)
    q[..., 0], k[..., 0], k[:, 300:420:7, :, 0] = dim**0.5, 0, peaks
    k[:, :300, 6, 0], k[:, 421:, 6, 0] = -0.42 * min(cap, 50), -0.6 * min(cap, 50)
    with trying(Trial(shortcut=True)):
        check(target, q, k, v, BANDS["bottom-right"], backward=False, softcap=cap)


@pytest.mark.parametrize("tokens, dim, page", [(1, 128, 16), (16, 40, 48)])
def test_decoding(target, loaded, tokens, dim, page):
    ends, starts = [130, 17, 400, 64, 90, 33, 200, 70], [21, 0, 300, 0, 89, 1, 0, 5]
    mask, rows = test_inference.paged([tokens, 1, 0, *[tokens] * 5], ends, page, target.device, starts)
    q, k, v = target.inputs(1, 6 * tokens + 1, rows, 4, dim, FP16, kv_heads=2)
    with trying(Trial(prefetch=True, by_slab=True, constant_page_size=True)):
        test_inference.check_forward(target, q, k, v, mask)
    assert {"PREFETCH", "BY_SLAB", "PAGE_SIZE"} <= loaded
