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


@needs_diffusers
@pytest.mark.parametrize("name", ["SanaLinearAttnProcessor2_0", "HunyuanAttnProcessor2_0"])
def test_a_processor_that_computes_something_else_stays(name):
    from diffusers.models import attention_processor

    layer = attention_processor.Attention(16, heads=2, dim_head=8, processor=getattr(attention_processor, name)())
    x = torch.randn(1, 9, 16)
    expected = layer(x)
    with pytest.warns(UserWarning, match=name):
        layer.set_processor(AttnProcessor())
    assert torch.equal(layer(x), expected)


@needs_diffusers
def test_ip_adapters():
    from diffusers.models.attention_processor import Attention

    # Loading an adapter makes a new processor of the same class for each layer that it leaves alone.
    assert type(AttnProcessor(eight_bits=True))().eight_bits and not type(AttnProcessor())().eight_bits
    x = torch.randn(1, 9, 16)
    with pytest.raises(NotImplementedError, match="set it first"):
        Attention(16, heads=2, dim_head=8, processor=AttnProcessor())(x, (x, [x]))
