import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops import sp24
from fusedops.sparse24 import _steps
from tests.support.sparse24 import BY_MAGNITUDE, by_hand, integers, mask_of, near, randn, same, whole_number_layer


@pytest.mark.parametrize("options", [{}, {"gradient": "ste", "bias": False}, {"algo": "largest_notranspose"}], ids=str)
@pytest.mark.parametrize("batch", [(), (0,), (3, 7)])
def test_values_and_gradients(on, options, batch):
    layer, x = whole_number_layer(on, **options), integers(*batch, 40, on=on, grad=True)
    leaves, incoming = (x, *layer.parameters()), integers(*batch, 24, on=on)
    same(layer(x), by_hand(layer, x))
    expected = torch.autograd.grad(by_hand(layer, x), leaves, incoming)
    for out in (layer(x), checkpoint(layer, x, use_reentrant=False)):
        assert all(map(torch.equal, torch.autograd.grad(out, leaves, incoming), expected))


def test_sparse_inputs_and_gradients(on):
    layer, x = whole_number_layer(on), sp24.sparsify24(integers(8, 40, on=on))
    outs = layer(x), by_hand(layer, x.to_dense())
    same(*(torch.autograd.grad(sp24.sparsify24(out).to_dense().sum(), layer.weight)[0] for out in outs))


def test_autocast_chooses_the_mask_in_float32(device):
    layer, x = sp24.Sparse24Linear(256, 64, device=device), torch.randn(9, 256, device=device)
    with torch.autocast(device, torch.bfloat16):
        out, expected = layer(x), by_hand(layer, x)
        with sp24.reuse_pruned_weights(layer):
            same(layer(x), out)
    near(out, expected)
    out.sum().backward()
    assert layer.weight.grad.dtype == layer.bias.grad.dtype == torch.float32
    assert not layer.weight.grad[~mask_of(sp24.sparsify24(layer.weight, BY_MAGNITUDE))].any()


def test_swapping_keeps_parameters():
    model = nn.Sequential(nn.Linear(8, 16), nn.MultiheadAttention(16, 2), nn.Linear(16, 4))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    with pytest.warns(UserWarning, match="out_proj: it is of a subclass"):
        assert fusedops.sparsify_linears(model, lambda name, layer: name != "2", gradient="ste") is model
    assert [name for name, layer in model.named_modules() if isinstance(layer, sp24.Sparse24Linear)] == ["0"]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model.state_dict().keys() == {*keys, "0.pruning_rule", "0.mask_bits"}
    assert "gradient='ste'" in repr(model)
    assert type(fusedops.sparsify_linears(nn.Linear(4, 4))) is sp24.Sparse24Linear


def test_reuse_notices_a_fused_optimiser():
    layer, x = sp24.Sparse24Linear(8, 8), torch.randn(2, 8)
    with sp24.reuse_pruned_weights(layer):
        layer(x).sum().backward()
        torch.optim.AdamW([layer.bias], fused=True).step()
        layer(x)
        torch.optim.AdamW([layer.weight], fused=True).step()
        with pytest.raises(RuntimeError, match="weight changed"):
            layer(x)


def test_reuse_is_explicit(on, monkeypatch):
    layer, x = whole_number_layer(on), integers(8, 40, on=on)
    layer(x)
    layer.weight.data.neg_()
    expected, calls, prune = by_hand(layer, x), [], _steps.prune
    same(layer(x), expected)
    monkeypatch.setattr(_steps, "prune", lambda *arguments: calls.append(1) or prune(*arguments))
    with sp24.reuse_pruned_weights(layer):
        for _ in range(3):
            same(out := layer(x), expected)
            out.sum().backward()
        assert len(calls) == 1
        assert copy.deepcopy(layer)._held is None
        with torch.no_grad():
            layer.weight.neg_()
        with pytest.raises(RuntimeError, match="weight changed"):
            layer(x)
    same(layer.weight.grad, 3 * torch.autograd.grad(expected.sum(), layer.weight)[0])
    same(layer(x), by_hand(layer, x))


def test_bad_arguments():
    with pytest.raises(ValueError, match="gradient"):
        sp24.Sparse24Linear(4, 4, gradient="24sparse")
    model = nn.Linear(4, 4)
    with pytest.raises(RuntimeError, match="algo"):
        sp24.sparsify_linears(model, algo="best")
    assert type(model) is nn.Linear
    layer = sp24.Sparse24Linear(4, 4)
    for x, words in (
        (torch.ones(5), "4 features"),
        (randn(4, on="cpu"), "float16"),
        (torch.ones(4).to("meta"), "meta"),
    ):
        with pytest.raises(RuntimeError, match=f"input.*{words}"):
            layer(x)
