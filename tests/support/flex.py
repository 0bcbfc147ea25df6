"""The reference for flexible attention: the user's own functions, on whole tensors of positions, in float64."""

from typing import NamedTuple

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest

import fusedops
from tests.support.attention import (
    BF16,
    EMULATED,
    FP16,
    FP32,
    FP64,
    HOPPER,
    Target,
    assert_close_to_plain,
    poison_free_memory,
)

ON_GPU = torch.cuda.is_available()
TORCH = pytest.param(Target("torch", "cpu"), id="torch-cpu")
TRITON = pytest.param(Target("triton", "cuda" if ON_GPU else "cpu"), id="triton")
OWN_KERNELS = (
    pytest.param(HOPPER, id="hopper", marks=pytest.mark.hopper)
    if ON_GPU
    else pytest.param(EMULATED, id="hopper", marks=pytest.mark.emulated)
)
every_target = pytest.mark.parametrize(
    "target",
    [TORCH, TRITON, OWN_KERNELS, pytest.param(Target("torch", "cuda"), id="torch-cuda", marks=pytest.mark.gpu)],
)
on_own_kernels = pytest.mark.parametrize("target", [OWN_KERNELS])


class Shape(NamedTuple):
    batch: int = 2
    heads: int = 2
    q_len: int = 200
    kv_len: int = 200
    dim: int = 64
    kv_heads: int = 0
    value_dim: int = 0

    def inputs(self, target, dtype=BF16):
        keys = (self.batch, self.kv_heads or self.heads, self.kv_len)
        shapes = (
            (self.batch, self.heads, self.q_len, self.dim),
            (*keys, self.dim),
            (*keys, self.value_dim or self.dim),
        )
        return [target.randn(*shape, dtype=dtype) for shape in shapes]

    def block_mask(self, target, mask_mod, **options):
        with fusedops.backend(target.backend):
            return fusedops.create_block_mask(mask_mod, *self[:4], device=target.device, **options)


def positions(sizes, device):
    """Each has the whole shape, so that indexing by one after another works as it does on scalars."""
    return torch.meshgrid(*(torch.arange(size, device=device) for size in sizes), indexing="ij")


def visible_under(block_mask, sizes):
    """From the lists, one entry at a time."""
    device = block_mask.kv_indices.device
    places = positions(sizes, device)
    q_size, kv_size = block_mask.BLOCK_SIZE

    def listed(counts, columns):
        grid = torch.zeros(*counts.shape, sizes[3] // kv_size + 1, dtype=torch.bool)
        for row in torch.cartesian_prod(*map(torch.arange, counts.shape)).tolist():
            grid[(*row, [n for n in columns[tuple(row)][: counts[tuple(row)]].tolist() if n >= 0])] = True
        return grid.to(device).expand(*sizes[:2], -1, -1)[(*places[:2], places[2] // q_size, places[3] // kv_size)]

    visible = listed(block_mask.kv_num_blocks.cpu(), block_mask.kv_indices.cpu()) & block_mask.mask_mod(*places)
    if block_mask.full_kv_num_blocks is None:
        return visible
    return visible | listed(block_mask.full_kv_num_blocks.cpu(), block_mask.full_kv_indices.cpu())


def plain_flex(q, k, v, score_mod=None, visible=None, scale=None):
    """Products are rounded to the inputs' dtype, as plain PyTorch's are. Returns the output, the LSE and the maxima."""
    dtype, working = q.dtype, torch.promote_types(q.dtype, FP32)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (q.to(working) @ k.to(working).mT).to(dtype).to(working) * (q.shape[3] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = score_mod(scores, *positions(scores.shape, q.device)).to(working)
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    maxima, scores = scores.detach().amax(-1), scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0).to(dtype)
    out = (weights.to(working) @ v.to(working)).to(dtype)
    return out, scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf), maxima


def check(target, q, k, v, score_mod=None, block_mask=None, *, learned=(), scale=None, visible=None, clean=None):
    """Compares the output, the LSE and all gradients with float64. `clean` is the inputs without their unseen NaN."""
    sizes = (*q.shape[:3], k.shape[2])
    if block_mask is not None and visible is None:
        visible = visible_under(block_mask, sizes)
    d_out = target.randn(*q.shape[:3], v.shape[3], dtype=q.dtype)
    d_lse = target.randn(*q.shape[:3], dtype=FP32)

    def run(attention, tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        poison_free_memory(target.device)
        out, lse = attention(*leaves)
        poison_free_memory(target.device)
        d_results = d_out.to(out.dtype), d_lse.to(lse.dtype)
        grads = torch.autograd.grad((out, lse), [*leaves, *learned], d_results, materialize_grads=True)
        return out.detach(), lse.detach(), *grads

    def ours(*leaves):
        with fusedops.backend(target.backend):
            out, aux = fusedops.flex_attention(*leaves, score_mod, block_mask, scale, True, return_aux=AuxRequest(True))
        return out, aux.lse

    exact, plain = (
        run(
            lambda *leaves: plain_flex(*leaves, score_mod, visible, scale)[:2],
            [x.to(dtype) for x in clean or (q, k, v)],
        )
        for dtype in (FP64, q.dtype)
    )
    got = run(ours, (q, k, v))
    assert got[0].dtype == q.dtype and got[1].dtype == (FP64 if q.dtype == FP64 else FP32)
    assert_close_to_plain("out", got[0], exact[0], plain[0], 2)
    torch.testing.assert_close(got[1].double(), exact[1], atol=2e-3 if score_mod else 2e-4, rtol=2e-5)
    for name, *results in zip(("dq", "dk", "dv"), got[2:], exact[2:], plain[2:], strict=False):
        assert_close_to_plain(name, *results, 3)
    # Each is a sum over many scores, whose deltas come from the output as it was rounded.
    for own, wanted in zip(got[5:], exact[5:], strict=True):
        rounding = torch.finfo(q.dtype).eps * (4 if q.dtype in (FP16, BF16) else 400)
        allowed = rounding * (wanted.double().norm() + (d_out.numel() / wanted.numel()) ** 0.5)
        assert own.dtype == wanted.dtype and (own.double() - wanted).norm() <= allowed, "a captured gradient"
    return got


def inputs(device="cpu", length=70, dtype=torch.float32, heads=2):
    return [torch.randn(2, heads, length, 16, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]


def gradients(out, leaves):
    return out, *torch.autograd.grad(out.square().sum(), leaves)
