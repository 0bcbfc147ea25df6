"""Keys and values in FP8 are read in place, with 16-bit or FP8 queries."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops
from fusedops._attention.backends.hopper import tuning
from fusedops._attention.quantization.formats import FP8
from fusedops.flash_attn_interface import flash_attn_with_kvcache
from fusedops.fmha.common import pack_fp8_tensorwise_per_head as scaled
from tests.support.attention import (
    BF16,
    EMULATED,
    FP16,
    FP64,
    HOPPER,
    TARGETS,
    Target,
    dense_bias,
    everywhere,
    plain_attention,
)
from tests.support.masks import cache_masks, paged

READERS = [TARGETS[0], TARGETS[1], pytest.param(EMULATED, id="emulated", marks=pytest.mark.emulated)]
READERS += [pytest.param(HOPPER, id="hopper", marks=pytest.mark.hopper), TARGETS[3]]
Q_LENGTHS, HEADS, KV_HEADS = [1, 20, 0, 3], 4, 2


def codes(target, *shape):
    return (40 * torch.randn(shape, device=target.device)).to(FP8)


def scale_by(kind, target):
    """Some are negative, and they differ by far more than any rounding."""
    shape = {"tensor": (), "head": (1, KV_HEADS), "sequence": (len(Q_LENGTHS), KV_HEADS)}[kind]
    return (
        (torch.rand(shape, device=target.device) + 0.5)
        / 40
        * (torch.randint(4, shape, device=target.device) - 0.5).sign()
    )


def over_sequences(mask, dtype, q, k, v, k_scale, v_scale, **extras):
    """Plain attention in `dtype` over the dequantised cache, one sequence at a time."""
    bias, outs = dense_bias(mask, q, k), []
    for n, (top, bottom) in enumerate(mask.q_seqinfo.intervals()):
        own = [scale.expand(len(Q_LENGTHS), KV_HEADS)[n, :, None] for scale in (k_scale, v_scale)]
        real = [(x.double().nan_to_num() * scale).to(dtype) for x, scale in zip((k, v), own, strict=True)]
        outs.append(plain_attention(q[:, top:bottom].to(dtype), *real, bias[top:bottom], **extras)[0])
    return torch.cat(outs, 1).double()


@pytest.mark.parametrize("target", [*READERS, TARGETS[4]])
@pytest.mark.parametrize(
    "layout, by, dtype, dim, extras",
    [
        ("paged causal", "sequence", BF16, 64, {}),
        ("gappy causal", "sequence", FP8, 128, {}),
        ("padded window", "head", FP16, 48, {"softcap": 3.0}),
        ("paged gappy", "tensor", FP16, 256, {}),
        ("paged causal", "head", FP16, 176, {}),
    ],
)
def test_it_is_as_accurate_as_attention_over_the_dequantised_cache(target, layout, by, dtype, dim, extras):
    if target.interpreted and dtype != FP16:
        if dtype == FP8:
            pytest.skip("Triton's interpreter has no bfloat16, which FP8 queries give")
        dtype = FP16
    mask = cache_masks(Q_LENGTHS, 112, target.device)[layout]
    q = torch.randn(1, sum(Q_LENGTHS), HEADS, dim, device=target.device).to(dtype)
    k, v = (codes(target, 1, 448, KV_HEADS, dim) for _ in "kv")
    unseen = (dense_bias(mask, q, k) == -torch.inf).all(0)
    for x in (k, v):
        x.view(torch.uint8)[:, unseen] = 0x7F  # NaN
    k_scale, v_scale = scale_by(by, target), scale_by(by, target)
    q_scale = torch.rand(1, q.shape[1], HEADS, device=q.device) + 0.5
    given = (scaled(q, q_scale, BF16) if dtype == FP8 else q, scaled(k, k_scale, BF16), scaled(v, v_scale, BF16))
    target.passes(*given, mask, **extras)
    with fusedops.backend(target.backend):
        out = fusedops.memory_efficient_attention(*given, mask, **extras)

    real_q = q.double() * q_scale[..., None] if dtype == FP8 else q
    exact, plain = (over_sequences(mask, each, real_q, k, v, k_scale, v_scale, **extras) for each in (FP64, out.dtype))
    assert out.dtype == (BF16 if dtype == FP8 else dtype)
    assert (out - exact).norm() <= 1.1 * (plain - exact).norm()


@everywhere(
    "dim, page, two_blocks, planned",
    [(128, 1, True, True), (80, 16, False, False), (64, 16, True, False), (256, 5, False, True), (16, 7, True, True)],
    emulated=2,
)
def test_a_batch_of_steps_alone(monkeypatch, ragged, target, dim, page, two_blocks, planned):
    """The rows after the last sequence are more than one job of such a batch has."""
    monkeypatch.setattr(tuning, "LEAST_CLOCKS_FOR_TWO_BLOCKS", 0 if two_blocks else 1e9)
    monkeypatch.setattr(tuning, "LEAST_WAVES_FOR_TWO_BLOCKS", 0)
    monkeypatch.setattr(tuning, "COUNTING_CLOCKS", 1e9 if planned else -1e9)
    mask, rows = paged([1, 8, 0, 3], [700, 130, 5, 3], page, target.device)
    q, (k, v) = target.randn(1, 40, HEADS, dim), (codes(target, 1, rows, KV_HEADS, dim) for _ in "kv")
    scales = scale_by("sequence", target), scale_by("head", target)
    with fusedops.backend("hopper"):
        out = flash_attn_with_kvcache(
            q[0],
            *(x.view(-1, page, KV_HEADS, dim) for x in (k, v)),
            cu_seqlens_q=mask.q_seqinfo.seqstart,
            cache_seqlens=mask.k_seqinfo.seqlen,
            page_table=mask.block_tables,
            max_seqlen_q=8,
            causal=True,
            k_descale=scales[0],
            v_descale=scales[1].expand(4, -1),
        )
    exact, plain = (over_sequences(mask, each, q[:, :12], k, v, *scales)[0] for each in (FP64, BF16))
    assert (out[:12] - exact).norm() <= 1.1 * (plain - exact).norm()
    assert not out[12:].any()


@pytest.mark.parametrize("target", [READERS[0], *READERS[2:4]])
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_queries_outside_the_range_of_float16(target, size):
    q, (k, v) = target.randn(2, 3, 2, 64), (codes(target, 2, 200, 1, 64) for _ in "kv")
    with fusedops.backend(target.backend):
        out = fusedops.memory_efficient_attention(
            q * size, scaled(k, torch.tensor(0.02 / size, device=q.device), BF16), v
        )
    exact = plain_attention((q * size).double(), k.double() * 0.02 / size, v.double())[0]
    assert (out - exact).norm() < 0.004 * exact.norm()


@pytest.mark.parametrize(
    "target", [pytest.param(Target(x, "cuda"), marks=pytest.mark.hopper) for x in ("hopper", "triton")]
)
@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("lead", [6, 12, 18])
def test_a_needle_among_128k_keys(target, tokens, lead):
    """The needle's score leads by `lead`, so it has from a thousandth to nearly all of the weight."""
    mask, rows = paged([tokens], [131072], 16, "cuda")
    q, k, v = target.inputs(1, tokens, rows, 4, 128, kv_heads=1)
    q = q / 4 + q[:, :1, :1]
    k[0, mask.block_tables[0, 5000] * 16 + 3] = q[0, 0, 0] * lead * 128**0.5 / q[0, 0, 0].float().square().sum()
    k, v = k.to(FP8), v.to(FP8)
    exact = plain_attention(q.double(), k.double(), v.double(), dense_bias(mask, q, k))[0]
    with fusedops.backend(target.backend):
        in_place, dequantised = (
            fusedops.memory_efficient_attention(q, k.to(dtype), v.to(dtype), mask) for dtype in (FP8, BF16)
        )
    assert (in_place - exact).norm() <= 1.1 * (dequantised - exact).norm()


@pytest.mark.parametrize("target", [*READERS, TARGETS[4]])
def test_no_backend_copies_the_pool(target):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.data_ptr() and not operator.is_view:
                self.elements = max(self.elements, result.numel() * (result.ndim > 1))
            return result

    mask, _ = paged([1, 5], [40, 20], 16, target.device)
    q = target.randn(1, 6, 2, 64, dtype=FP16)
    pool = codes(target, 1, 1 << 14, 1, 64)
    k = scaled(pool, torch.full((2, 1), 0.02, device=q.device), FP16)
    target.passes(q, k, k, mask)
    with fusedops.backend(target.backend):
        call = fusedops.fmha._lowering.lower(q, k, k, mask)
        plan = fusedops._attention.plans.planning.plan_for(call, fusedops._attention.routes.make_options(call))
    with Largest() as largest:
        plan.forward.run(call)
    assert 0 < largest.elements < pool.numel() // 16


def test_a_query_that_needs_a_gradient_is_refused():
    q, k = torch.randn(1, 2, 1, 16, dtype=BF16, requires_grad=True), torch.ones(1, 3, 1, 16).to(FP8)
    with pytest.raises(NotImplementedError, match="FP8 cache has no backward"):
        fusedops.memory_efficient_attention(q, k, k)
