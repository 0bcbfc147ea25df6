"""`sparsify_linears`, `report` and `bake` on whole models."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import fusedops
from fusedops import sp24
from tests.support import sparse24_models as models
from tests.support.sparse24 import ALGOS, BY_MAGNITUDE, integers, reference_mask, same

pytestmark = pytest.mark.filterwarnings("ignore:.*weights of products")


def names(model, form):
    return [entry.name for entry in sp24.report(model) if entry.form == form]


@pytest.mark.parametrize("algo", ALGOS)
def test_conv1d_acts_as_the_linear_layer_of_its_transpose(on, algo):
    conv, linear = Conv1D(24, 40).to(on).half(), nn.Linear(40, 24).to(on).half()
    weight, bias = integers(24, 40, on=on), integers(24, on=on)
    linear.load_state_dict({"weight": weight, "bias": bias})
    conv.load_state_dict({"weight": weight.t(), "bias": bias})
    sp24.sparsify_linears(nn.Sequential(conv, linear), algo=algo)
    x = integers(2, 5, 40, on=on, grad=True)
    same(conv(x=x), linear(x))
    dx, d_weight = torch.autograd.grad(conv(x).sum(), (x, conv.weight))
    assert_close((dx, d_weight.t()), torch.autograd.grad(linear(x).sum(), (x, linear.weight)), rtol=0, atol=0)
    with sp24.reuse_pruned_weights(conv):
        same(conv(x), linear(x))


def test_gpt2_has_its_blocks_pruned_and_its_tied_head_left():
    model = models.gpt2()
    expected = copy.deepcopy(model)
    for layer in expected.modules():
        if isinstance(layer, Conv1D):
            layer.weight.data *= reference_mask(layer.weight.t(), BY_MAGNITUDE).t()
    with pytest.warns(UserWarning, match="lm_head: its weight is tied to transformer.wte") as caught:
        sp24.sparsify_linears(model)
    assert caught[0].filename == __file__
    assert len(names(model, "pruned")) == 8 and names(model, "dense") == ["lm_head"]
    assert "pruned transformer.h.*.mlp.c_fc (2)" in str(sp24.report(model))
    assert_close(models.output(model), models.output(expected))


def test_where_sees_the_sizes_of_conv1d_and_may_ask_for_a_tied_weight():
    with pytest.warns(UserWarning, match="pruned lm_head: its weight is tied"):
        model = sp24.sparsify_linears(models.gpt2(), lambda name, layer: layer.out_features > 48)
    assert names(model, "pruned") == ["transformer.h.0.mlp.c_fc", "transformer.h.1.mlp.c_fc", "lm_head"]


def test_experts_are_reported():
    with pytest.warns(UserWarning, match=r"dense  model.layers.\*.mlp.experts.down_proj \(2\): it belongs to"):
        sp24.sparsify_linears(models.mixtral())


@pytest.mark.parametrize("build", [models.llama, models.t5, models.mlp])
def test_a_model_with_nothing_left_out_is_converted_in_silence(build):
    model = build()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sp24.sparsify_linears(model)
    assert not names(model, "dense")


def test_a_layer_that_its_parent_does_not_call_is_left():
    with pytest.warns(UserWarning, match="dt_proj: MambaMixer may use its dense weight"):
        model = sp24.sparsify_linears(models.mamba())
    assert_close(models.output(model), models.output(sp24.bake(copy.deepcopy(model))))


@pytest.mark.parametrize("loaded_later", [False, True])
@pytest.mark.parametrize("algo", ALGOS)
def test_rows_that_are_already_sparse_keep_their_results(algo, loaded_later):
    source, x = nn.Linear(16, 12), torch.randn(3, 16)
    source.weight.data = models.two_of_four(source.weight)
    layer = sp24.sparsify_linears(nn.Linear(16, 12) if loaded_later else copy.deepcopy(source), algo=algo)
    if loaded_later:
        layer.load_state_dict(source.state_dict())
    assert_close(layer(x), source(x))


def test_a_weight_that_is_sparse_both_ways_keeps_its_algorithm():
    layer = sp24.bake(sp24.Sparse24Linear(16, 12))
    assert sp24.sparsify_linears(layer).algo == BY_MAGNITUDE


def test_columns_that_are_already_sparse_are_left():
    layer = nn.Linear(16, 12)
    layer.weight.data = models.two_of_four(layer.weight.t()).t()
    with pytest.warns(UserWarning, match="already 2:4 along its outputs"):
        assert type(sp24.sparsify_linears(layer)) is nn.Linear
    assert type(sp24.sparsify_linears(nn.Linear(16, 2))) is sp24.Sparse24Linear


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("finish", [lambda model: model, copy.deepcopy, sp24.freeze])
@pytest.mark.parametrize("padded", [False, True])
def test_the_fast_path_of_the_encoder_gives_the_sparse_result(finish, padded):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3 if padded else 5]])
    sp24.sparsify_linears(encoder)
    assert len(names(encoder, "pruned")) == 4
    expected = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        actual = finish(encoder)(x, src_key_padding_mask=padding if padded else None)
    assert_close(actual[~padding], expected[~padding])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("finish", [lambda model: model, sp24.freeze])
def test_our_swiglu_gives_the_sparse_result(packed, finish):
    model, x = sp24.sparsify_linears(fusedops.SwiGLU(16, 32, _pack_weights=packed)), torch.randn(3, 16)
    expected = sp24.bake(copy.deepcopy(model))(x)
    assert not names(model, "dense")
    assert_close(finish(model)(x), expected)


def test_jagged_input():
    layer, parts = sp24.Sparse24Linear(8, 12), [torch.randn(3, 8), torch.randn(5, 8)]
    out = layer(torch.nested.nested_tensor(parts, layout=torch.jagged))
    assert_close(out.values(), layer(torch.cat(parts)))


def test_a_wrapped_forward_follows_the_change_of_form():
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    expected = sp24.sparsify_linears(copy.deepcopy(layer))(x)
    layer._old_forward = layer.forward  # as accelerate's hooks do
    layer.forward = lambda x: layer._old_forward(x)
    for change in (sp24.sparsify_linears, sp24.freeze, sp24.bake):
        assert_close(change(layer)(x), expected)

    replaced = nn.Linear(8, 8)
    replaced.forward = functools.partial(nn.Linear.forward, replaced)
    with pytest.warns(UserWarning, match="forward was replaced"):
        assert type(sp24.sparsify_linears(replaced)) is nn.Linear


@pytest.mark.parametrize("where", [None, lambda name, layer: True], ids=["default", "tied too"])
@pytest.mark.parametrize("build", [models.gpt2, models.llama])
def test_a_baked_model_survives_save_pretrained(build, where, tmp_path):
    model = build()
    kinds, keys = [type(module) for module in model.modules()], list(model.state_dict())
    expected = models.output(sp24.sparsify_linears(model, where))
    sp24.bake(model).save_pretrained(tmp_path)
    assert [type(module) for module in model.modules()] == kinds and list(model.state_dict()) == keys
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert_close(models.output(type(model).from_pretrained(tmp_path)), expected)


def test_baking_keeps_a_shared_weight_shared_only_if_all_agree():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(2, 8)
    model[1].weight = model[0].weight
    for where, shared in ((None, True), (lambda name, layer: name == "1", False)):
        sparse = sp24.sparsify_linears(copy.deepcopy(model), where)
        expected = sparse(x)
        assert_close(sp24.bake(sparse)(x), expected)
        assert (sparse[0].weight is sparse[1].weight) == shared


def test_baking_refuses_before_it_changes_anything():
    model = sp24.sparsify_linears(models.mlp())
    before = model[0].weight.clone()
    with sp24.reuse_pruned_weights(model[2]), pytest.raises(RuntimeError, match=r"'2'.*reuse_pruned_weights"):
        sp24.bake(model)
    model[2].to("meta")
    with pytest.raises(RuntimeError, match=r"'2'.*meta device"):
        sp24.bake(model)
    same(model[0].weight, before)
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        sp24.bake({})


@pytest.mark.parametrize("finish", [lambda model: model, sp24.freeze])
def test_lora_merges_after_baking(finish):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(finish(sp24.sparsify_linears(models.llama())), config)
    expected = models.output(model)
    assert_close(models.output(sp24.bake(model).merge_and_unload()), expected)
