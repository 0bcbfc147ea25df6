"""Our processor in diffusers' models."""

import pytest
import torch

from fusedops.fmha import _eight_bits
from fusedops.integrations.diffusers import AttnProcessor
from tests.support.diffusion_models import needs_diffusers, unet
from tests.support.flex import on_own_kernels


def dit(device):
    import diffusers

    model = diffusers.PixArtTransformer2DModel(
        2, 8, 4, 8, 1, cross_attention_dim=16, sample_size=8, caption_channels=24
    )
    inputs = {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([5, 9]),
        "encoder_hidden_states": torch.randn(2, 7, 24),
    }
    inputs["encoder_attention_mask"] = torch.arange(7) < torch.tensor([[7], [3]])
    return model.to(device).eval(), {name: x.to(device) for name, x in inputs.items()}


@needs_diffusers
@pytest.mark.parametrize("build", [unet, dit])
def test_the_processor(device, build):
    model, inputs = build(device)

    def run():
        out = model(**inputs).sample
        return out, torch.autograd.grad(out.square().mean(), next(model.parameters()))

    expected = run()
    model.set_attn_processor(AttnProcessor())
    torch.testing.assert_close(run(), expected, atol=2e-3 if device == "cuda" else 1e-4, rtol=1e-3)


@needs_diffusers
@on_own_kernels
def test_eight_bits(target, monkeypatch):
    from diffusers.models.attention_processor import Attention

    monkeypatch.setattr(_eight_bits, "_LEAST_WORK", 0)
    monkeypatch.setattr(_eight_bits, "_LEAST_PAIRS_PER_ROW", 0)
    layer = Attention(32, heads=2, dim_head=64, out_bias=False).to(target.device, torch.float16)
    x = target.randn(1, 200, 32, dtype=torch.float16) * 3
    with torch.no_grad():
        expected = layer(x).float()
        layer.set_processor(AttnProcessor(eight_bits=True))
        assert 0.005 < (layer(x) - expected).norm() / expected.norm() < 0.06
