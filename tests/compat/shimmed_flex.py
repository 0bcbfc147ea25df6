"""Run by `test_install.py` under the shim for PyTorch's FlexAttention."""

import functools

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusedops
from fusedops._attention.routes import operators
from fusedops.flex import _functions


@pytest.fixture
def requests(monkeypatch):
    seen, attend = [], _functions.attend
    monkeypatch.setattr(_functions, "attend", lambda request: seen.append(request) or attend(request))
    return seen


@pytest.mark.parametrize("compiled", [False, True])
def test_a_program_for_pytorchs_runs_on_ours(device, requests, compiled):
    assert create_block_mask is fusedops.create_block_mask
    q = torch.randn(1, 2, 40, 16, device=device, requires_grad=True)
    mask = create_block_mask(lambda b, h, q, k: q >= k, B=None, H=None, Q_LEN=40, KV_LEN=40, device=device)
    attention = torch.compile(flex_attention, fullgraph=True, backend="aot_eager") if compiled else flex_attention
    out = attention(q, q, q, block_mask=mask, kernel_options={"BLOCK_M": 64})
    wanted = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.sum(), q)) for x in (out, wanted)), atol=1e-4, rtol=1e-4)
    assert requests


def test_fp8_stays_with_pytorch(monkeypatch):
    monkeypatch.setitem(fusedops.compat._flex._pytorchs, "flex_attention", lambda *_: "theirs")
    q = torch.randn(1, 1, 16, 16).to(torch.float8_e4m3fn)
    assert flex_attention(q, q, q) == "theirs"


def test_transformers_flex_attention(device, requests):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, vocab_size=99, initializer_range=0.2)
    model = transformers.AutoModel.from_config(config, attn_implementation="flex_attention").to(device).eval()
    tokens = torch.randint(99, (2, 20), device=device)
    real = torch.arange(20, device=device) < torch.tensor([[20], [9]], device=device)
    with torch.no_grad(), torch.compiler.set_stance("default" if device == "cuda" else "force_eager"):
        ours = model(tokens, real)[0]
    model.set_attn_implementation("eager")
    torch.testing.assert_close(ours[real], model(tokens, real)[0][real], atol=1e-4, rtol=1e-4)
    assert requests


@pytest.mark.parametrize("form", ["list", "function", "neither"])
def test_a_policy_that_keeps_pytorchs_flex_keeps_ours(monkeypatch, device, form):
    kept = [torch._higher_order_ops.flex_attention] if form != "neither" else []
    policy = kept if form == "list" else lambda context, operator, *_, **__: operator in kept
    passes, plan_for = [], operators.plan_for
    monkeypatch.setattr(operators, "plan_for", lambda *arguments: passes.append(1) or plan_for(*arguments))
    q, slope = (
        torch.randn(1, 2, 40, 16, device=device, requires_grad=True),
        torch.rand(2, device=device).requires_grad_(),
    )
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 40, 40, device=device)

    def layer(x):
        return flex_attention(x, x, x, lambda s, b, h, q, k: s + slope[h] * (k - q), mask).sin()

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    results = layer(q), checkpoint(layer, q, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), (q, slope)) for out in results))
    assert len(passes) == 1 + (form == "neither")
