"""Our processor in diffusers' models."""

import importlib.util

import pytest
import torch

from fusedops.fmha import _eight_bits
from fusedops.integrations.diffusers import AttnProcessor

from ..flex.harness import on_own_kernels

needs_diffusers = pytest.mark.skipif(not importlib.util.find_spec("diffusers"), reason="needs diffusers")


def unet(device):
    import diffusers

    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = diffusers.UNet2DConditionModel(
        8, block_out_channels=(32, 32), layers_per_block=1, cross_attention_dim=24, **blocks
    )
    inputs = {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor(5),
        "encoder_hidden_states": torch.randn(2, 7, 24),
    }
    inputs["encoder_attention_mask"] = torch.arange(7) < torch.tensor([[7], [3]])
    return model.to(device).eval(), {name: x.to(device) for name, x in inputs.items()}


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


def flux(device):
    import diffusers

    model = diffusers.FluxTransformer2DModel(1, 4, None, 1, 1, 16, 2, 32, 32, axes_dims_rope=(4, 4, 8))
    inputs = [torch.randn(shape, device=device) for shape in ((2, 16, 4), (2, 7, 32), (2, 32), (2,), (16, 3), (7, 3))]
    return model.to(device).eval(), inputs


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
