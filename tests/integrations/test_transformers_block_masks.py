"""transformers' masks that have no structure of ours go through the tile mask."""

import pytest
import torch

import fusedops
from fusedops.integrations import transformers as integration
from fusedops.integrations.transformers import _block_masks
from tests.support.flex import on_own_kernels

transformers = pytest.importorskip("transformers")
integration.register()


@pytest.fixture
def served(monkeypatch):
    monkeypatch.setattr(_block_masks, "LEAST_SCORES", 0)
    seen, attend = [], _block_masks.attend
    monkeypatch.setattr(_block_masks, "attend", lambda *arguments: seen.append(1) or attend(*arguments))
    return seen


@on_own_kernels
@pytest.mark.parametrize("edited", [False, True])
def test_an_image_prefix_with_padding(target, served, edited):
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=1, vocab_size=99, initializer_range=0.1)
    model = transformers.AutoModel.from_config(config, dtype=torch.float16).to(target.device).eval()
    places = torch.arange(150, device=target.device)
    images = torch.stack([torch.where((places > 20) & (places < 90), 0, -1), torch.where(places < 30, 1, -1)])
    real = places < torch.tensor([[150], [100]], device=target.device)
    embedded = model.embed_tokens(torch.randint(99, (2, 150), device=target.device)).detach().requires_grad_()

    def run(implementation):
        model.set_attn_implementation(implementation)
        overlay = transformers.masking_utils.blockwise_overlay(images)
        mask = transformers.masking_utils.create_causal_mask(
            model.config, embedded, real, None, or_mask_function=overlay
        )
        if edited:
            mask[..., 3] = torch.finfo(mask.dtype).min
        out = model(inputs_embeds=embedded, attention_mask=mask)[0][real].float()
        return out, torch.autograd.grad(out[:, 0].sum(), embedded)[0].float()

    with fusedops.backend("hopper"):
        for got, wanted in zip(run("fusedops"), run("eager"), strict=True):
            assert (got - wanted).norm() < 1e-2 * wanted.norm()
    assert len(served) == (0 if edited else 2)
