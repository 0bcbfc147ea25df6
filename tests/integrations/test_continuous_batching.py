"""`generate_batch` under `attn_implementation="fusedops"`, with no shim."""

import pytest
import torch

from fusedops.integrations.transformers import _batching, register

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15, "pad_token_id": 0}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gpt_oss": {"sliding_window": 16, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def counted(monkeypatch, name):
    calls, function = [], getattr(_batching, name)
    monkeypatch.setattr(_batching, name, lambda *x, **y: calls.append(name) or function(*x, **y))
    return calls


@pytest.mark.parametrize("kind", MODELS)
def test_requests_of_any_lengths_get_the_tokens_of_eager(monkeypatch, device, kind):
    if kind == "gpt_oss" and device == "cuda":
        pytest.skip("in 16 bits its router decides between experts by rounding")
    register()
    if device == "cpu":  # transformers keeps its block tables for GPUs
        monkeypatch.setattr(
            "transformers.generation.continuous_batching.initialization.is_torch_xpu_available", lambda: True
        )
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    dtype = torch.float16 if device == "cuda" else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="fusedops", dtype=dtype)
    model.to(device).eval()
    mixed, decoding = counted(monkeypatch, "flash_attn_varlen_func"), counted(monkeypatch, "flash_attn_with_kvcache")
    prompts = [torch.randint(9, 99, (length,)).tolist() for length in (3, 40, 17, 300, 8)]
    settings = transformers.GenerationConfig(max_new_tokens=12, eos_token_id=list(range(1, 9)), pad_token_id=0)
    # By default the cache takes most of the card, which other tests share.
    batching = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=128)
    outputs = list(model.generate_batch(prompts, settings, batching, progress_bar=False).values())

    assert len(outputs) == len(prompts) and not any(each.error for each in outputs)
    assert mixed and (decoding or "sliding_window" in MODELS[kind])
    assert model.config._attn_implementation == "fusedops"
    model.set_attn_implementation("eager")
    for each in outputs:
        tokens, start = torch.tensor(each.prompt_ids + each.generated_tokens, device=device), len(each.prompt_ids)
        logits = model(tokens[None]).logits[0, start - 1 : -1].float()
        chosen = logits.gather(1, tokens[start:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() < 0.03  # rounding may decide between two nearly equal tokens
