"""PyTorch's transforms, each as a function of `(f, inputs)`, to hold an operator to its plain definition."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad


def _like(x, seed, *leading):
    values = torch.randn(*leading, *x.shape, generator=torch.Generator().manual_seed(seed))
    return values.to(x.device, x.dtype)


def _tangents(inputs):
    return tuple(_like(x, seed) for seed, x in enumerate(inputs))


def _samples(inputs, dim=0):
    return tuple(_like(x, seed, 3).movedim(0, dim) for seed, x in enumerate(inputs))


def _loss(f):
    """Not linear in the result, so that second derivatives need both the output's gradient and the inputs."""
    return lambda *inputs: f(*inputs).sin().sum()


def _gradient(f, inputs):
    return func.grad(_loss(f), tuple(range(len(inputs))))


def grad(f, inputs):
    return _gradient(f, inputs)(*inputs)


def vmap(f, inputs):
    return torch.vmap(f, in_dims=1)(*_samples(inputs, 1))


def vmap_of_the_last(f, inputs):
    return torch.vmap(lambda last: f(*inputs[:-1], last))(_samples(inputs)[-1])


def vmap_of_grad(f, inputs):
    """Each sample's gradient, also for the inputs that they share."""
    return torch.vmap(lambda first: _gradient(f, inputs)(first, *inputs[1:]))(_samples(inputs)[0])


def grad_of_vmap(f, inputs):
    return grad(torch.vmap(f, (0, *[None] * (len(inputs) - 1))), (_samples(inputs)[0], *inputs[1:]))


def backward_of_vmap(f, inputs):
    leaves = [x.requires_grad_() for x in _samples(inputs)]
    return torch.autograd.grad(_loss(torch.vmap(f))(*leaves), leaves)


def jvp(f, inputs):
    return func.jvp(f, tuple(inputs), _tangents(inputs))


def dual_tensors(f, inputs):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(*map(forward_ad.make_dual, inputs, _tangents(inputs)))))


def jvp_of_jvp(f, inputs):
    return jvp(lambda *xs: jvp(_loss(f), xs)[1], inputs)


def jvp_of_grad(f, inputs):
    return jvp(_gradient(f, inputs), inputs)[1]


def hessian(f, inputs):
    """In one factor for each input, which keeps it small."""

    def of_factors(factors):
        return _loss(f)(*[x * factor for x, factor in zip(inputs, factors, strict=True)])

    return func.hessian(of_factors)(inputs[0].new_ones(len(inputs)))


def gradient_penalty(f, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    first = torch.autograd.grad(_loss(f)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)


def batched_gradients(f, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = f(*leaves)
    return torch.autograd.grad(out, leaves, _like(out, 0, 2), is_grads_batched=True)


TRANSFORMS = (
    *(grad, vmap, vmap_of_the_last, vmap_of_grad, grad_of_vmap, backward_of_vmap, batched_gradients),
    *(jvp, dual_tensors, jvp_of_jvp, jvp_of_grad, hessian, gradient_penalty),
)
every_transform = pytest.mark.parametrize("transform", TRANSFORMS)


def assert_transforms_alike(transform, ours, plain, inputs):
    """`plain` runs in float64. The error in norm may be some hundred roundings in 32 bits, or ten in 16."""
    got = transform(ours, inputs)
    exact = transform(plain, [x.double() for x in inputs])
    dtype = inputs[0].dtype
    allowed = torch.finfo(dtype).eps * (10 if dtype.itemsize == 2 else 300)
    for a, b in zip(*([x] if isinstance(x, torch.Tensor) else x for x in (got, exact)), strict=True):
        assert a.shape == b.shape
        assert b.norm() > 0
        assert (a.double() - b).norm() <= allowed * b.norm()
