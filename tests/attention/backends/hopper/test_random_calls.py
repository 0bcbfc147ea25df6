"""Randomly drawn calls, in which masks, layouts, modifiers and the kernels' forms meet as no fixed case has them.

`RANDOM_CALLS=0:500 pytest tests/attention/backends/hopper/test_random_calls.py` takes those seeds.
"""

import os
import random

import pytest
import torch

from fusedops._attention.backends.hopper import tuning
from fusedops._attention.backends.hopper.backward import in_blocks
from fusedops._runtime.plan_cache import forget_plans
from fusedops.fmha import attn_bias as masks
from tests.support.attention import BF16, FP16, check, dense_bias
from tests.support.flex import ON_GPU, on_own_kernels
from tests.support.masks import arrange, cache_masks, paged

SEEDS = range(*map(int, os.environ.get("RANDOM_CALLS", "0:40" if ON_GPU else "0:3").split(":")))
LONGEST = 1500 if ON_GPU else 300
SIZES = [(64, 64)] * 4 + [(128, 128)] * 2 + [(40, 24), (192, 128), (256, 256), (320, 320), (576, 512)]
HEADS = [(1, 1), (2, 2), (2, 1), (6, 2), (5, 1)]
ARRANGEMENTS = [((0, 1, 2, 3), 0, 1)] * 3 + [((0, 2, 1, 3), 0, 1), ((1, 0, 2, 3), 8, 1), ((0, 2, 1, 3), 1, 1)]


def length(draw, least=1):
    """Many lie at the edge of a tile."""
    edge = draw.choice([16, 64, 128, 192, 256]) + draw.choice([-1, 0, 1])
    return draw.choice([least, draw.randint(least, 16), edge, draw.randint(least, LONGEST)])


def band(draw, heads, dtype, device):
    bands = [None, masks.LowerTriangularMask(), masks.LowerTriangularFromBottomRightMask()]
    bands.append(masks.LowerTriangularFromBottomRightLocalAttentionMask(length(draw)))
    bands.append(masks.LocalAttentionFromBottomRightMask(length(draw, 0), length(draw, 0)))
    return draw.choice(bands), draw.randint(1, 3), length(draw), length(draw) + draw.choice([0, LONGEST])


def tensor(draw, heads, dtype, device):
    """A mask or a bias, which any of the first three dimensions may share."""
    batch, q_len, kv_len = draw.randint(1, 2), length(draw), length(draw) + draw.choice([0, LONGEST])
    shape = [draw.choice([1, size]) for size in (batch, heads, q_len)]
    first, end = torch.randint(kv_len + 1, (2, *shape, 1), device=device).sort(0).values
    keys = torch.arange(kv_len, device=device)
    visible = (keys >= first * draw.randint(0, 1)) & (keys < end)
    visible &= torch.rand(visible.shape, device=device) < draw.choice([0.5, 1, 1])
    kind = draw.choice(["boolean", "boolean", "hiding", "hiding", "causal", "bias", "learned"])
    if kind == "boolean":
        return visible, batch, q_len, kv_len
    bias = torch.randn(visible.shape, device=device) * (kind in ("bias", "learned"))
    bias = bias.masked_fill(~visible, -torch.inf).to(dtype).requires_grad_(kind == "learned")
    return masks.LowerTriangularMaskWithTensorBias(bias) if kind == "causal" else bias, batch, q_len, kv_len


def packed(draw, heads, dtype, device):
    q_lengths = [length(draw)] + [length(draw, 0) for _ in range(draw.randint(0, 3))]
    more_keys = draw.randint(0, 1)
    kv_lengths = [queries + more_keys * length(draw, 0) for queries in q_lengths]
    mask = masks.BlockDiagonalMask.from_seqlens(q_lengths, kv_lengths, device=device)
    kinds = [mask, mask.make_causal(), mask.make_causal_from_bottomright()]
    kinds.append(mask.make_local_attention_from_bottomright(length(draw)))
    return draw.choice(kinds), 1, sum(q_lengths), sum(kv_lengths)


def cache(draw, heads, dtype, device):
    q_lengths = [draw.choice([1, 1, 4, length(draw)])] + [draw.choice([0, 1, 1, 4, length(draw)]) for _ in range(3)]
    if draw.randint(0, 1):
        mask = draw.choice(list(cache_masks(q_lengths, 320, device).values()))
        return mask, 1, sum(q_lengths), 4 * 320
    kv_lengths = [queries + length(draw, 0) for queries in q_lengths]
    mask, rows = paged(q_lengths, kv_lengths, draw.choice([1, 3, 16, 24, 64, 256]), device)
    return mask, 1, sum(q_lengths), rows


def force_rare_forms(draw, request, monkeypatch):
    """Calls this small would not reach them."""
    forget_plans()
    request.addfinalizer(forget_plans)
    if draw.random() < 0.4:
        request.getfixturevalue("ragged")
        monkeypatch.setattr(tuning, "COUNTING_CLOCKS", draw.choice([1e9, -1e9]))
    elif draw.random() < 0.5:
        monkeypatch.setattr(tuning, "DECODING_CLOCKS", -1e9)
    if draw.random() < 0.2:
        request.getfixturevalue("deterministic")
    if draw.random() < 0.7:
        monkeypatch.setattr(tuning, "LEAST_KEYS_FOR_TILES", 0)
        monkeypatch.setattr(tuning, "LEAST_SCORES_FOR_TILES", {False: 0, True: 0})
    if draw.random() < 0.4:
        for name in ("ADDING_ROWS", "CONVERTING_ROWS", "SUMMING_ROWS"):
            monkeypatch.setattr(tuning, name, 0)
    if draw.random() < 0.15:
        monkeypatch.setattr(tuning, "MOST_BLOCK_SCORES", 256 * 256)
        monkeypatch.setattr(in_blocks, "suit", in_blocks.are_possible)


def modifiers(draw, heads, device):
    extras = {}
    if draw.random() < 0.25:
        # The bound is a multiple of plain PyTorch's largest error, which says little about one or two numbers.
        extras["sinks"] = torch.randn(heads, device=device, requires_grad=heads > 2)
    if draw.random() < 0.15:
        extras["softcap"] = 4.0
    return extras


@on_own_kernels
@pytest.mark.parametrize("seed", SEEDS)
def test_it_is_right(target, seed, request, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype = draw.choice([BF16, BF16, FP16])
    force_rare_forms(draw, request, monkeypatch)
    (dim, value_dim), (heads, kv_heads) = draw.choice(SIZES), draw.choice(HEADS)
    is_latent = dim == 576
    family = draw.choice([band, packed, cache] + [tensor, tensor] * (dim <= 256))
    mask, batch, q_len, kv_len = family(draw, heads, dtype, target.device)
    extras = modifiers(draw, heads, target.device)
    if dim > 256:
        extras.pop("softcap", None)

    q, k, v = target.inputs(batch, q_len, kv_len, heads, dim, dtype, 1 if is_latent else kv_heads, value_dim)
    q = q * draw.choice([1, 1, 4])
    clean = q, k, k[..., :value_dim] if is_latent else v
    if family is cache:  # unused slots may hold NaN
        unused = (dense_bias(mask, q, k) == -torch.inf).all(0)[:, None, None]
        k, v = (x.masked_fill(unused, torch.nan) for x in (k, v))
    q, k, v = (arrange(x, draw.choice(ARRANGEMENTS)) for x in (q, k, v))
    v = k[..., :value_dim] if is_latent else v
    print(family.__name__, type(mask).__name__, q.shape, k.shape, v.shape, q.dtype, list(extras))
    check(target, q, k, v, mask, clean=clean, lse_gradient=draw.random() < 0.3, **extras)
