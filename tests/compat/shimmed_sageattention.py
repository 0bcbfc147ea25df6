"""Run by `test_install.py` under the shim for SageAttention."""

import pytest
import sageattention
import torch
import torch.nn.functional as F

from fusedops._attention.routes import inquiries
from fusedops.fmha import _eight_bits

NAMES = ["sageattn", *(name for name in vars(sageattention) if name.startswith("sageattn_qk"))]


@pytest.fixture
def eight_bits_pay(monkeypatch):
    monkeypatch.setattr(inquiries, "has_own_kernels", lambda *_: True)
    monkeypatch.setattr(_eight_bits, "_gains", lambda *_: True)


def error(got, wanted):
    return ((got.float() - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("name", NAMES)
def test_each_function_gives_the_output_and_the_lse(device, eight_bits_pay, calls, name, layout):
    q, k, v = (torch.randn(2, heads, 256, 64, device=device).bfloat16() for heads in (4, 2, 2))
    k += 3
    given = (x.transpose(1, 2) if layout == "NHD" else x for x in (q, k, v))
    out, lse = getattr(sageattention, name)(*given, tensor_layout=layout, is_causal=True, sm_scale=0.1, return_lse=True)
    q, k, v = q.float(), k.float().repeat_interleave(2, 1), v.float().repeat_interleave(2, 1)
    scores = (q @ k.mT * 0.1).masked_fill(torch.ones(256, 256, device=device).triu(1) > 0, -torch.inf)
    assert error(out.transpose(1, 2) if layout == "NHD" else out, scores.softmax(3) @ v) < 0.05
    assert error(lse, scores.logsumexp(3)) < 0.02
    assert (calls[0].q.dtype == torch.int8) == ("fp16" not in name)


def test_comfyuis_mask_is_honoured_and_small_calls_keep_16_bits(device, calls):
    q, mask = torch.randn(1, 2, 40, 64, device=device).half(), torch.rand(1, 1, 40, 40, device=device) > 0.5
    for given in (mask, None):
        out = sageattention.sageattn(q, q, q, attn_mask=given, is_causal=False, tensor_layout="HND")
        assert error(out, F.scaled_dot_product_attention(*[q.float()] * 3, given)) < 1e-3
    with pytest.raises(ValueError, match="tensor_layout"):
        sageattention.sageattn(q, q, q, "BHND")


@pytest.mark.parametrize("backend", ["sage", "sage_varlen", "_sage_qk_int8_pv_fp16_triton"])
def test_wan_through_diffusers(device, eight_bits_pay, calls, backend):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "text_dim": 32, "ffn_dim": 64, "num_layers": 1}
    model = diffusers.WanTransformer3DModel(**sizes).to(device, torch.bfloat16).eval()
    video, text = (torch.randn(shape, device=device).bfloat16() for shape in ((1, 16, 2, 16, 16), (1, 12, 32)))
    with torch.no_grad():
        wanted = model(video, torch.tensor([500], device=device), text).sample
        model.set_attention_backend(backend)
        got = model(video, torch.tensor([500], device=device), text).sample
        model.set_attention_backend("native")
    assert error(got, wanted.float()) < 0.02 and len(calls) == 2
