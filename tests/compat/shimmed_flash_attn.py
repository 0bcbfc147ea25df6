"""Runs under `--with flash_attn`."""

import importlib.metadata
import importlib.util
import sys
import types

import flash_attn
import pytest
import torch

import fusedops
from fusedops._attention.backends.borrowed import flash_package
from fusedops._runtime.device import HOPPER
from tests.support.diffusion_models import flux, needs_diffusers


def test_the_ways_to_find_it():
    from flash_attn.bert_padding import unpad_input
    from flash_attn.layers.rotary import apply_rotary_emb
    from flash_attn_3.flash_attn_interface import flash_attn_func

    assert flash_attn_func is fusedops.flash_attn_interface.flash_attn_func
    assert unpad_input is fusedops.flash_attn.bert_padding.unpad_input
    assert apply_rotary_emb.__module__ == "fusedops.flash_attn.layers.rotary"
    assert (
        importlib.metadata.version("flash_attn") == importlib.metadata.version("flash-attn") == flash_attn.__version__
    )
    for module, project in (("flash_attn", "flash-attn"), ("flash_attn_interface", "flash-attn-3")):
        assert importlib.util.find_spec(module).name == module
        assert project in importlib.metadata.packages_distributions()[module]
    with pytest.raises(ImportError):
        import flash_attn.absent as _  # noqa: F401


def test_bert_padding_passes_on_einops(monkeypatch):
    monkeypatch.setitem(sys.modules, "einops", types.SimpleNamespace(rearrange=len))
    from flash_attn.bert_padding import rearrange

    assert rearrange is len and not hasattr(flash_attn.bert_padding, "einsum")


def test_our_backends_do_not_borrow_it():
    assert flash_package._missing(HOPPER) == "flash-attn is replaced by fusedops.compat"


@pytest.fixture(params=["flash_attention_2", "flash_attention_3"])
def models(request, device, monkeypatch):
    """Two with the same weights, on flash attention and on `eager`."""
    transformers = pytest.importorskip("transformers")
    from tests.support.tiny_settings import RANDOM, SMALL

    if not torch.cuda.is_available():  # transformers offers flash attention only where there is a GPU
        for name in ("is_flash_attn_2_available", "is_flash_attn_3_available"):
            with monkeypatch.context() as patch:
                patch.setattr(transformers.utils.import_utils, "is_torch_cuda_available", lambda: True)
                check = getattr(transformers.utils.import_utils, name)
                check.cache_clear()
                assert check()

    def build(kind):
        for implementation in (request.param, "eager"):
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(kind, **SMALL, **RANDOM[kind])
            model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
            yield model.to(device, torch.float16).eval()

    return build


def assert_near(got, expected):
    assert (got - expected).float().norm() < 1e-2 * expected.float().norm()


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_transformers_trains_on_a_padded_batch(models, device, kind, calls):
    tokens, real = torch.randint(1, 99, (2, 12), device=device), torch.ones(2, 12, dtype=torch.bool, device=device)
    real[1, :5] = False
    results = []
    for model in models(kind):
        logits = model(tokens, attention_mask=real.long()).logits[real]
        results.append((logits, *torch.autograd.grad(logits.float().square().mean(), model.model.embed_tokens.weight)))
    for got, expected in zip(*results, strict=True):
        assert_near(got, expected)
    assert [call.sequences for call in calls] == [2, 2]


def test_transformers_separates_packed_documents_and_decodes(models, device, calls):
    ours, eager = models("llama")
    tokens = torch.randint(1, 99, (1, 12), device=device)
    positions = torch.tensor([[*range(5), *range(7)]], device=device)
    expected = torch.cat([eager(document).logits for document in tokens.split([5, 7], 1)], 1)
    assert_near(ours(tokens, position_ids=positions, use_cache=False).logits, expected)
    cache = ours(tokens[:, :4]).past_key_values
    assert_near(ours(tokens[:, 4:5], past_key_values=cache).logits, expected[:, 4:5])
    assert len(calls) == 6


@pytest.mark.gpu
@pytest.mark.parametrize("use_cuda_graph", [None, True])
def test_continuous_batching_with_requests_that_end_at_different_steps(models, device, use_cuda_graph):
    import transformers

    if device != "cuda":
        pytest.skip("transformers takes its decoding path only on a GPU")
    ours, eager = models("llama")
    prompts = [torch.randint(9, 99, (length,)).tolist() for length in (3, 40, 17, 300, 8)]
    settings = transformers.GenerationConfig(max_new_tokens=30, eos_token_id=list(range(1, 9)), pad_token_id=0)
    # By default the cache takes most of the card, which other tests share.
    batching = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512, use_cuda_graph=use_cuda_graph)
    outputs = list(ours.generate_batch(prompts, settings, batching).values())
    assert len(outputs) == len(prompts) and len({len(each.generated_tokens) for each in outputs}) > 2
    for each in outputs:
        tokens, start = torch.tensor(each.prompt_ids + each.generated_tokens, device=device), len(each.prompt_ids)
        logits = eager(tokens[None]).logits[0, start - 1 : -1].float()
        chosen = logits.gather(1, tokens[start:, None])[:, 0]
        assert (logits.amax(1) - chosen).max() < 0.03  # rounding may decide between two nearly equal tokens


@needs_diffusers
@pytest.mark.parametrize("backend", ["flash", "flash_varlen", "_flash_3", "_flash_varlen_3"])
def test_diffusers(device, backend, calls, monkeypatch):
    from diffusers.models import attention_dispatch

    if device == "cpu" and backend == "_flash_3":  # diffusers registers its operator for CUDA alone
        operator = attention_dispatch._wrapped_flash_attn_3
        monkeypatch.setattr(attention_dispatch, "_wrapped_flash_attn_3", getattr(operator, "_init_fn", operator))
    model, inputs = flux(device)
    model.set_attention_backend("native")
    expected = model(*inputs).sample
    model.set_attention_backend(backend)
    with torch.no_grad():
        torch.testing.assert_close(model(*inputs).sample, expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == 2


def test_pytorch_can_activate_version_3(device):
    q = torch.randn(4, 8, 1024, 64, device=device).bfloat16()
    wanted = torch.nn.functional.scaled_dot_product_attention(q, q, q)
    torch.nn.attention.activate_flash_attention_impl("FA3")
    try:
        assert torch.nn.attention.current_flash_attention_impl() == "FA3"
        torch.testing.assert_close(torch.nn.functional.scaled_dot_product_attention(q, q, q), wanted, atol=0.04, rtol=0)
    finally:
        torch.nn.attention.restore_flash_attention_impl()
