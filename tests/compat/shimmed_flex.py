"""Run by `test_install.py` under the shim for PyTorch's FlexAttention."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fusedops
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
