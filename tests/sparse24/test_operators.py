"""Pointwise operators, views and gradients."""

import pytest
import torch
import torch.nn.functional as F

from fusedops import sp24
from tests.support.sparse24 import BY_MAGNITUDE, integers, mask_of, near, randn, same
from tests.support.sparse24_models import MODELS, check_activations


@pytest.mark.parametrize(
    "function",
    [
        F.relu,
        F.gelu,
        F.silu,
        lambda s: F.gelu(s, approximate="tanh"),
        lambda s: -s * 3,
        lambda s: s * s,
        lambda s: torch.add(s, s.t().t(), alpha=2),
        lambda s: s * torch.tensor(2.0),
        lambda s: s * torch.arange(40, device=s.device),
        lambda s: s.detach().clone().view(-1, 40).transpose(0, 1).permute(1, 0).float(),
    ],
)
def test_pointwise(on, function):
    sparse = sp24.sparsify24(randn(18, 40, on=on))
    result = function(sparse)
    assert type(result) is type(sparse)
    same(result, function(sparse.to_dense()))
    same(result.t(), function(sparse.to_dense()).t())


def test_pruned_entries_stay_zero(on):
    sparse = sp24.sparsify24(randn(32, 32, on=on).abs() + 1)
    expected = torch.where(mask_of(sparse), torch.inf, 0).half()
    infinite = torch.full_like(expected, torch.inf)
    for result in (sparse * torch.inf, sparse * infinite, infinite * sparse, sparse.add(sparse, alpha=torch.inf)):
        same(result, expected)


def test_refusals():
    x = torch.randn(8, 8)
    sparse = sp24.sparsify24(x)
    for other in (sparse.t(), sp24.sparsify24(x), x, 1):
        with pytest.raises(ValueError, match="same mask"):
            sparse + other
    for name, call in {
        "sum": sparse.sum,
        "exp": sparse.exp,
        "select": lambda: sparse[0],
        "mul_": lambda: sparse.mul_(2),
        "view": lambda: sparse.view(-1),
        "_to_copy": sparse.int,
    }.items():
        with pytest.raises(NotImplementedError, match=rf"aten\.{name}.*\.to_dense\(\)"):
            call()
    assert repr(sparse) == "Sparse24TensorCutlass(shape=torch.Size([8, 8]))"


@pytest.mark.parametrize("backend", ["cutlass", "cusparselt"])
@pytest.mark.parametrize("gradient", ["24sparse", "24dense", "ste"])
def test_gradient_modes(on, backend, gradient):
    x, incoming = randn(20, 136, on=on, grad=True), randn(136, 20, on=on).t()
    pattern = sp24.sparsify24(x, gradient=gradient, backend=backend)
    expected = incoming if gradient == "ste" else incoming * mask_of(pattern)
    for out in (
        pattern,
        sp24.sparsify24_like(x, pattern, gradient),
        sp24.sparsify24_like(x, pattern, gradient, "dense"),
    ):
        (grad,) = torch.autograd.grad(out, x, incoming)
        assert isinstance(grad, sp24.Sparse24Tensor) == (gradient == "24sparse")
        assert gradient != "24dense" or grad.is_contiguous()
        same(grad, expected)


def test_scaled_straight_through(on):
    x, incoming = randn(20, 136, on=on, grad=True), randn(20, 136, on=on)
    sparse = sp24.sparsify24_ste(x, bw_mul0=0.1, bw_mul1=3)
    factors = torch.where(mask_of(sparse), 3, 0.1).half()
    same(torch.autograd.grad(sparse, x, incoming, retain_graph=True)[0], incoming * factors)
    with pytest.raises(AssertionError, match="dense gradient"):
        sparse.backward(sparse.detach())


@pytest.mark.parametrize("algo", [BY_MAGNITUDE, "largest_notranspose"])
def test_weights(on, algo):
    leaves = x, w, bias = [integers(*shape, on=on, grad=True) for shape in ((3, 7, 40), (24, 40), (24,))]
    sparse, incoming = sp24.sparsify24(w, algo, "24dense", "cusparselt"), integers(3, 7, 24, on=on)
    grads = torch.autograd.grad(F.linear(x, sparse, bias), leaves, incoming)
    expected = torch.autograd.grad(F.linear(x, w * mask_of(sparse), bias), leaves, incoming)
    assert all(map(torch.equal, grads, expected)) and all(grad.is_contiguous() for grad in grads)


def test_a_frozen_matrix_passes_gradients_to_a_batch(on):
    sparse, x = sp24.sparsify24(integers(24, 16, on=on)), integers(3, 16, 5, on=on, grad=True)
    same(*(torch.autograd.grad((s @ x).sum(), x)[0] for s in (sparse, sparse.to_dense())))


@pytest.mark.parametrize("model", MODELS)
def test_activations(on, model):
    check_activations(on, MODELS[model])


def test_first_and_second_derivatives():
    w, x = (randn(*shape, on="cpu", dtype=torch.float64, grad=True) for shape in ((5, 6), (3, 6)))

    def layer(x, w):
        return F.linear(x, sp24.sparsify24(w, gradient="24dense")).tanh()

    assert torch.autograd.gradcheck(layer, (x, w)) and torch.autograd.gradgradcheck(layer, (x, w))


def test_autocast_with_a_float32_weight(device):
    w, x = (randn(*shape, on=device, dtype=torch.float32, grad=True) for shape in ((24, 40), (7, 40)))
    keep = mask_of(sp24.sparsify24(w))
    with torch.autocast(device, torch.bfloat16):
        out, expected = F.linear(x, sp24.sparsify24(w, gradient="24dense")), F.linear(x, w * keep)
    assert out.dtype == torch.bfloat16
    near(out, expected)
    for grad, wanted in zip(*(torch.autograd.grad(y.sum(), (x, w)) for y in (out, expected)), strict=True):
        assert grad.dtype == torch.float32
        near(grad.bfloat16(), wanted)
