"""Tiny models of diffusers."""

import importlib.util

import pytest
import torch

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


def flux(device):
    import diffusers

    model = diffusers.FluxTransformer2DModel(1, 4, None, 1, 1, 16, 2, 32, 32, axes_dims_rope=(4, 4, 8))
    inputs = [torch.randn(shape, device=device) for shape in ((2, 16, 4), (2, 7, 32), (2, 32), (2,), (16, 3), (7, 3))]
    return model.to(device).eval(), inputs
