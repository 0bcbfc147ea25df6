"""One-shot pruning, fixed masks and masked decay."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fusedops import sp24
from tests.support import sparse24_models as models
from tests.support.sparse24 import BY_MAGNITUDE, integers, reference_mask, same

pytestmark = pytest.mark.filterwarnings("ignore:.*weights of products")


@pytest.mark.parametrize(("transposable", "algo"), [(False, "largest_abs_notranspose"), (True, BY_MAGNITUDE)])
def test_weights_are_ranked_by_the_norms_of_their_inputs(device, transposable, algo, capsys):
    layer = nn.Linear(18, 12, device=device)
    x = torch.randn(3, 7, 18, device=device) * torch.randn(18, device=device).exp()
    weight = layer.weight.detach().clone()
    mask = reference_mask(weight * x.norm(dim=(0, 1)), algo)
    assert not torch.equal(mask, reference_mask(weight, algo))
    sp24.prune_linears(layer, iter([x[0], (x[1],), {"input": x[2]}]), transposable=transposable, method="wanda")
    same(layer.fixed_mask, mask)
    same(layer.weight, weight * mask)
    assert_close(layer(x), x @ (weight * mask).t() + layer.bias)
    assert "4/4" in capsys.readouterr().err


def test_padding_and_dropout_do_not_count():
    plain = models.gpt2()
    padded = copy.deepcopy(plain).train()
    tokens = nn.functional.pad(models.TOKENS, (0, 20))
    sp24.prune_linears(plain, [models.TOKENS])
    sp24.prune_linears(padded, [{"input_ids": tokens, "attention_mask": (torch.arange(32) < 12).expand(2, 32)}])
    assert_close(padded.state_dict(), plain.state_dict())
    assert all(module.training for module in padded.modules())


def test_a_tied_embedding_keeps_its_values():
    model = models.gpt2()
    before = model.transformer.wte.weight.clone()
    sp24.prune_linears(model, [models.TOKENS], lambda name, layer: name == "lm_head")
    same(model.transformer.wte.weight, before)
    assert model.lm_head.fixed_mask.float().mean() == 0.5


def test_sparse_rows_survive_inputs_that_are_always_zero():
    layer = nn.Linear(8, 8)
    layer.weight.data = weight = models.two_of_four(layer.weight)
    before = weight.clone()
    same(sp24.prune_linears(layer, [torch.zeros(1, 8)]).weight, before)


def test_a_layer_that_no_batch_reaches_is_named():
    model = nn.Linear(8, 8)
    model.spare = nn.Linear(8, 8)
    expected = models.two_of_four(model.spare.weight)
    with pytest.warns(UserWarning, match="never reached spare"):
        sp24.prune_linears(model, [torch.randn(2, 8)])
    same(model.spare.weight, expected)


@pytest.mark.parametrize(
    ("batches", "error", "words"),
    [
        ([], ValueError, "batches is empty"),
        (torch.ones(2, 12), TypeError, "put it in a list"),
        ([torch.ones(12), torch.full((12,), torch.nan)], ValueError, "not finite"),
        ([torch.ones(12), torch.ones(5)], RuntimeError, "shapes"),
    ],
)
def test_bad_batches_change_nothing(batches, error, words):
    model = models.mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=words):
        sp24.prune_linears(model, batches)
    assert_close(model.state_dict(), before)
    assert model.training and type(model[0]) is nn.Linear and not model[0]._forward_hooks


@pytest.mark.parametrize("algo", [BY_MAGNITUDE, "largest_abs_notranspose"])
def test_a_fixed_mask_outlasts_a_change_of_weights(on, algo):
    layer = sp24.Sparse24Linear(40, 24, False, on, torch.float16, algo=algo)
    mask, x = reference_mask(layer.weight, algo), integers(5, 40, on=on, grad=True)
    sp24.fix_masks(layer).weight.data = integers(24, 40, on=on)
    expected = x @ (layer.weight * mask).t()
    same(layer(x), expected)
    leaves = (x, layer.weight)
    assert_close(torch.autograd.grad(layer(x).sum(), leaves), torch.autograd.grad(expected.sum(), leaves))
    same(torch.vmap(layer)(x), expected)
    with sp24.reuse_pruned_weights(layer):
        same(layer(x), expected)


def test_a_fixed_mask_is_saved_and_compiles(device):
    model, x = sp24.fix_masks(sp24.sparsify_linears(models.mlp(device=device))), torch.randn(3, 12, device=device)
    nn.init.normal_(model[0].weight)
    resumed = sp24.sparsify_linears(models.mlp(device=device))
    resumed.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for other in (resumed, torch.load(file, weights_only=False), compiled, copy.deepcopy(model).type(x.dtype)):
        assert_close(other(x), model(x))


@pytest.mark.parametrize(
    ("mask", "words"),
    [(torch.ones(8, 8).bool(), "more than two"), (torch.zeros(8, 8), "booleans")],
)
def test_a_bad_mask_is_refused(mask, words):
    layer = sp24.fix_masks(sp24.Sparse24Linear(8, 8))
    state = nn.Linear(8, 8).state_dict() | {"fixed_mask": mask}
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state)


def test_decay_pulls_on_the_pruned_weights_only(device):
    layer = sp24.Sparse24Linear(12, 8, device=device, gradient="ste")
    layer(torch.randn(3, 12, device=device)).sum().backward()
    expected = layer.weight.grad + 0.25 * layer.weight * ~reference_mask(layer.weight, BY_MAGNITUDE)
    twin = sp24.Sparse24Linear(12, 8, device=device)
    twin.weight = layer.weight
    sp24.decay_pruned_weights(nn.ModuleList([layer, twin, sp24.Sparse24Linear(4, 4)]), 0.25)
    assert_close(layer.weight.grad, expected)
    with pytest.raises(ValueError, match="strength"):
        sp24.decay_pruned_weights(layer, -1)
    with pytest.raises(ValueError, match="no pruned layer"):
        sp24.decay_pruned_weights(nn.Linear(4, 4), 1)
