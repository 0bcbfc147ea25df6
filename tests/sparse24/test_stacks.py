"""The layers under checkpointing tools, accelerate, peft and transformers."""

import copy

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.testing import assert_close

from fusedops import sp24
from fusedops.sparse24._layers import convert, frozen
from tests.support import sparse24_models as models
from tests.support.sparse24_models import FORMS, in_form

pytestmark = pytest.mark.filterwarnings("ignore:.*weights of products", "ignore:torch.distributed is disabled")
every_form = pytest.mark.parametrize("form", FORMS)
X = torch.linspace(-2, 2, 7 * 12).view(7, 12).sin()


@every_form
def test_a_state_dict_is_the_layers_own_tensors(form):
    model = in_form(models.mlp(), form)
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    state = model.state_dict(keep_vars=True)
    assert state.keys() == own.keys() and all(state[key] is own[key] for key in own)


@pytest.mark.parametrize(
    "saved, into", [*((form, form) for form in FORMS), ("fixed", "moving"), ("moving", "fixed"), ("in rows", "moving")]
)
@pytest.mark.parametrize("in_place", [True, False])
def test_distributed_checkpoints(tmp_path, saved, into, in_place):
    source, target = in_form(models.mlp(), saved), in_form(models.mlp(), into)
    target(X)
    dcp.save(get_model_state_dict(source), checkpoint_id=tmp_path)
    state = target.state_dict() if in_place else get_model_state_dict(target)
    dcp.load(state, checkpoint_id=tmp_path)
    if not in_place:
        set_model_state_dict(target, state)
    assert torch.equal(target(X), source(X)) and repr(target) == repr(source)


def test_compiled_code_notices_a_rule_that_changed_in_place():
    source, target = in_form(models.mlp(), "fixed"), in_form(models.mlp(), "moving")
    compiled = torch.compile(target, backend="aot_eager", fullgraph=True)
    compiled(X)
    for key, x in target.state_dict().items():
        x.copy_(source.state_dict()[key])
    with pytest.raises(RuntimeError, match="load_state_dict"):
        compiled(X)
    target.load_state_dict(target.state_dict())
    assert_close(compiled(X), source(X))


@every_form
def test_functional_calls(form):
    model, other = in_form(models.mlp(), form), in_form(models.mlp(), form)
    before = model(X)
    assert torch.equal(torch.func.functional_call(model, other.state_dict(), X), other(X))
    assert torch.equal(model(X), before)


@every_form
def test_accelerate(tmp_path, form):
    x = torch.randn(3, 256)
    source, resumed, dispatched = (in_form(models.mlp(256, 1000, 8), form) for _ in range(3))
    for model, step in ((source, "save_state"), (resumed, "load_state")):
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(model)
        getattr(accelerator, step)(tmp_path)
    accelerate.load_checkpoint_and_dispatch(dispatched.to("meta"), str(tmp_path / "model.safetensors"), {"": "cpu"})
    offloaded = [accelerate.cpu_offload(copy.deepcopy(source), "cpu", offload_buffers=flag) for flag in (False, True)]
    assert all(next(model.parameters()).is_meta for model in offloaded)
    assert all(torch.equal(model(x), source(x)) for model in (resumed, dispatched, *offloaded))


@pytest.mark.parametrize("form", ["moving", "in rows", "fixed"])
def test_a_plain_model_refuses_the_state_dict_and_gives_its_own(form):
    model, plain = in_form(models.mlp(), form), models.mlp()
    with pytest.raises(RuntimeError, match="pruning_rule"):
        models.mlp().load_state_dict(model.state_dict())
    model.load_state_dict(plain.state_dict())
    assert_close(model[0].bias, plain[0].bias)
    baked = sp24.bake(in_form(models.mlp(), "fixed"))
    model.load_state_dict(baked.state_dict())
    assert_close(model(X), baked(X))


def test_any_loader_is_right_once_the_masks_are_fixed():
    model, plain = sp24.sparsify_linears(models.mlp(), gradient="ste"), models.mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for step in range(4):
        if step == 2:  # the momentum goes on moving the pruned weights
            sp24.fix_masks(model)
        model(X).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    plain.load_state_dict(model.state_dict(), strict=False)
    assert_close(plain(X), model(X))


def test_a_weight_that_is_tied_later_gets_no_zeros():
    layer, embedding = in_form(nn.Linear(12, 8), "fixed"), nn.Embedding(8, 12)
    layer.weight = embedding.weight
    assert layer.state_dict()["weight"].all()


def test_a_model_from_the_meta_device_keeps_its_rule():
    model = sp24.sparsify_linears(models.mlp(device="meta"), algo="causal1122")
    assigned, plain = copy.deepcopy(model), models.mlp()
    assigned.load_state_dict(plain.state_dict(), assign=True)
    model.to_empty(device="cpu").load_state_dict(plain.state_dict())
    expected = sp24.sparsify_linears(plain, algo="causal1122")(X)
    assert torch.equal(model(X), expected) and torch.equal(assigned(X), expected)


def test_reused_weights_notice_a_step_when_compiled_and_a_load_in_inference_mode():
    model = in_form(models.mlp(), "moving")
    compiled = torch.compile(model, backend="aot_eager")
    with sp24.reuse_pruned_weights(model):
        compiled(X).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        with pytest.raises(RuntimeError, match="weight changed"):
            compiled(X)
    with torch.inference_mode():
        model = in_form(models.mlp(), "moving")
        with sp24.reuse_pruned_weights(model):
            model.load_state_dict(models.mlp().state_dict())
            with pytest.raises(RuntimeError, match="weight changed"):
                model(X)


def lora(model, initialisation=False):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=initialisation)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("form", ["moving", "fixed"])
@pytest.mark.parametrize("adapters_first", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_lora_keeps_the_results(form, adapters_first, safe_merge):
    model = in_form(lora(models.llama()), form) if adapters_first else lora(in_form(models.llama(), form))
    assert not any(isinstance(x, sp24.Sparse24Linear) for name, x in model.named_modules() if "lora_" in name)
    expected = models.output(model)
    assert_close(models.output(copy.deepcopy(model).merge_and_unload(safe_merge=safe_merge)), expected)
    assert_close(models.output(model), expected)


@pytest.mark.parametrize("form", ["moving", "fixed", "frozen"])
@pytest.mark.parametrize("initialisation", ["olora", "pissa"])
def test_an_initialisation_that_changes_the_weight_is_refused(form, initialisation):
    model = in_form(models.llama(), form)
    expected = models.output(model)
    with pytest.raises(RuntimeError, match="bake"):
        lora(model, initialisation)
    assert torch.equal(models.output(model), expected)


@every_form
def test_resizing_the_vocabulary(form):
    model = in_form(models.llama(), form)
    expected = models.output(model)
    if form in ("moving", "in rows"):
        with pytest.raises(RuntimeError, match="before you prune"):
            model.resize_token_embeddings(60)
    else:
        model.resize_token_embeddings(60, mean_resizing=False)
    assert_close(models.output(model)[..., :50], expected, atol=0.02 if form == "fp8" else 1e-5, rtol=0)


@pytest.mark.parametrize("form", ["frozen", "fp8"])
@pytest.mark.parametrize(
    "build, where", [(models.gpt2, None), (models.gpt2, lambda *_: True), (models.llama, None), (models.t5, None)]
)
def test_a_frozen_model_passes_through_save_pretrained(tmp_path, build, where, form):
    model = sp24.freeze(sp24.sparsify_linears(build(), where), fp8=form == "fp8")
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    with pytest.MonkeyPatch.context() as patch:
        replaced, make_room = [], convert.make_room
        patch.setattr(convert, "make_room", lambda layer, fp8: replaced.append(layer.weight) or make_room(layer, fp8))
        patch.setattr(frozen.FrozenLayer, "_matrix", None)
        loaded = sp24.from_pretrained(tmp_path)
    assert replaced and all(weight.is_meta for weight in replaced)
    assert type(loaded) is type(model) and sp24.report(loaded) == sp24.report(model)
    assert torch.equal(models.output(loaded), models.output(model))
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)

    loaded.save_pretrained(tmp_path / "again")
    in_16_bits = sp24.from_pretrained(tmp_path / "again", dtype=torch.bfloat16)
    assert_close(models.output(in_16_bits).float(), models.output(model), atol=0.2, rtol=0.1)
    state = safetensors.torch.load_file(tmp_path / "again" / "model.safetensors")
    assert torch.equal(models.output(sp24.load_frozen(build(), state)), models.output(model))


def test_from_pretrained_needs_a_frozen_model(tmp_path):
    sp24.bake(in_form(models.llama(), "frozen")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no frozen model"):
        sp24.from_pretrained(tmp_path)


@pytest.mark.parametrize("gated", [False, True])
def test_by_default_no_token_depends_on_another(on_any, gated):
    model = sp24.Sparse24MLP(32, 64, device=on_any, dtype=torch.float16, sparse="activations", gated=gated)
    x = torch.randn(8, 32, device=on_any).half()
    changed = x.clone()
    changed[3] *= -9
    others = torch.arange(8) != 3
    assert torch.equal(model(x)[others], model(changed)[others])


def test_a_checkpoint_says_how_its_activations_were_pruned():
    source, target = (sp24.Sparse24MLP(12, 16, sparse="activations", algo=algo) for algo in ("causal1122", None))
    dense = {key: x for key, x in source.state_dict().items() if key != "pruning_rule"}
    target.load_state_dict(dense)
    assert target.prune_activations == "largest_abs_notranspose"
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(X), source(X))
    with pytest.raises(RuntimeError, match="pruning_rule"):
        sp24.Sparse24MLP(12, 16).load_state_dict(source.state_dict())
