"""Steps of diffusers models on the wall clock, with our processor and with the default one. The weights are random."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fusedops import compat
from fusedops.integrations.diffusers import AttnProcessor

from .results import Row
from .timing import wall_us_in_turns


class Case(NamedTuple):
    title: str
    kind: str
    settings: dict[str, Any]
    latents: tuple[int, ...]
    text: tuple[int, ...]


CASES = [
    Case(
        "PixArt DiT, 2 images of 1024",
        "PixArtTransformer2DModel",
        {"caption_channels": 4096, "use_additional_conditions": False},
        latents=(2, 4, 128, 128),
        text=(2, 120, 4096),
    ),
    Case(
        "Stable Diffusion 2 UNet, 4 images of 768",
        "UNet2DConditionModel",
        {"attention_head_dim": (5, 10, 20, 20), "cross_attention_dim": 1024, "use_linear_projection": True},
        latents=(4, 4, 96, 96),
        text=(4, 77, 1024),
    ),
]


def rows(cases: Sequence[Case] = CASES, device: str = "cuda", dtype: torch.dtype = torch.bfloat16) -> Iterator[Row]:
    import diffusers
    from diffusers.models.attention_processor import AttnProcessor2_0

    processors = {"auto": AttnProcessor(), "sdpa": AttnProcessor2_0()}
    for case in cases:
        torch.manual_seed(0)
        with torch.device(device):
            model = getattr(diffusers, case.kind)(**case.settings)
        model.to(device, dtype).eval().requires_grad_(False)
        latents, text = (torch.randn(shape, device=device, dtype=dtype) for shape in (case.latents, case.text))
        timestep = torch.full(case.latents[:1], 500, device=device)
        step = functools.partial(model, latents, timestep=timestep, encoder_hidden_states=text)
        switches = {name: functools.partial(model.set_attn_processor, each) for name, each in processors.items()}
        ours, theirs = ((switch(), step().sample.float())[1] for switch in switches.values())
        if not (error := (ours - theirs).norm() / theirs.norm()) < 0.1:  # both are rounded to bf16 in every layer
            raise AssertionError(f"the result of {case.title} differs from sdpa's by {error:.2g}")
        yield Row("step", case.title, wall_us_in_turns(step, switches, 21, device))


def sage_rows() -> Iterator[Row]:
    """Wan 1.3B on 81 frames of 480x832, through diffusers' `sage` backend under the shim, and through its default."""
    compat.install("sageattention")
    import diffusers

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
    model.to("cuda", torch.bfloat16).eval().requires_grad_(False)
    video, text = (torch.randn(shape, device="cuda").bfloat16() for shape in ((1, 16, 21, 60, 104), (1, 512, 4096)))
    step = functools.partial(model, video, torch.tensor([500], device="cuda"), text)
    backends = {"auto": "sage", "sdpa": "native"}
    switches = {name: functools.partial(model.set_attention_backend, each) for name, each in backends.items()}
    ours, theirs = ((switch(), step().sample.float())[1] for switch in switches.values())
    title = f"Wan 1.3B in 8 bits, 32760 tokens, {(ours - theirs).norm() / theirs.norm():.1%} from 16 bits"
    yield Row("step", title, wall_us_in_turns(step, switches, 2, "cuda"))
