"""Indexing, the layers and 2:4 under `torch.func`, in forward mode, and differentiated twice."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call

import fusedops
from tests.support import transforms
from tests.support.transforms import assert_transforms_alike, every_transform

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop.*fusedops")


def randn(device, *shapes):
    return [torch.randn(shape, device=device) for shape in shapes]


@every_transform
def test_scaled_index_add(place, transform):
    index = torch.tensor([3, 0, 3], device=place)

    def ours(x, source, scaling):
        # Under vmap, what is written in place must be batched if anything is.
        return fusedops.scaled_index_add(x + 0 * scaling.sum(), index, source, scaling[0], 0.5)

    def plain(x, source, scaling):
        return x.index_add(0, index, 0.5 * source * scaling)

    assert_transforms_alike(transform, ours, plain, randn(place, (5, 2, 8), (3, 2, 8), (1, 8)))


@every_transform
def test_index_select_cat(place, transform):
    indices = [torch.tensor([3, 0, 3], device=place), torch.tensor([1], device=place)]

    def plain(*sources):
        return torch.cat([source[index].flatten() for source, index in zip(sources, indices, strict=True)])

    assert_transforms_alike(
        transform, lambda *sources: fusedops.index_select_cat(sources, indices), plain, randn(place, (5, 8), (2, 3))
    )


@every_transform
def test_swiglu(place, transform):
    def ours(x, w1, w2, w3):
        return fusedops.swiglu(x, w1, None, w2, None, w3 / 8, None)

    def plain(x, w1, w2, w3):
        return (F.silu(x @ w1.T) * (x @ w2.T)) @ w3.T / 8

    assert_transforms_alike(transform, ours, plain, randn(place, (3, 4), (8, 4), (8, 4), (5, 8)))


@every_transform
def test_rms_norm(device, transform):
    layer = fusedops.RMSNorm(8).to(device)

    def plain(x, weight):
        return x * (x.square().mean(-1, keepdim=True) + layer.eps).rsqrt() * weight

    assert_transforms_alike(
        transform,
        lambda x, weight: functional_call(layer, {"weight": weight[0]}, x),
        plain,
        randn(device, (3, 8), (1, 8)),
    )


@every_transform
def test_unbind_and_masked_matmul(device, transform):
    mask = torch.randn(4, 4, device=device)
    assert_transforms_alike(
        transform,
        lambda x: fusedops.masked_matmul(*fusedops.unbind(x, 0), mask),
        lambda x: x[0] @ x[1] + mask,
        randn(device, (2, 4, 4)),
    )


def pruned(weight):
    """Greedy by magnitude within each 4 x 4 tile, in operations that every transform takes."""
    rows, columns = weight.shape
    sizes = weight.detach().abs().reshape(rows // 4, 4, columns // 4, 4).transpose(1, 2)
    keep = torch.zeros_like(sizes, dtype=torch.bool)
    for _ in range(8):
        free = ~keep & (keep.sum(2, keepdim=True) < 2) & (keep.sum(3, keepdim=True) < 2)
        keep = keep | (free & (sizes == sizes.where(free, 0).amax((2, 3), keepdim=True)))
    return weight * keep.transpose(1, 2).reshape(rows, columns)


@every_transform
def test_sparse_linear(device, transform):
    layer = fusedops.Sparse24Linear(16, 8)
    assert_transforms_alike(
        transform,
        lambda x, bias, weight: functional_call(layer, {"weight": weight, "bias": bias[0]}, x),
        lambda x, bias, weight: x @ pruned(weight).T + bias,
        randn(device, (5, 16), (1, 8), (8, 16)),
    )


@every_transform
def test_sparsify24(device, transform):
    def ours(x, weight):
        return F.linear(x, fusedops.sparsify24(weight, "largest_abs_values_greedy", "24dense"))

    assert_transforms_alike(transform, ours, lambda x, w: x @ pruned(w).T, randn(device, (5, 16), (8, 16)))


@pytest.mark.parametrize("transform", [transforms.grad, transforms.jvp])
def test_a_straight_through_gradient_stays_whole(transform):
    assert_transforms_alike(
        transform,
        lambda x, w: F.linear(x, fusedops.sparsify24_ste(w, "largest_abs_values_greedy")),
        lambda x, w: F.linear(x, w + (pruned(w) - w).detach()),
        randn("cpu", (5, 16), (8, 16)),
    )


@every_transform
def test_a_weight_that_was_pruned_beforehand(device, transform):
    weight = fusedops.sparsify24(torch.randn(8, 16, device=device))
    dense = weight.to_dense().double()
    assert_transforms_alike(transform, lambda x: F.linear(x, weight), lambda x: x @ dense.T, randn(device, (5, 16)))
