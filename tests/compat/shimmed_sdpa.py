"""Runs under `--with sdpa`."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import fusedops
from fusedops._attention.routes import inquiries
from fusedops.compat import _sdpa

PYTORCHS = torch._C._nn.scaled_dot_product_attention


@pytest.fixture
def on_hopper(monkeypatch):
    """Where every call is large enough to be ours."""
    monkeypatch.setattr(inquiries, "is_available", lambda *_: True)
    monkeypatch.setattr(_sdpa, "_LEAST_WORK", 1)


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)


def test_only_large_calls_on_hopper_are_ours(monkeypatch):
    def is_ours(*shape, dtype=torch.bfloat16):
        x = torch.empty(shape, dtype=dtype, device="meta")
        return _sdpa._is_ours(x, x, x, None, False)

    assert not is_ours(8, 16, 2048, 64)
    monkeypatch.setattr(inquiries, "is_available", lambda *_: True)
    assert is_ours(8, 16, 2048, 64) and is_ours(256, 12, 197, 64)
    assert not (is_ours(1, 12, 197, 64) or is_ours(8, 1, 4096, 512) or is_ours(8, 16, 2048, 64, dtype=torch.float64))
    with sdpa_kernel(SDPBackend.MATH):
        assert not is_ours(8, 16, 2048, 64)


def test_a_forced_backend_takes_any_call_or_says_why_not(calls):
    inputs = torch.randn(3, 2, 2, 5, 8)
    expected = attend(*inputs)
    assert not calls
    with fusedops.backend("torch"):
        torch.testing.assert_close(attend(*inputs), expected)
    assert len(calls) == 1
    with fusedops.backend("hopper"), pytest.raises(ValueError, match="No backend chosen by"):
        attend(*inputs)


@pytest.mark.parametrize("mask", [None, torch.bool, torch.float32])
@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("heads_first", [True, False])
def test_the_result_has_the_layout_of_the_queries(device, on_hopper, calls, heads_first, kv_heads, mask):
    q, k, v = (
        torch.randn(2, n, heads, 8, device=device).transpose(1, 2) for n, heads in ((5, 4), *[(7, kv_heads)] * 2)
    )
    q, k, v = ((x.contiguous() if heads_first else x).requires_grad_() for x in (q, k, v))
    mask = mask and (torch.randn(2, 1, 5, 7, device=device) > -1).to(mask)
    results = [f(q, k, v, mask, enable_gqa=True) for f in (F.scaled_dot_product_attention, PYTORCHS)]
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.square().sum(), (q, k, v))) for out in results])
    assert results[0].stride() == q.stride() and len(calls) == 1


def test_what_we_refuse_gets_pytorchs_answer(on_hopper):
    q = torch.randn(2, 2, 5, 8)
    with pytest.raises(RuntimeError, match="same dtype"):
        F.scaled_dot_product_attention(q, q.double(), q)


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("imported_early", [True, False])
def test_a_causal_bias_is_still_recognised(ours, imported_early):
    q, k, bias = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8), causal_lower_right(3, 7)
    with fusedops.backend("torch") if ours else contextlib.nullcontext():
        out = (PYTORCHS if imported_early else F.scaled_dot_product_attention)(q, k, k, bias)
    torch.testing.assert_close(out, PYTORCHS(q, k, k, torch.ones(3, 7, dtype=torch.bool).tril(4)))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mode_still_recognises_the_function(on_hopper, compiled):
    """As diffusers skips a layer's attention."""

    class Skip(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            return arguments[2] if function is F.scaled_dot_product_attention else function(*arguments, **options or {})

    q, k, v = torch.randn(3, 1, 2, 5, 8)
    torch.compiler.reset()
    with Skip():
        out = (torch.compile(attend, backend="aot_eager") if compiled else attend)(q, k, v)
    assert torch.equal(out, v)


def test_nested_tensors_and_subclasses_stay_pytorchs(on_hopper, calls):
    class Marked(torch.Tensor):
        pass

    parts = [torch.randn(3, 2, 8), torch.randn(5, 2, 8)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    alone = parts[1].transpose(0, 1)
    torch.testing.assert_close(F.scaled_dot_product_attention(x, x, x).unbind()[1], PYTORCHS(alone, alone, alone))
    assert type(attend(*[alone.as_subclass(Marked)] * 3)) is Marked and not calls


@pytest.mark.parametrize("default_device, dynamic", [(False, True), (True, False)])
def test_compiled_code_calls_our_operator(on_hopper, default_device, dynamic):
    graphs, inputs = [], torch.randn(3, 2, 2, 5, 8).unbind()
    torch.compiler.reset()
    compiled = torch.compile(
        attend, fullgraph=True, dynamic=dynamic, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    with torch.device("cpu") if default_device else contextlib.nullcontext():
        torch.testing.assert_close(compiled(*inputs), PYTORCHS(*inputs, is_causal=True, scale=0.3))
    assert "fusedops" in graphs[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_programs_that_leave_python_do_not_need_us(on_hopper):
    class Model(torch.nn.Module):
        def forward(self, q):
            return attend(q, q, q)

    q = torch.randn(2, 2, 5, 8)
    programs = [torch.export.export(Model(), (q,), strict=strict).module() for strict in (False, True)]
    programs.append(torch.fx.symbolic_trace(Model()))
    if hasattr(torch.jit, "trace"):  # later releases drop TorchScript
        programs += [torch.jit.trace(Model(), q), torch.jit.script(Model())]
    for program in programs:
        assert not re.search(r"fusedops[.:]", str(getattr(program, "inlined_graph", program.graph)))
        torch.testing.assert_close(program(q), attend(q, q, q))


def assert_same_as_plain(run, parameters, calls, expected_calls):
    def step():
        out = run()
        return out, torch.autograd.grad(out.square().mean(), parameters)

    with sdpa_kernel(SDPBackend.MATH):
        expected = step()
    assert not calls
    torch.testing.assert_close(step(), expected, atol=1e-4, rtol=1e-3)
    assert len(calls) == expected_calls


def test_multihead_attention(device, on_hopper, calls):
    layer, x = torch.nn.MultiheadAttention(32, 4, batch_first=True).to(device), torch.randn(2, 9, 32, device=device)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [4]], device=device)
    assert_same_as_plain(lambda: layer(x, x, x, padding, need_weights=False)[0], list(layer.parameters()), calls, 1)


def test_timms_vit(device, on_hopper, calls):
    model = pytest.importorskip("timm").create_model("vit_tiny_patch16_224", img_size=48, depth=2).to(device)
    images = torch.randn(2, 3, 48, 48, device=device)
    assert_same_as_plain(lambda: model(images), list(model.parameters()), calls, 2)
