"""Frozen layers, and what is stored of them."""

import copy
import io
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fusedops import sp24
from tests.support import sparse24_models as models
from tests.support.sparse24 import ALGOS, integers, near, randn, same

pytestmark = pytest.mark.filterwarnings("ignore:.*weights of products")

VERSION_1 = {
    "format": torch.tensor([1, 2, 10]),
    "weight": torch.tensor([[[1.0, 2], [3, 4], [5, 6]], [[7, 8], [0, 9], [10, 0]]]),
    "positions": torch.tensor([[0xE4, 0x04], [0xC9, 0x0D]], dtype=torch.uint8),
}
VERSION_1_DENSE = torch.tensor([[1.0, 2, 0, 0, 0, 0, 3, 4, 5, 6], [0, 7, 8, 0, 0, 0, 0, 9, 0, 10]])


def frozen_and_plain(model):
    sp24.sparsify_linears(model)
    plain = sp24.bake(copy.deepcopy(model))
    return sp24.freeze(model), plain


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("batch", [(), (0,), (3, 7)])
def test_results_and_gradients_stay(on, algo, batch):
    layer = sp24.Sparse24Linear(42, 23, device=on, dtype=torch.float16, algo=algo)
    layer.load_state_dict({"weight": integers(23, 42, on=on), "bias": integers(23, on=on)})
    x, incoming = integers(*batch, 42, on=on, grad=True), integers(*batch, 23, on=on)
    expected = layer(x)
    gradients = torch.autograd.grad(expected, (x, layer.bias), incoming)
    sp24.freeze(layer)
    same(layer(x), expected)
    assert_close(torch.autograd.grad(layer(x), (x, layer.bias), incoming), gradients, rtol=0, atol=0)
    with torch.inference_mode():
        same(layer(x), expected)


def test_only_the_packed_bytes_remain():
    layer = sp24.Sparse24Linear(256, 384, bias=False, dtype=torch.bfloat16)
    dense, weight = layer.weight.nbytes, weakref.ref(layer.weight)
    sp24.freeze(layer)
    assert weight() is None and not any(x.requires_grad for x in layer.parameters())
    assert layer.packed.nbytes + layer.packed_meta.nbytes == dense * 9 / 16
    assert sum(x.nbytes for x in layer.state_dict().values()) < 0.57 * dense


def test_version_1_is_read():
    layer = sp24.load_frozen(nn.Linear(10, 2, bias=False), VERSION_1)
    same(layer(torch.eye(10)).t(), VERSION_1_DENSE)


def test_version_3_as_it_is_stored():
    state = sp24.load_frozen(nn.Linear(10, 2, bias=False), VERSION_1).state_dict()
    assert list(state) == ["packed", "format", "packed_meta"] and state["format"].tolist() == [3, 2, 10]
    assert state["packed"].shape == (1, 2, 128, 32) and state["packed"][0, 0, 0, :6].tolist() == [1, 2, 3, 4, 5, 6]
    assert state["packed_meta"].shape == (1, 2, 1024) and state["packed_meta"][0, 0, 0] == 0xE4
    for change, words in (
        ({"packed_meta": state["packed_meta"] * 0}, "not in order"),
        ({"packed": torch.ones(3)}, "packed must"),
    ):
        with pytest.raises(RuntimeError, match=words):
            sp24.load_frozen(nn.Linear(10, 2, bias=False), state | change)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": torch.tensor([5, 2, 10])}, "upgrade fusedops"),
        ({"format": torch.tensor([1, 2, 9])}, r"\[2, 9\], but the layer has \[2, 10\]"),
        ({"weight": torch.zeros(2, 6)}, "weight must be"),
        ({"positions": VERSION_1["positions"].half()}, "positions must be"),
        ({"positions": torch.zeros(2, 2, dtype=torch.uint8)}, "not in order"),
        ({"weight": torch.ones(2, 3, 2)}, "after the last input"),
        ({"positions": None}, "positions is missing"),
    ],
)
def test_damaged_entries_change_nothing(change, words):
    state = {key: x for key, x in (VERSION_1 | change).items() if x is not None}
    plain, frozen = nn.Linear(10, 2, bias=False), sp24.load_frozen(nn.Linear(10, 2, bias=False), VERSION_1)
    with pytest.raises(RuntimeError, match=words):
        sp24.load_frozen(plain, state)
    with pytest.raises(RuntimeError, match=words):
        frozen.load_state_dict(state)
    assert type(plain) is nn.Linear
    same(frozen.weight.clone(), VERSION_1_DENSE)


def test_another_model_is_refused_unchanged():
    state = frozen_and_plain(models.mlp())[0].state_dict()
    for model, words in (
        (models.mlp(bias=False), "keys that model lacks: 0.bias"),
        (models.mlp().append(nn.LayerNorm(8)), "lacks 3.bias"),
        (models.mlp(device="meta"), "assign=True"),
    ):
        with pytest.raises((RuntimeError, ValueError), match=words):
            sp24.load_frozen(model, state)
        assert type(model[0]) is nn.Linear
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.weight"):
        models.mlp().load_state_dict(state)
    with pytest.raises(ValueError, match="no frozen layer"):
        sp24.load_frozen(models.mlp(), models.mlp().state_dict())
    with pytest.raises(ValueError, match="no 2:4 layer"):
        sp24.freeze(models.mlp())


@pytest.mark.parametrize("build", [models.gpt2, models.llama, models.t5])
def test_a_model_passes_through_safetensors(build, tmp_path):
    frozen, plain = frozen_and_plain(build())
    safetensors.torch.save_model(frozen, tmp_path / "model.safetensors")
    loaded = sp24.load_frozen(build(), safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_close(models.output(loaded), models.output(plain))
    assert list(sp24.bake(loaded).state_dict()) == list(plain.state_dict())
    assert_close(loaded.state_dict(), plain.state_dict())
    assert sp24.report(sp24.freeze(loaded)) == sp24.report(frozen)


def test_loading_is_in_place_and_takes_sparse_dense_weights(device):
    frozen, _ = frozen_and_plain(models.mlp(device=device))
    x, addresses = torch.randn(3, 12, device=device), [each.data_ptr() for each in frozen.state_dict().values()]
    for source in (frozen_and_plain(models.mlp())[0], frozen_and_plain(models.mlp())[1]):
        frozen.load_state_dict(source.state_dict())
        assert_close(frozen(x), source.to(device)(x))
    assert [each.data_ptr() for each in frozen.state_dict().values()] == addresses
    with pytest.raises(RuntimeError, match=r"0\.weight is not 2:4"):
        frozen.load_state_dict(models.mlp().state_dict())


def test_loading_into_a_model_on_the_meta_device():
    (frozen, plain), x = frozen_and_plain(models.mlp(dtype=torch.float64)), torch.randn(3, 12, dtype=torch.float64)
    assert_close(sp24.load_frozen(models.mlp(device="meta"), frozen.state_dict(), assign=True)(x), plain(x))


def test_a_pickle():
    (frozen, plain), x = frozen_and_plain(models.mlp()), torch.randn(3, 12)
    torch.save(frozen, file := io.BytesIO())
    file.seek(0)
    assert_close(torch.load(file, weights_only=False)(x), plain(x))


@pytest.mark.parametrize(
    "move",
    [
        lambda model: model.to(torch.bfloat16),
        lambda model: model.type(torch.bfloat16),
        lambda model: model.bfloat16().to(memory_format=torch.channels_last),
    ],
)
def test_moving(device, move):
    frozen, plain = (move(model).to(device) for model in frozen_and_plain(models.mlp()))
    x = randn(3, 12, on=device, dtype=torch.bfloat16)
    near(frozen(x), plain(x))


def test_autocast_and_transforms(device):
    frozen, plain = frozen_and_plain(models.mlp(device=device))
    x = torch.randn(3, 12, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert frozen(x).dtype == torch.bfloat16
        near(frozen(x), plain(x))
    for transform in (torch.vmap, torch.func.jacrev, torch.func.jacfwd):
        assert_close(transform(frozen)(x), transform(plain)(x))
    assert torch.autograd.gradgradcheck(frozen.double(), x.double().requires_grad_())


def test_the_weight_can_be_read_and_not_written():
    frozen, plain = (model[0] for model in frozen_and_plain(models.mlp()))
    x = torch.randn(3, 12, requires_grad=True)
    assert_close(F.linear(x, frozen.weight), F.linear(x, plain.weight))
    assert_close(*(torch.autograd.grad((x @ layer.weight.t()).sum(), x) for layer in (frozen, plain)))
    same(torch.empty(20, 12).copy_(frozen.weight), plain.weight)
    for write in (
        lambda weight: weight.add_(1),
        lambda weight: weight.data.zero_(),
        lambda weight: weight.detach()[0].fill_(1),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: setattr(weight, "data", torch.zeros(20, 12)),
        lambda weight: torch.neg(plain.weight.detach(), out=weight),
    ):
        with pytest.raises(RuntimeError, match="bake"):
            write(frozen.weight)


def test_inference_mode():
    model, x = models.mlp(), torch.randn(3, 12, requires_grad=True)
    gradients = []
    for change in (lambda: sp24.prune_linears(model, [x]), lambda: sp24.freeze(model)):
        with torch.inference_mode():
            change()
        gradients += torch.autograd.grad(model(x).sum(), x)
    assert_close(*gradients)
    weight = model[0].weight
    with torch.inference_mode():
        for each in (weight, model[0].weight):
            assert_close(x @ each.t() + model[0].bias, model[0](x))
            assert_close(F.linear(x.double(), each.double()), F.linear(x, each).double(), rtol=1e-5, atol=1e-5)
            with pytest.raises(RuntimeError, match="bake"):
                each[0].zero_()


@pytest.mark.parametrize("build", [models.gpt2, models.t5])
def test_compiled(build):
    frozen, plain = frozen_and_plain(build())
    assert_close(models.output(torch.compile(frozen, fullgraph=True, backend="aot_eager")), models.output(plain))


def test_compiled_gradients_and_export(device):
    frozen, plain = frozen_and_plain(models.mlp(device=device))
    x = torch.randn(3, 12, device=device, requires_grad=True)
    compiled = torch.compile(frozen, fullgraph=True, backend="aot_eager")
    assert_close(*(torch.autograd.grad(model(x).square().sum(), x) for model in (compiled, plain)))
    with torch.no_grad():
        assert_close(torch.export.export(frozen, (x.detach(),)).module()(x), plain(x))


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_sees_new_inputs_and_loaded_weights():
    frozen, _ = frozen_and_plain(models.mlp(256, 512, 256, device="cuda", dtype=torch.float16))
    other, plain = frozen_and_plain(models.mlp(256, 512, 256, device="cuda", dtype=torch.float16))
    x, graph = randn(4, 256, on="cuda"), torch.cuda.CUDAGraph()
    frozen(x)
    with torch.cuda.graph(graph):
        out = frozen(x)
    x.normal_()
    frozen.load_state_dict(other.state_dict())
    graph.replay()
    near(out, plain(x))
