"""What serving engines ask of FlashAttention-3's functions: sinks, `out`, FP8 appending, and warm steps."""

import pytest
import torch

import fusedops
from fusedops import flash_attn_interface as fa3
from fusedops._attention.cache import direct
from fusedops._attention.quantization.formats import FP8
from tests.support.attention import FP16, HOPPER
from tests.support.cache_steps import CASES, PAGES, check, step

PACKED = {"cu_seqlens_q": [0, 1, 2], "max_seqlen_q": 1}


def forms(target):
    """Each function, with arguments that mean the same two sequences."""
    q, k, v = target.inputs(2, 3, 200, 4, 64, FP16, kv_heads=2)
    offsets = torch.arange(3, dtype=torch.int32, device=q.device)
    packed = (*(x.flatten(0, 1) for x in (q, k, v)), 3 * offsets, 200 * offsets, 3, 200)
    return (q, k, v), {
        fa3.flash_attn_func: (q, k, v),
        fa3.flash_attn_varlen_func: packed,
        fa3.flash_attn_with_kvcache: (q, k, v),
    }


@pytest.mark.parametrize("name", ["sinks", "s_aux"])
def test_sinks(target, name):
    inputs, functions = forms(target)
    sinks = torch.randn(4, device=target.device) + 5
    with fusedops.backend("torch"):
        expected = fusedops.memory_efficient_attention(*(x.double() for x in inputs), sinks=sinks.double())
    for function, arguments in functions.items():
        torch.testing.assert_close(
            function(*arguments, **{name: sinks}).view_as(expected).double(), expected, atol=5e-4, rtol=2e-3
        )
    with pytest.raises(ValueError, match="sinks and s_aux"):
        fa3.flash_attn_func(*inputs, sinks=sinks, s_aux=sinks)


def test_out_receives_the_output_whatever_its_layout(target):
    for function, (q, *rest) in forms(target)[1].items():
        expected, own = function(q, *rest), q.clone()
        for query, out in [
            (q, q.clone()),
            (q, q.clone()),
            (q, q.repeat_interleave(2, -1)[..., ::2]),
            (q, q.float()),
            (own, own),
        ]:
            version = out._version
            assert function(query, *rest, out=out) is out
            assert torch.equal(out.to(FP16), expected) and out._version > version


@pytest.mark.emulated
def test_our_kernels_write_to_out_themselves(monkeypatch):
    q, k, v = torch.randn(3, 1, 70, 2, 64).half()
    with fusedops.backend("hopper"):
        expected, out = fa3.flash_attn_func(q, k, v), torch.empty_like(q)
        monkeypatch.setattr(torch.Tensor, "copy_", None)
        assert torch.equal(fa3.flash_attn_func(q, k, v, out=out), expected)


def test_a_gradient_passes_through_out():
    q, k, v = torch.randn(3, 1, 9, 2, 16).requires_grad_()
    grads = [
        torch.autograd.grad(fa3.flash_attn_func(q, k, v, out=out).sum(), q)[0] for out in (None, torch.empty_like(q))
    ]
    assert torch.equal(*grads)


@pytest.mark.parametrize("out", [torch.empty(2, 1, 4, 32), torch.empty(64).expand(2, 1, 4, 64), [0]])
def test_a_bad_out_leaves_the_cache_unchanged(out):
    arguments = step(HOPPER._replace(backend="torch", device="cpu"))
    before = arguments["k_cache"].clone()
    with pytest.raises((TypeError, ValueError), match=r"^out "):
        fa3.flash_attn_with_kvcache(**arguments, out=out)
    assert torch.equal(arguments["k_cache"], before)


@pytest.mark.parametrize("more", [{}, {**PAGES, "pairs": 24}, {"pairs": 32, "rotary_interleaved": False}])
def test_appending_to_an_fp8_cache_quantises(target, more):
    real = step(target, new=3, causal=True, **more)
    real["v"][0, 0, 0, :2] = torch.tensor([6e4, -6e4])
    descales = {f"{name}_descale": (torch.rand(2, 2, device=target.device) + 1) / 64 for name in "kv"}
    codes = {name: torch.zeros_like(real[name], dtype=FP8) for name in ("k_cache", "v_cache")}
    out = fa3.flash_attn_with_kvcache(**real | codes | descales)

    exact = {name: x.double() if name in ("q", "k", "v") else x for name, x in real.items()}
    for name in "kv":
        exact[name] = exact[name] / descales[f"{name}_descale"][:, None, :, None]
        exact[f"{name}_cache"] = torch.zeros_like(real[f"{name}_cache"], dtype=torch.float64)
    with fusedops.backend("torch"):
        fa3.flash_attn_with_kvcache(**exact)
        again = fa3.flash_attn_with_kvcache(**real | {name: x.clone() for name, x in codes.items()} | descales)
    for name, written in codes.items():
        wanted = exact[name].clamp(-448, 448)
        nearest = wanted.float().to(FP8).double()
        assert ((written.double() - wanted).abs() <= 1.001 * (nearest - wanted).abs() + 1e-4).all(), name
    torch.testing.assert_close(out, again, atol=5e-3, rtol=5e-3)


@pytest.fixture
def direct_steps(monkeypatch):
    steps, run = [], direct.DirectStep.run
    monkeypatch.setattr(direct.DirectStep, "run", lambda *x: steps.append(None) or run(*x))
    return steps


@pytest.mark.hopper
@pytest.mark.parametrize(
    "case", [name for name in CASES if "chunks" not in name and "rows of a page table" not in name]
)
def test_warm_steps(direct_steps, case):
    for _ in range(3):
        check(step(HOPPER, **CASES[case]))
    assert direct_steps


def test_a_warm_step_that_only_reads_follows_the_lengths(direct_steps, target):
    for lengths in ([30, 7], [1, 48], [20, -1]):
        arguments = step(target, new=0, **PAGES, **PACKED, cache_seqlens=lengths)
        arguments["q"] = arguments["q"][:, 0]
        out = fa3.flash_attn_with_kvcache(**arguments)
        with fusedops.backend("torch"):
            torch.testing.assert_close(out, fa3.flash_attn_with_kvcache(**arguments), atol=2e-3, rtol=2e-3)
    assert not out[1].any() and bool(direct_steps) == (target.backend == "hopper")
