"""Lists of keys, the dense masks that they stand for, and the ways in which a backend takes them."""

import pytest
import torch

import fusedops
from tests.support.attention import (
    EMULATED,
    FP32,
    FP64,
    HOPPER,
    Target,
    assert_close_to_plain,
    plain_attention,
    poison_free_memory,
)
from tests.support.flex import ON_GPU

TORCH, TRITON = Target("torch", "cpu"), Target("triton", "cuda" if ON_GPU else "cpu")
OWN, OWN_MARK = (HOPPER, pytest.mark.hopper) if ON_GPU else (EMULATED, pytest.mark.emulated)
WAYS = {"torch": TORCH, "triton": TRITON, "bits": OWN, "gathering": OWN}
every_way = pytest.mark.parametrize(
    "way", [pytest.param(name, marks=[OWN_MARK] * (target is OWN)) for name, target in WAYS.items()], indirect=True
)


def drawn(*shape, below, device, dtype=torch.int32):
    """Lists with repeats and empty places, of which the second is empty."""
    indices = (torch.rand(shape, device=device) * below).to(dtype)
    indices[torch.rand(shape, device=device) < 0.2] = -1
    indices[:, 1:2] = -1
    return indices


def as_mask(indices, keys, heads, block_size=1):
    indices = indices if indices.ndim == 4 else indices[:, :, None]
    named = (indices[..., None] == torch.arange(keys, device=indices.device) // block_size).any(3)
    return named.transpose(1, 2).repeat_interleave(heads // indices.shape[2], 1)


def check(way, q, k, v, indices, visible, clean=None, backward=True, **options):
    """`v` may be a function of k. Where `hopper` declines the backward pass, the next backend runs it."""
    sinks = options.get("sinks")
    d_out = way.randn(*q.shape[:3], v(k).shape[3] if callable(v) else v if isinstance(v, int) else v.shape[3])
    d_lse = way.randn(q.shape[0], q.shape[2], q.shape[1], dtype=FP32)

    def run(attention, tensors):
        leaves = [x.detach().requires_grad_(backward) for x in tensors if isinstance(x, torch.Tensor)]
        poison_free_memory(way.device)
        out, lse = attention(*leaves[:2], leaves[2] if len(leaves) > 2 else v(leaves[1]) if callable(v) else v)
        if not backward:
            return out, lse
        learned = leaves + [sinks] * (sinks is not None)
        return out, lse, *torch.autograd.grad((out, lse), learned, (d_out.to(out.dtype), d_lse.to(lse.dtype)))

    def reference(q, k, v):
        v = k[..., :v] if isinstance(v, int) else v
        return plain_attention(q, k, v, visible, options.get("scale"), sinks=sinks)

    exact, plain = (
        run(reference, [x.to(dtype) for x in clean or (q, k, v) if isinstance(x, torch.Tensor)])
        for dtype in (FP64, q.dtype)
    )
    with fusedops.backend(way.backend, *["triton" if ON_GPU else "torch"] * (way is OWN and backward)):
        got = run(lambda *x: fusedops.sparse_attention(*x, indices, return_lse=True, **options), (q, k, v))
    assert got[0].is_contiguous() and got[0].dtype == q.dtype
    assert_close_to_plain("out", got[0], exact[0], plain[0], 2)
    torch.testing.assert_close(got[1].double(), exact[1], atol=2e-4, rtol=2e-5)
    for number, results in enumerate(zip(got[2:], exact[2:], plain[2:], strict=True)):
        assert_close_to_plain(f"gradient {number}", *results, 3)
    return got
