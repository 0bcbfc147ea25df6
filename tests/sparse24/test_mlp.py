"""The fused MLP against its layers in float64, under the masks that it chose."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fusedops
from fusedops import sparse24
from fusedops.sparse24 import Sparse24MLP, _activations, _steps
from fusedops.sparse24._backends import pytorch
from fusedops.sparse24._backends.hopper import tiles
from tests.support import sparse24_models as models

FUNCTIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "squared_relu": lambda x: F.relu(x) ** 2,
}
KINDS = ["weights", "activations"]


@pytest.fixture
def steps(monkeypatch):
    """The name and results of each step that runs."""
    seen, run = [], _steps._plan.run

    def recording(name, *arguments):
        seen.append((name, run(name, *arguments)))
        return seen[-1][1]

    monkeypatch.setattr(_steps._plan, "run", recording)
    return seen


def with_gradients(function, x, parameters, d_out):
    out = function(x)
    return out, *torch.autograd.grad(out, [x, *parameters], d_out.to(out.dtype))


def reference(model, x, d_out, keep):
    """`keep` is the mask of the activations, if they are pruned."""
    exact = copy.deepcopy(model).cpu().double()

    def run(x):
        function = FUNCTIONS[model.activation]
        gate, up = exact.gate_proj, exact.up_proj
        hidden = function(up(x)) if gate is None else function(gate(x)) * up(x)
        return exact.down_proj(hidden if keep is None else hidden * keep.cpu().view(hidden.shape))

    with fusedops.backend("torch"):
        return with_gradients(run, x.detach().cpu().double().requires_grad_(), exact.parameters(), d_out.cpu())


def check(model, x, steps):
    d_out = torch.randn_like(x)
    found = with_gradients(model, x, model.parameters(), d_out)
    names, keep = [name for name, _ in steps], None
    if model.prune_activations is None:
        assert "activated_product" in names and "differentiated_product" in names
    else:
        masks = dict(steps)["prune_activated"][-1]
        keep = pytorch.decode_masks(masks, False, x[..., 0].numel(), model.up_proj.out_features)
        assert 0.4 < keep.float().mean() <= 0.51
    for got, expected in zip(found, reference(model, x, d_out, keep), strict=True):
        assert (got.cpu() - expected).norm() <= 2 * torch.finfo(x.dtype).eps * expected.norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation, gated", [("gelu", False), ("silu", True)])
def test_results_and_gradients(on_any, steps, kind, activation, gated):
    model = Sparse24MLP(72, 140, True, on_any, torch.float16, activation=activation, gated=gated, sparse=kind)
    check(model, (3 * torch.randn(2, 25, 72, device=on_any)).half().requires_grad_(), steps)


def test_activations_in_tiles(on_any, steps):
    model = Sparse24MLP(72, 140, True, on_any, torch.float16, sparse="activations", algo="largest_abs_values_greedy")
    check(model, (3 * torch.randn(2, 25, 72, device=on_any)).half().requires_grad_(), steps)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation, gated", [("gelu_tanh", True), ("squared_relu", False)])
def test_the_other_activations(on, steps, kind, activation, gated):
    model = Sparse24MLP(40, 75, False, on, torch.bfloat16, activation=activation, gated=gated, sparse=kind, algo="")
    check(model, torch.randn(33, 40, device=on).bfloat16().requires_grad_(), steps)


@pytest.mark.emulated
def test_the_largest_tile_loads_every_strip(steps, monkeypatch):
    """It leaves the epilogue the fewest registers."""
    monkeypatch.setattr(tiles, "choose_fused", lambda *_: tiles.SPARSE[0]._replace(cluster=1))
    model = Sparse24MLP(16, 40, False, "cpu", torch.float16, activation="silu", gated=True)
    with fusedops.backend("hopper"):
        check(model, torch.randn(200, 16).half().requires_grad_(), steps)


@pytest.mark.hopper
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation, gated", [("gelu", False), ("silu", True)])
def test_many_tiles(steps, kind, activation, gated):
    model = Sparse24MLP(136, 3100, True, "cuda", torch.bfloat16, activation=activation, gated=gated, sparse=kind)
    check(model, torch.randn(7001, 136, device="cuda").bfloat16().requires_grad_(), steps)


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_the_activation_is_right_over_the_whole_range(on_any, activation):
    x = torch.cat([torch.linspace(-12, 12, 2040), torch.tensor([-6e4, -300, -0.0, 1e-4, 300, 6e4, 30, torch.nan])])
    x = F.pad(x[:, None], (0, 3)).view(-1, 64).to(on_any, torch.float16)
    keep = torch.arange(64, device=on_any).expand_as(x) % 4 == 0
    masks, exact = pytorch.encode_masks(keep & (torch.arange(len(x), device=on_any)[:, None] % 2 == 0)), x.double()
    meta = _steps.pack("torch", x, masks, False, True, False, True)[1]
    function, backward = _activations.ACTIVATIONS[activation]
    for derivative, expected in ((False, function(exact)), (True, backward(torch.ones_like(exact), exact))):
        values, _ = _steps.pack_activated(scoped(), x, activation, derivative, torch.ones_like(x), None, masks, False)
        got = _steps.unpack("torch", values, meta, *x.shape)[::2, ::4]
        torch.testing.assert_close(got.double(), expected[::2, ::4], atol=2e-4, rtol=1e-3, equal_nan=True)


def scoped():
    return fusedops._runtime.settings.scoped_names()


@pytest.mark.parametrize("kind", KINDS)
def test_hooks_run_and_change_nothing(kind, steps):
    model, x, calls = Sparse24MLP(12, 20, gated=True, sparse=kind).double(), torch.randn(9, 12).double(), []
    expected = model(x)
    model.up_proj.register_forward_hook(lambda *_: calls.append(len(steps)))
    torch.testing.assert_close(model(x), expected)
    assert len(calls) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives_and_transforms(kind):
    model = Sparse24MLP(4, 8, dtype=torch.float64, activation="silu", gated=True, sparse=kind)
    x = torch.randn(4, 4, dtype=torch.float64, requires_grad=True)

    def run(x, weight):
        return torch.func.functional_call(model, {"up_proj.weight": weight}, x)

    inputs = (x, model.up_proj.weight.detach().requires_grad_())
    assert torch.autograd.gradcheck(run, inputs, check_batched_grad=True, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("kind", KINDS)
def test_compiled_under_autocast(device, kind):
    model, x = Sparse24MLP(16, 24, device=device, gated=True, sparse=kind), torch.randn(20, 16, device=device)
    d_out, compiled = torch.randn_like(x), torch.compile(model, backend="aot_eager", fullgraph=True)

    def cast(function):
        return torch.autocast(device, torch.bfloat16)(function)

    found, expected = (
        with_gradients(cast(f), x.requires_grad_(), model.parameters(), d_out) for f in (compiled, model)
    )
    assert found[0].dtype == torch.bfloat16
    torch.testing.assert_close(found, expected)


def test_it_has_the_state_of_llamas_and_can_be_held_frozen_and_baked(steps):
    plain = models.llama().model.layers[0].mlp
    model, x = Sparse24MLP(16, 32, bias=False, activation="silu", gated=True), torch.randn(5, 16)
    model.load_state_dict(plain.state_dict())
    expected = fusedops.sparsify_linears(plain)(x)
    with fusedops.reuse_pruned_weights(model):
        steps.clear()
        torch.testing.assert_close(model(x), expected)
        assert "prune" not in dict(steps)
    for change in (lambda m: pickle.loads(pickle.dumps(m)), sparse24.freeze, sparse24.bake):
        torch.testing.assert_close(change(model)(x), expected)


def test_gpt2s_layers_and_a_mask_that_is_not_transposable():
    up, down = (transformers.Conv1D(*sizes) for sizes in ((24, 8), (8, 24)))
    x = torch.randn(6, 8)
    for algo in ("", "largest_abs_notranspose"):
        layers = fusedops.sparsify_linears(copy.deepcopy(nn.Sequential(up, nn.GELU(), down)), algo=algo)
        torch.testing.assert_close(sparse24.mlp(x, layers[0], layers[2]), layers(x))


@pytest.mark.parametrize("kind", KINDS)
def test_no_tokens(kind):
    model = Sparse24MLP(8, 12, sparse=kind)
    model(torch.randn(0, 8)).sum().backward()
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_bad_arguments():
    model = Sparse24MLP(8, 12)
    with pytest.raises(ValueError, match="activation must be one of"):
        Sparse24MLP(8, 12, activation="relu")
    with pytest.raises(RuntimeError, match="input must end in 8"):
        model(torch.randn(2, 9))
    with pytest.raises(RuntimeError, match="down takes 8 features"):
        sparse24.mlp(torch.randn(2, 8), model.up_proj, model.up_proj)
