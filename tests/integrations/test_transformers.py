"""Models give what their eager attention does."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedops._attention import routes
from fusedops._attention.call import TENSORS, Options
from fusedops._attention.routes import inquiries
from fusedops.integrations import transformers as integration
from fusedops.integrations.transformers import _block_masks, _compiled_masks, _masks, _patterns
from tests.support.tiny_settings import RANDOM, SMALL

transformers = pytest.importorskip("transformers")
integration.register()


def random_model(kind, device):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **RANDOM[kind])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="fusedops").to(device).eval()


def pretrained(loader, name):
    try:
        return loader.from_pretrained(name, attn_implementation="fusedops").eval()
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


def both(model, run):
    ours = run()
    model.set_attn_implementation("eager")
    eager = run()
    model.set_attn_implementation("fusedops")
    return ours, eager


def assert_same_results(model, real=..., **inputs):
    """Outputs at the `real` positions, and the gradients that follow from them."""

    def run():
        out = model(**inputs)[0][real]
        weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.device)
        grads = torch.autograd.grad(out, list(model.parameters()), weights, allow_unused=True)
        return out.detach(), [grad for grad in grads if grad is not None]

    (out, grads), (expected, wanted) = both(model, run)
    assert (out - expected).norm() < 1e-4 * expected.norm()
    largest = max(grad.norm() for grad in wanted)
    assert all((a - b).norm() < 1e-3 * b.norm() + 1e-6 * largest for a, b in zip(grads, wanted, strict=True))


@pytest.fixture
def calls(monkeypatch):
    seen, attend = [], routes.attend
    monkeypatch.setattr(routes, "attend", lambda call, *rest: seen.append(call) or attend(call, *rest))
    return seen


def padding(side, device):
    real = torch.arange(14, device=device) < torch.tensor([14, 9, 3], device=device)[:, None]
    return {"none": real | True, "right": real, "left": real.flip(1), "holes": real.roll(7, 1) | real}[side]


@pytest.mark.parametrize("kind", RANDOM)
@pytest.mark.parametrize("side", ["none", "right", "left", "holes"])
def test_padding(device, kind, side, calls):
    real, tokens = padding(side, device), torch.randint(1, 99, (3, 14), device=device)
    assert_same_results(random_model(kind, device), real, input_ids=tokens, attention_mask=real.long())
    assert calls and (side == "holes" or all(call.modifiers.bias is None for call in calls))


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_packing(device, kind, calls):
    positions = torch.tensor([[*range(9), *range(1), *range(4)], [*range(2), *range(12)]], device=device)
    tokens = torch.randint(1, 99, (2, 14), device=device)
    assert_same_results(random_model(kind, device), input_ids=tokens, position_ids=positions, use_cache=False)
    assert all(call.mask.seqs.q_start.tolist() == [0, 9, 10, 14, 16, 28] for call in calls)


def test_packing_by_lengths_alone(device):
    model, tokens = random_model("llama", device), torch.randint(1, 99, (1, 14), device=device)
    starts, positions = torch.tensor([0, 9, 14]), torch.tensor([[*range(9), *range(5)]], device=device)
    packed = model(tokens, position_ids=positions, cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits
    torch.testing.assert_close(packed[:, 9:], model(tokens[:, 9:]).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", RANDOM)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(device, kind, cache):
    model, tokens = random_model(kind, device), torch.randint(1, 99, (3, 14), device=device)
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    assert torch.equal(
        *both(model, lambda: model.generate(tokens, attention_mask=padding("left", device).long(), **options))
    )


def test_compiled():
    model, real, tokens = random_model("mistral", "cpu"), padding("right", "cpu"), torch.randint(1, 99, (3, 14))
    torch._dynamo.reset()
    outs = (
        f(tokens, real.long(), use_cache=False)[0][real]
        for f in (model, torch.compile(model, fullgraph=True, backend="aot_eager"))
    )
    torch.testing.assert_close(*outs, atol=1e-4, rtol=1e-4)


def test_gpt2(device):
    model = pretrained(transformers.AutoModelForCausalLM, "openai-community/gpt2").to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        "openai-community/gpt2", padding_side="left", pad_token="<|endoftext|>"
    )
    inputs = tokenizer(["The capital of France is", "One, two,"], padding=True, return_tensors="pt").to(device)
    assert_same_results(model, inputs.attention_mask.bool(), **inputs)
    assert torch.equal(*both(model, lambda: model.generate(**inputs, max_new_tokens=8, do_sample=False)))


def test_bert(device):
    model, real = (
        pretrained(transformers.AutoModel, "google-bert/bert-base-uncased").to(device),
        padding("right", device),
    )
    assert_same_results(model, input_ids=torch.randint(1000, 9000, (3, 14), device=device), attention_mask=real.long())


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "facebook/dinov2-small"])
def test_vision(device, name):
    model = pretrained(transformers.AutoModel, name).to(device)
    assert_same_results(model, pixel_values=torch.randn(1, 3, 224, 224, device=device))


def call(mask=None, **keywords):
    q, k, v = torch.randn(3, 2, 4, 6, 8, generator=torch.Generator().manual_seed(0))
    return integration._attention(torch.nn.Module(), q, k, v, mask, **keywords)[0], q, k, v


def test_position_bias_window_and_sinks_for_each_token():
    bias, sinks = torch.randn(1, 4, 6, 6), torch.randn(2, 4, 6, 1)
    out, q, k, v = call(position_bias=bias, is_causal=True, sliding_window=3, sinks=sinks)
    scores = (q @ k.mT / 8**0.5 + bias).where(torch.ones(6, 6).tril().triu(-2).bool(), -torch.inf)
    torch.testing.assert_close(out, (torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v).transpose(1, 2))


@pytest.mark.parametrize("keyword", [{"output_attentions": True}, {"head_mask": torch.zeros(1)}], ids=str)
def test_a_keyword_is_never_dropped(keyword):
    with pytest.raises(NotImplementedError, match=next(iter(keyword))):
        call(**keyword)


def test_a_model_may_compute_with_its_mask():
    mask = _masks.mask(2, 6, 6)
    assert torch.equal(mask + 1 == 1, torch.ones(2, 1, 6, 6).tril().bool())
    mask[..., 1:].fill_(0)
    torch.testing.assert_close(call(mask)[0], call(is_causal=False)[0])


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=3, max_size=3), min_size=1, max_size=2)
)
def test_a_recognised_mask_shows_the_same_keys(runs):
    first, end = torch.tensor(runs).unbind(2)
    visible = (torch.arange(4) >= first[..., None]) & (torch.arange(4) < end[..., None])
    mask = _patterns.recognize(*_patterns.intervals(visible.split(2, 1)), 4, "cpu")
    if mask is not None:
        q, v = torch.zeros(len(runs), 3, 4), torch.eye(4).repeat(len(runs), 1, 1)
        q, v = (x if mask.seqs is None else x.flatten(0, 1)[None] for x in (q, v))
        out, *_ = routes.attend(routes.make_call(q, v, v, mask), Options())
        assert torch.equal(out.view(visible.shape) > 0, visible)


@pytest.mark.parametrize("kind", RANDOM)
@pytest.mark.parametrize("form", ["collator", "all-ones mask", "no cache", "compiled"])
def test_packed_documents_do_not_see_each_other(kind, form):
    model, documents = random_model(kind, "cpu"), torch.randint(1, 99, (14,)).split([8, 1, 5])
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": each.tolist()} for each in documents])
    batch |= {"attention_mask": torch.ones(1, 14).long()} if form == "all-ones mask" else {}
    batch |= {"use_cache": False} if form == "no cache" else {}
    alone = torch.cat([model(each[None]).logits for each in documents], 1)
    if form == "compiled":
        torch._dynamo.reset()
        model = torch.compile(model, backend="eager")
    torch.testing.assert_close(model(**batch).logits, alone, atol=1e-4, rtol=1e-4)


def test_compiled_training_on_packed_documents_reads_no_bias(device, monkeypatch):
    monkeypatch.setattr(inquiries, "has_own_kernels", lambda *_: True)
    model, graphs = random_model("llama", device).half(), []
    positions = torch.tensor([[*range(9), 0, *range(4)], [*range(14)]], device=device)
    inputs = {"input_ids": torch.randint(1, 99, (2, 14), device=device), "position_ids": positions, "use_cache": False}
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    results = []
    for each in (compiled, model):
        logits = each(**inputs).logits
        results.append((logits, *torch.autograd.grad(logits.mean(-1).sum(), model.model.embed_tokens.weight)))
    torch.testing.assert_close(*results, atol=2e-2, rtol=2e-2)
    attention = [node for node in graphs[0].graph.nodes if "_attention_forward" in str(node.target)]
    assert [bool(node.args[2] & 1 << TENSORS.index("bias")) for node in attention] == [False, False]


def test_compiled_padding_and_windows_become_a_boolean_mask(device, monkeypatch):
    monkeypatch.setattr(inquiries, "has_own_kernels", lambda *_: True)
    monkeypatch.setattr(_block_masks, "LEAST_SCORES", 0)
    model, graphs = random_model("gemma2", device).half(), []
    real = torch.arange(14, device=device) >= torch.tensor([[0], [5]], device=device)
    inputs = {"input_ids": torch.randint(1, 99, (2, 14), device=device), "attention_mask": real, "use_cache": False}
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(compiled(**inputs).logits[real], model(**inputs).logits[real], atol=2e-2, rtol=2e-2)
    attention = [node for node in graphs[0].graph.nodes if "_attention_forward" in str(node.target)]
    masks = [x.meta["example_value"] for node in attention for x in node.all_input_nodes]
    assert [x.dtype for x in masks if x.shape[-2:] == (14, 14)] == [torch.bool] * 2
    with pytest.raises(RuntimeError, match="changed its attention_mask in place"):
        _compiled_masks.visible(torch.tensor([0, -torch.inf, -3]))


def test_traced_documents_notice_a_mask_that_was_edited():
    additive = torch.full((1, 1, 5, 5), -torch.inf).triu(1)
    additive[..., 3:, :3] = -torch.inf
    assert _compiled_masks.structure(additive).seqs.q_start.tolist() == [0, 3, 5, 5, 5, 5]
    additive[..., 2, 0] = -torch.inf
    with pytest.raises(RuntimeError, match="changed its attention_mask in place"):
        _compiled_masks.structure(additive)


def test_a_static_cache_that_is_reused():
    model, tokens = random_model("gemma2", "cpu"), torch.randint(1, 99, (1, 4))

    @torch.no_grad()
    def run():
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        model(tokens.flip(1), past_key_values=cache)
        cache.reset()
        return model(tokens, past_key_values=cache, logits_to_keep=4).logits

    torch.testing.assert_close(*both(model, run), atol=1e-4, rtol=1e-4)


def test_t5_switches_after_it_is_built(calls):
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=4, vocab_size=99)
    model, tokens = transformers.T5Model(config).eval(), torch.randint(1, 99, (2, 5))
    for implementation, total in (("fusedops", 3), ("eager", 3)):
        model.set_attn_implementation(implementation)
        model(tokens, decoder_input_ids=tokens)
        assert len(calls) == total


def test_a_model_that_computes_attention_itself_says_so():
    config = transformers.BloomConfig(hidden_size=32, n_layer=1, n_head=4, vocab_size=99)
    with pytest.warns(UserWarning, match="bloom computes attention itself"):
        transformers.AutoModel.from_config(config, attn_implementation="fusedops")


@st.composite
def described_masks(draw):
    """Arguments as a model gives them to its mask function."""
    from transformers import masking_utils as utils

    batch, rows, q_offset = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 6])), draw(st.sampled_from([0, 5]))
    kv_offset, end = draw(st.integers(0, q_offset)), q_offset + rows + draw(st.sampled_from([0, 0, 3]))
    numbers = st.lists(st.integers(0, end), min_size=batch, max_size=batch).map(torch.tensor)
    position, size = torch.arange(end), draw(st.integers(1, 5))
    parts = [
        utils.sliding_window_overlay(size),
        utils.sliding_window_bidirectional_overlay(size),
        utils.chunked_overlay(size, draw(numbers)),
        utils.packed_sequence_mask_function((position >= draw(numbers)[:, None]).long()),
    ]
    base = draw(st.sampled_from([utils.causal_mask_function, utils.bidirectional_mask_function]))
    function = utils.and_masks(base, *draw(st.lists(st.sampled_from(parts), max_size=2)))
    left, right = position >= draw(numbers)[:, None], position < draw(numbers)[:, None]
    real = draw(st.sampled_from([None, left, right, left & right, left | right, right[:, :-1]]))
    sizes = {"batch_size": batch, "q_length": rows, "kv_length": end - kv_offset}
    return sizes | {"q_offset": q_offset, "kv_offset": kv_offset, "mask_function": function, "attention_mask": real}


@settings(max_examples=600)
@given(described_masks())
def test_a_described_mask_shows_the_same_keys(arguments):
    visible = transformers.masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False)
    batch, _, rows, keys = visible.shape
    q, v = torch.zeros(batch, 4, rows, keys), torch.eye(keys) * torch.rand(batch, 2, 1, 1).add(1)
    out, _ = integration._attention(torch.nn.Module(), q, v, v, _masks.mask(**arguments))
    seeing = visible.any(3).transpose(1, 2).expand(-1, -1, 4)
    want = (visible / visible.sum(3, keepdim=True) @ v).repeat_interleave(2, 1).transpose(1, 2)
    torch.testing.assert_close(out[seeing], want[seeing])


@pytest.mark.parametrize("positions, is_structured", [([0, 1, 2, 0, 1, 2], True), ([0, 1, 2, 0, 5, 3], False)])
def test_a_band_over_position_ids_is_a_band_only_where_they_count_up(positions, is_structured):
    utils = transformers.masking_utils
    if not hasattr(utils, "remap_positions_for_packed_sequence"):
        pytest.skip("this release of transformers compares places, not position_ids")
    window = utils.remap_positions_for_packed_sequence(
        utils.sliding_window_causal_mask_function(2), torch.tensor([positions])
    )
    function = utils.and_masks(window, utils.packed_sequence_mask_function(torch.tensor([[0, 0, 0, 1, 1, 1]])))
    mask, q = _masks.mask(1, 6, 6, mask_function=function), torch.randn(1, 2, 6, 8)
    assert isinstance(mask, _masks.StructuredMask) is is_structured
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, q, q, utils.eager_mask(1, 6, 6, mask_function=function)
    )
    torch.testing.assert_close(integration._attention(torch.nn.Module(), q, q, q, mask)[0], expected.transpose(1, 2))


@pytest.mark.parametrize("kind", RANDOM)
def test_padding_packing_and_windows_need_no_dense_mask(kind, monkeypatch, calls):
    monkeypatch.setattr(transformers.masking_utils, "sdpa_mask", None)
    model, tokens = random_model(kind, "cpu"), torch.randint(1, 99, (3, 14))
    model(tokens, attention_mask=padding("right", "cpu"))
    model(tokens, position_ids=torch.arange(14).expand(3, -1) % 5)
    model.generate(tokens, attention_mask=padding("left", "cpu"), max_new_tokens=3, min_new_tokens=3)
    assert len(calls) == 2 * 5


def test_a_step_of_decoding_reads_a_padded_cache_in_place(device, calls):
    q, (k, v) = torch.randn(3, 4, 1, 8, device=device), torch.randn(2, 3, 2, 14, 8, device=device)
    mask = _masks.mask(3, 1, 14, 13, attention_mask=padding("left", device), device=q.device)
    integration._attention(torch.nn.Module(), q, k, v, mask)
    assert (calls[0].k.data_ptr(), calls[0].v.data_ptr()) == (k.data_ptr(), v.data_ptr())


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_static_cache_is_decoded_as_sequences_in_one_graph(device, kind, side):
    """Padding on the right leaves a hole before the new tokens, which only a bias can express."""
    model, tokens, graphs = random_model(kind, device), torch.randint(1, 99, (2, 7), device=device), []
    real = torch.arange(7, device=device) < torch.tensor([[7], [4]], device=device)
    inputs = {"input_ids": tokens, "attention_mask": (real.flip(1) if side == "left" else real).long()}
    inputs |= {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}

    torch.compiler.reset()
    forward = model.forward
    compiled = torch.compile(forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    model.forward = functools.wraps(forward)(lambda **x: (compiled if x["input_ids"].shape[1] == 1 else forward)(**x))
    ours = model.generate(**inputs, cache_implementation="static", disable_compile=True).logits
    del model.forward
    model.set_attn_implementation("eager")
    torch.testing.assert_close(ours, model.generate(**inputs).logits, atol=1e-4, rtol=1e-4)
    attention = [node for node in graphs[0].graph.nodes if "_attention_forward" in str(node.target)]
    biased = [bool(node.args[2] & 1 << TENSORS.index("bias")) for node in attention]
    assert biased == [side == "right"] * 2 and (kind != "llama" or len(graphs) == 1)


@pytest.mark.parametrize("padding", [None, [[0, 1, 1, 1], [1, 1, 1, 1]], [[1, 0, 1, 1], [1, 1, 1, 1]]], ids=str)
def test_the_mask_of_a_static_step_is_the_eager_one(padding):
    has_hole = padding is not None and padding[0][0] == 1
    options = {"attention_mask": padding and torch.tensor(padding).bool(), "dtype": torch.bfloat16}
    ours = _masks.mask(2, 1, 6, torch.tensor(3), **options)
    assert torch.equal(ours, transformers.masking_utils.eager_mask(2, 1, 6, torch.tensor(3), **options))
    assert getattr(ours, "has_runs", False) != has_hole


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_prompt_for_a_static_cache_reads_no_bias_until_its_mask_is_edited(mode, calls):
    q, k = (torch.randn(2, 2, length, 8) for length in (3, 9))
    real = torch.tensor([[0, 1, 1, 1, 1], [1, 1, 1, 1, 1]]).bool()
    with mode():
        additive = _masks.mask(2, 3, 9, torch.tensor(2), attention_mask=real)
        for edited in (False, True):
            out = integration._attention(torch.nn.Module(), q, k, k, additive)[0].transpose(1, 2)
            torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, k, additive))
            assert (calls[-1].modifiers.bias is not None) == edited
            additive[..., 2] = 0.5


def test_a_marked_mask_that_is_edited_is_read_again():
    additive, (q, k) = torch.zeros(1, 1, 1, 6), (torch.randn(1, 2, length, 8) for length in (1, 6))
    _compiled_masks.mark_runs(additive, may_have_holes=True)
    additive[..., 4:] = -torch.inf
    out = integration._attention(torch.nn.Module(), q, k, k, additive)[0]
    torch.testing.assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, k, additive))
    additive[..., 1] = 0.5
    with pytest.raises(RuntimeError, match="changed its attention_mask in place"):
        integration._attention(torch.nn.Module(), q, k, k, additive)


def tiny_encoder(kind):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    own = {"electra": {"embedding_size": 32}, "qwen2": {"num_key_value_heads": 1}, "modernbert": {"pad_token_id": 0}}
    config = transformers.AutoConfig.for_model(kind, vocab_size=99, initializer_range=0.2, **sizes, **own.get(kind, {}))
    return transformers.AutoModel.from_config(config, attn_implementation="fusedops").eval()


@pytest.mark.parametrize("kind", ["electra", "roberta", "gpt2", "qwen2"])
@pytest.mark.parametrize("positions", [[0, 0, 1, 1, 2, 2], [3, 1, 0, 2, 5, 4], [2, 3, 4, 5, 0, 0], [1] * 6], ids=str)
@pytest.mark.parametrize("padded", [0, 1])
def test_positions_that_are_no_documents_separate_nothing(kind, positions, padded):
    real = torch.arange(6) < torch.tensor([[6], [6 - padded]])
    inputs = {"input_ids": torch.randint(3, 99, (2, 6)), "position_ids": torch.tensor([positions] * 2)}
    assert_same_results(tiny_encoder(kind), real, attention_mask=real.long(), **inputs)


@pytest.mark.parametrize("kind", ["qwen2", "modernbert"])
@pytest.mark.parametrize("padded", [0, 4])
def test_each_row_has_its_own_documents(kind, padded):
    model, lengths = tiny_encoder(kind), [7, 1, 12]
    tokens = torch.randint(3, 99, (2, 20 + padded))
    packed = [place for length in lengths for place in range(length)] + [0] * padded
    positions = torch.tensor([packed, [place // 2 for place in range(20 + padded)]])
    mask = {"attention_mask": (torch.arange(20 + padded) < torch.tensor([[20], [99]])).long()} if padded else {}
    out = model(tokens, position_ids=positions, **mask)[0]
    model.set_attn_implementation("eager")
    documents = [model(each[None])[0][0] for each in tokens[0, :20].split(lengths)]
    other_row = model(tokens[1:], position_ids=positions[1:], attention_mask=torch.ones_like(tokens[1:]))[0][0]
    torch.testing.assert_close((out[0, :20], out[1]), (torch.cat(documents), other_row), atol=1e-4, rtol=1e-4)


def test_a_document_longer_than_its_stated_bound_is_an_error():
    starts = torch.tensor([0, 3, 14], dtype=torch.int32)
    packing = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 5, "max_length_k": 11}
    with pytest.raises(ValueError, match="max_length_q"):
        random_model("llama", "cpu")(torch.randint(1, 99, (1, 14)), use_cache=False, **packing)


@pytest.mark.parametrize("implementation", ["sdpa", "fusedops"])
def test_gemma_3_with_an_image(implementation):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SMALL | {"sliding_window": 5},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=98,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=implementation).eval()
    tokens = torch.tensor([[5, 6, 98, 98, 98, 98, 7, 8, 9]])
    inputs = {"input_ids": tokens, "token_type_ids": (tokens == 98).long(), "pixel_values": torch.randn(1, 3, 8, 8)}
    generation = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    results = []
    for each in (implementation, "eager"):
        model.set_attn_implementation(each)
        results.append((model(**inputs).logits, model.generate(**inputs, **generation)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_vision_tower_makes_one_call_for_all_its_images(monkeypatch, device):
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    sizes = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 16}
    config = qwen.Qwen2_5_VLVisionConfig(**sizes, fullatt_block_indexes=[1], window_size=56, initializer_range=0.2)
    tower = qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config, attn_implementation="fusedops").to(
        device
    )
    grids = torch.tensor([[1, 8, 6], [2, 4, 4], [1, 2, 2]], device=device)
    pixels = torch.randn(84, 3 * 2 * 14 * 14, device=device, requires_grad=True)
    calls, attend = [], routes.attend
    monkeypatch.setattr(routes, "attend", lambda *arguments: calls.append(1) or attend(*arguments))

    def results():
        out = tower(pixels, grids).pooler_output
        return out, torch.autograd.grad(out.square().mean(), pixels)

    ours = results()
    tower.set_attn_implementation("eager")
    torch.testing.assert_close(ours, results(), atol=1e-4, rtol=1e-3)
    assert len(calls) == 2


def test_sentence_transformers_leave_out_the_padding(monkeypatch, device):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    sentences = ["One.", "A sentence that is a good deal longer than the others are.", "Three short words."]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    ours, theirs = (
        sentence_transformers.SentenceTransformer(name, device=device, model_kwargs={"attn_implementation": choice})
        for choice in ("fusedops", "eager")
    )
    rows, attend = [], routes.attend
    monkeypatch.setattr(routes, "attend", lambda call, *rest: rows.append(call.q.numel() // 384) or attend(call, *rest))
    torch.testing.assert_close(ours.encode(sentences), theirs.encode(sentences), atol=1e-4, rtol=1e-3)
    assert set(rows) == {sum(len(tokens) for tokens in ours.tokenizer(sentences).input_ids)}
