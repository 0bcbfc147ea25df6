"""Every architecture of transformers gives what "eager" gives, or says that it cannot.

This runs a sample. `ALL_ARCHITECTURES=1 pytest tests/integrations/test_architectures.py` runs all of them.
"""

import functools
import os
import random
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from packaging.version import Version

from fusedops.integrations import transformers as integration
from fusedops.integrations.transformers import _lists

pytest.importorskip("transformers")
from tests.support import tiny_models

integration.register()

COMPUTE_ATTENTION_THEMSELVES = ["bloom", "mpnet", "falcon", "gptj", "gpt_neo", "git", "sam_vision_model"]
ONE_OF_EACH_KIND = ["t5", "bart", "gemma3_text", "modernbert", "vit", "clip", "whisper", "wav2vec2", "llava", "gemma3"]
ONE_OF_EACH_KIND += ["gemma4_text", "qwen2_5_vl"]
PASS_LISTS = ["axk2", "deepseek_v32", "dots3_note", "glm5_next", "glm_moe_dsa", "hy_v4", "hy_v4_vl", "minimax_m3_vl"]
PASS_LISTS += ["mistral_large4", "qwen4", "qwen4_exp", "qwen4_moe"]
"""Each has an indexer. Older releases of transformers lack some."""
IS_OLD = Version(version("transformers")) < Version("5.27")
PASS_A_MASK = ["deepseek_v4", "kolibri1_1", *(["glm5_next", "qwen4_exp"] if IS_OLD else [])]
"""These have an indexer too, and turn its lists into a mask themselves."""
EAGER_SEES_THE_FUTURE = [("moshi", "no mask")]
"""The model then makes no causal mask. We follow its `is_causal`, as "sdpa" does."""
TAKE_NO_LEFT_PADDING = ["minimax_m3_vl", "minimax_m3_vl_text"] if IS_OLD else []
"""In `generate` its indexer takes positions for slots, and lists only padding for a padded row's first tokens."""
WITH_AN_INDEXER = sorted({*PASS_LISTS, *PASS_A_MASK} & {*tiny_models.architectures()})
ALWAYS = COMPUTE_ATTENTION_THEMSELVES + ONE_OF_EACH_KIND + WITH_AN_INDEXER


def chosen():
    everything = tiny_models.architectures()
    if os.environ.get("ALL_ARCHITECTURES"):
        return everything
    return sorted({*ALWAYS, *random.Random(0).sample(everything, 20)})


def first_tensor(outputs):
    if isinstance(outputs, torch.Tensor):
        return outputs
    parts = outputs.values() if hasattr(outputs, "values") else outputs
    return next(x for x in parts if isinstance(x, torch.Tensor) and x.is_floating_point() and x.ndim)


def real_tokens(side, inputs):
    """Of the model's first input."""
    x = next(iter(inputs.values()))
    length = x.shape[1]
    real = torch.arange(length) < torch.tensor([length, length * 3 // 4, length // 2])[:, None]
    return (real if side == "right" else real.flip(1)).to(x.device)


def on_device(inputs, model):
    return {name: x.to(model.device) for name, x in inputs.items()}


def forward(side, model):
    """Without padding, equal outputs also mean that the future is hidden wherever "eager" hides it."""
    inputs = on_device(tiny_models.inputs_for(model), model)
    if side is None:
        out = first_tensor(model(**inputs))
    else:
        real = real_tokens(side, inputs)
        out = first_tensor(model(**inputs, attention_mask=real.long()))
        out = out[real] if out.shape[:2] == real.shape else out
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    weights = torch.randn(out.shape).to(out.device)
    grads = torch.autograd.grad(out, learned, weights, materialize_grads=True)
    return out.detach(), torch.cat([grad.flatten() for grad in grads])


@torch.no_grad()
def with_images(model):
    return (model(**on_device(tiny_models.inputs_with_images(model), model)).logits,)


def generate(cache, model):
    inputs = on_device(tiny_models.inputs_for(model), model)
    inputs.pop("decoder_input_ids", None)
    if "input_ids" in inputs and model.config.model_type not in TAKE_NO_LEFT_PADDING:
        inputs["attention_mask"] = real_tokens("left", inputs).long()
    options = {"do_sample": False, "num_beams": 1, "min_new_tokens": 3, "max_new_tokens": 3, "pad_token_id": 0}
    options |= {"cache_implementation": cache, "disable_compile": True} if cache else {}
    return model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True).logits


USES = {
    "no mask": functools.partial(forward, None),
    "right padding": functools.partial(forward, "right"),
    "left padding": functools.partial(forward, "left"),
    "images": with_images,
    "generate": functools.partial(generate, None),
    "generate with a static cache": functools.partial(generate, "static"),
}


def seeded(use, model):
    torch.manual_seed(1)
    return use(model)


def eager_results(architecture, device):
    """The configuration, and the results of each use that works without fusedops."""
    results, failure = {}, None
    try:
        config = tiny_models.tiny_config(architecture)
        model = tiny_models.build(architecture, config, "eager").to(device)
        for name, use in USES.items():
            try:
                found = seeded(use, model)
            except Exception as error:
                failure = failure or error
                continue
            if all(x.isfinite().all() for x in found) and (architecture, name) not in EAGER_SEES_THE_FUTURE:
                results[name] = found
    except Exception as error:
        failure = error
    if not results:
        assert architecture not in ALWAYS, failure
        pytest.skip(f"{architecture} does not run tiny even without fusedops: {failure!r:.100}")
    return config, results


@pytest.mark.filterwarnings("ignore:.*computes attention itself")
@pytest.mark.parametrize("architecture", chosen())
def test_it_matches_eager_or_refuses(device, architecture, monkeypatch, record_property):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    config, expected = eager_results(architecture, device)
    record_property("uses", list(expected))
    errors, over_lists = {}, mock.Mock(wraps=_lists.sparse_attention)
    monkeypatch.setattr(_lists, "sparse_attention", over_lists)
    try:
        model = tiny_models.build(architecture, config, "fusedops").to(device)
        for name, wanted in expected.items():
            pairs = zip(seeded(USES[name], model), wanted, strict=True)
            errors[name] = [float((got - x).norm() / x.norm().clamp_min(1e-6)) for got, x in pairs]
    except NotImplementedError as refusal:
        assert architecture not in ALWAYS
        assert 'attn_implementation="fusedops" cannot' in str(refusal)
        record_property("refusal", str(refusal))
    assert not {name: found for name, found in errors.items() if not all(error < 1e-3 for error in found)}
    if architecture in PASS_LISTS and architecture not in PASS_A_MASK:
        assert any(0 < call.args[3].shape[3] < call.args[1].shape[1] for call in over_lists.call_args_list)


def packed_and_apart(architecture, topk=None, use_cache=False, offsets=False):
    config = tiny_models.tiny_config(architecture)
    if topk is not None:
        config.index_topk = topk
    model = tiny_models.build(architecture, config, "fusedops")
    tokens, bounds = torch.randint(5, 90, (1, 19)), torch.tensor([0, 9, 19], dtype=torch.int32)
    options = {"position_ids": torch.tensor([[*range(9), *range(10)]]), "use_cache": use_cache}
    if offsets:
        options |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 10, "max_length_k": 10}
    apart = [model(input_ids=document).logits for document in tokens.split([9, 10], 1)]
    return model(input_ids=tokens, **options).logits, torch.cat(apart, 1)


@pytest.mark.parametrize("options", [{"offsets": True}, {"topk": 19}, {"topk": 19, "use_cache": True}], ids=str)
def test_packed_documents_stay_apart_under_an_indexer(options):
    torch.testing.assert_close(*packed_and_apart("deepseek_v32", **options), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["deepseek_v32", "minimax_m3_vl", "glm5_next" if IS_OLD else "kolibri1_1"])
def test_an_indexer_that_mixes_documents_is_an_error(architecture):
    with pytest.raises(ValueError, match="packed documents"):
        packed_and_apart(architecture, use_cache=architecture == "deepseek_v32")


@pytest.mark.parametrize("architecture", ["deepseek_v32", "minimax_m3_vl"])
def test_padding_at_position_zero_is_no_document(architecture):
    config, tokens = tiny_models.tiny_config(architecture), torch.randint(5, 90, (1, 12))
    real = torch.arange(12)[None] < 8
    inputs = {"input_ids": tokens, "attention_mask": real.long(), "position_ids": torch.arange(12) * real}
    logits = [tiny_models.build(architecture, config, name)(**inputs).logits[real] for name in ("fusedops", "eager")]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
