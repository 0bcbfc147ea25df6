"""INT8 for q and k, with a 16-bit or an FP8 second product."""

import copy
import io

import pytest
import torch

import fusedops
from fusedops._attention.backends.hopper.forward import int8
from fusedops._attention.quantization import formats
from fusedops.fmha import _eight_bits
from fusedops.fmha import attn_bias as masks
from tests.support import DATA
from tests.support.attention import BF16, FP16, FP32, assert_close_to_plain, dense_bias, plain_attention
from tests.support.flex import ON_GPU, OWN_KERNELS, TORCH, on_own_kernels
from tests.support.masks import BANDS

both = pytest.mark.parametrize("target", [TORCH, OWN_KERNELS])
DIMS = [64, 128, 256] if ON_GPU else [64]


def real(x):
    """Without the rounding of `dequantize`."""
    if not isinstance(x, fusedops.fmha.common.ScaledTensor):
        return x.double()
    values = x.dequant_func(x.unpack()[0].double(), x.scale.double())
    return values if x.shift is None else values + x.shift


def attend(target, *arguments, **options):
    with fusedops.backend(target.backend):
        return fusedops.memory_efficient_attention_partial(*arguments, **options)


def quantized(target, inputs, **options):
    with fusedops.backend(target.backend):
        return fusedops.quantize_int8(*inputs, **options)


def error(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


@pytest.fixture
def on_kernel(monkeypatch):
    """Whether each plan gave the kernel its inputs as they are."""
    seen, takes = [], int8.takes
    monkeypatch.setattr(int8, "takes", lambda problem: seen.append(takes(problem)) or seen[-1])
    return seen


@both
@pytest.mark.parametrize("dim", DIMS)
@pytest.mark.parametrize("band", ["full", "bottom-right", "window"])
def test_it_is_attention_on_the_quantised_values(target, on_kernel, dim, band):
    dtype = FP16 if dim == 128 else BF16
    q, k, v = target.inputs(2, 150, 400, 4, dim, dtype, kv_heads=2)
    q[..., 0], k[:, 300, :, 0] = 9, 90  # far enough above the first tile to make the kernel compute a tile again
    inputs = quantized(target, (q * (torch.rand_like(q[..., :1]) < 0.7), k + 1, v))
    out, lse = attend(target, *inputs, BANDS[band])
    bias = dense_bias(BANDS[band], q, k)
    exact, plain = (plain_attention(*(real(x).to(each) for x in inputs), bias) for each in (torch.float64, dtype))
    assert out.dtype == dtype and all(on_kernel)
    assert_close_to_plain("out", out, exact[0], plain[0], 2)
    assert_close_to_plain("lse", lse, exact[1], plain[1], 2)


@on_own_kernels
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("band", ["full", "causal", "bottom-right", "window"] if ON_GPU else ["window"])
@pytest.mark.parametrize("lengths", [(150, 333), *[(1000, 1024), (700, 77), (17, 1)] * ON_GPU], ids=str)
def test_an_fp8_product_adds_only_the_rounding_of_its_weights(target, on_kernel, dim, band, lengths):
    q, k, v = target.inputs(2, *lengths, 4, dim, kv_heads=2)
    growing = torch.linspace(0.2, 2, lengths[1], device=k.device)[:, None, None].to(k.dtype)
    inputs = quantized(target, (q, k * growing, (v + 1) * growing), fp8_product=True)
    out, lse = attend(target, *inputs, BANDS[band])
    exact, exact_lse = plain_attention(*map(real, inputs), dense_bias(BANDS[band], q, k))
    assert on_kernel and all(on_kernel)
    assert ((out - exact).norm(dim=-1) <= 0.05 * exact.norm(dim=-1)).all()
    torch.testing.assert_close(lse.double(), exact_lse, atol=0.07, rtol=0)
    assert abs((lse - exact_lse).nan_to_num(0).mean()) < 0.004


@on_own_kernels
def test_scores_that_rise_far_above_the_first_tile(target):
    q, k, v = target.inputs(1, 70, 600, 1, 64)
    q[..., 0], k[..., 0] = 8, (torch.arange(600, device=k.device) // 128 * 60.0)[:, None]
    inputs = quantized(target, (q, k, v), fp8_product=True)
    assert error(attend(target, *inputs)[0], plain_attention(*map(real, inputs))[0]) < 0.04


@pytest.mark.hopper
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_fp8_sums_hold_at_128k_keys(dim):
    q, k, v = (torch.randn(1, length, 2, dim, device="cuda", dtype=BF16) for length in (128, 1 << 17, 1 << 17))
    inputs = fusedops.quantize_int8(q, k, v + 5, fp8_product=True)
    assert error(fusedops.memory_efficient_attention(*inputs), plain_attention(*map(real, inputs))[0]) < 0.005


@both
@pytest.mark.parametrize("fp8_product", [False, True])
@pytest.mark.parametrize("model", ["gpt2", "bert"])
def test_error_on_real_activations(target, fp8_product, model):
    heads = torch.load(DATA / f"{model}_heads.pt")[None, :, :, : 4 if ON_GPU else 2]
    inputs = [x.contiguous() for x in heads.to(target.device, BF16).unbind(2)]
    exact = plain_attention(*(x.double() for x in inputs))[0]
    ours = error(attend(target, *quantized(target, inputs, fp8_product=fp8_product))[0], exact)
    with fusedops.backend("torch"):
        of_fp8 = error(fusedops.memory_efficient_attention(*fusedops.quantize_fp8(*inputs)), exact)
    assert ours < min(0.06, of_fp8)


@both
@pytest.mark.parametrize("fp8_product", [False, True])
def test_a_constant_added_to_every_key_changes_only_the_lse(target, fp8_product):
    q, k, v = target.inputs(1, 70, 300, 2, 64, FP16)
    k = (k * 32).round() / 32  # so that the sum is exact
    constant = torch.zeros(64, device=k.device, dtype=FP16).index_fill(0, torch.tensor([3, 40], device=k.device), 50)

    def errors(keys, **options):
        out, lse = attend(target, *quantized(target, (q, keys, v), fp8_product=fp8_product, **options))
        exact, exact_lse = plain_attention(q.double(), keys.double(), v.double())
        return error(out, exact), float((lse - exact_lse).abs().max())

    (before, _), (after, of_lse) = errors(k), errors(k + constant)
    assert after < 1.02 * before and of_lse < 0.3
    assert errors(k + constant, centre=False)[0] > 1.15 * before


@both
def test_chunks_with_different_centres_merge(target):
    q, k, v = target.inputs(1, 70, 300, 2, 64)
    k[:, 150:] += 0.5
    chunks = [quantized(target, (q, k[:, rows], v[:, rows])) for rows in (slice(150), slice(150, None))]
    parts = [attend(target, chunks[0][0], keys, values) for _, keys, values in chunks]
    merged, _ = fusedops.merge_attentions(*zip(*parts, strict=True))
    assert error(merged, plain_attention(q.double(), k.double(), v.double())[0]) < 0.02


@pytest.mark.parametrize("fp8_product", [False, True])
@pytest.mark.parametrize("extra", ["softcap", "sinks", "packed", "bias", "decoding"])
def test_whatever_the_kernel_lacks_is_still_right(device, fp8_product, extra):
    q, k, v = torch.randn(3, 1, 300, 2, 64, device=device, dtype=FP16)
    inputs = list(fusedops.quantize_int8(q, k + 1, v, fp8_product=fp8_product))
    inputs[0] = inputs[0][:, :1] if extra == "decoding" else inputs[0]
    options = {"softcap": {"softcap": 2.0}, "sinks": {"sinks": torch.ones(2, device=device)}}.get(extra, {})
    mask = {"packed": masks.BlockDiagonalMask.from_seqlens([100, 200]), "bias": q[0, :, 0, 0]}.get(extra)
    out = fusedops.memory_efficient_attention(*inputs, mask, output_dtype=FP16, **options)
    assert error(out, plain_attention(*map(real, inputs), dense_bias(mask, q, k), **options)[0]) < 0.003


@on_own_kernels
def test_negative_scales(target):
    q, k = (torch.randint(-128, 128, (1, n, 2, 64), device=target.device, dtype=torch.int8) for n in (70, 200))
    scales = torch.randn(1, 70, 2, device=target.device) / 100, torch.tensor([[-0.01, 0.01]], device=target.device)
    inputs = [
        fusedops.fmha.common.pack_fp8_tensorwise_per_head(*pair, BF16) for pair in zip((q, k), scales, strict=True)
    ]
    inputs.append(target.randn(1, 200, 2, 64))
    assert error(attend(target, *inputs)[0], plain_attention(*map(real, inputs))[0]) < 0.004


@both
@pytest.mark.parametrize("fp8_product", [False, True])
@pytest.mark.parametrize("harmful", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_never_hidden(target, fp8_product, harmful):
    q, k, v = target.inputs(1, 70, 300, 3, 64)
    q[0, 5, 0, 0] = k[0, 299, 1, 0] = harmful
    spoilt = attend(target, *quantized(target, (q, k, v), fp8_product=fp8_product))[0].isnan().any(-1)[0]
    assert spoilt[:, 0].nonzero().flatten().tolist() == [5] and spoilt[:, 1].all() and not spoilt[:, 2].any()


@on_own_kernels
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("flags", [2, 8, 11, 7, 23, 48, *[1, 10, 17, 21] * ON_GPU], ids=lambda flags: str(flags))
def test_the_quantising_kernel_agrees_with_plain_operations(target, dim, flags):
    if not ON_GPU and dim != (64, 128, 256)[flags % 3]:
        pytest.skip("the emulator takes one head size for each format")
    form, length = formats.Format(flags), 2100 if ON_GPU else 141
    x = (target.randn(2, 3, length, dim) * torch.rand(length, 1, device=target.device) + 1).to(
        FP16 if flags % 2 else BF16
    )
    with fusedops.backend("hopper"):
        (got,) = fusedops._attention.quantization.quantize.quantize([x.transpose(1, 2)], [flags])
    wanted = formats.quantize_plainly(x.transpose(1, 2), form)
    torch.testing.assert_close(got[1:], wanted[1:], atol=1e-5, rtol=1e-5)
    codes = got.codes.float(), wanted.codes.float()
    torch.testing.assert_close(*codes, **{"atol": 1, "rtol": 0} if flags % 2 else {"atol": 2**-9, "rtol": 2**-3})
    assert torch.ne(*codes).float().mean() < 0.01


@pytest.mark.parametrize("fp8_product", [False, True])
def test_views_copies_and_files_keep_the_scale_and_the_shift(fp8_product):
    inputs = torch.randn(3, 2, 300, 4, 16) + 3
    _, k, _ = fusedops.quantize_int8(*inputs, fp8_product=fp8_product)
    file = io.BytesIO()
    torch.save(k, file)
    changes = [
        lambda x: x[1:, 130:290, :2],
        lambda x: x.transpose(1, 2),
        lambda x: x.reshape(2, 300, 2, 2, 16),
        lambda x: x.reshape(1, 600, 4, 16),
        lambda x: x.index_select(0, torch.tensor([1, 1, 0])),
        lambda x: x[torch.tensor([1])],
        lambda x: x.split(200, 1)[1],
        lambda x: x.contiguous(),
        copy.deepcopy,
    ]
    for change in changes:
        assert torch.equal(change(k).dequantize(), change(k.dequantize()))
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())).dequantize(), k.dequantize())
    with pytest.raises(NotImplementedError, match="different shifts"):
        k.copy_(fusedops.fmha.common.pack_fp8_tensorwise_per_head(*k.unpack(), FP32))


def test_saved_keys_and_values_still_open():
    """The file holds `quantize_int8` of these inputs, with an FP8 product, and its keys without."""
    x = (torch.arange(130 * 16.0).view(1, 130, 1, 16) * 0.37).sin() + 2
    saved = torch.load(DATA / "int8_version_1.pt")
    for keys in (saved["keys"], saved["keys by tile"]):
        inputs = saved["queries"], keys, saved["values"]
        assert error(fusedops.memory_efficient_attention(*inputs), plain_attention(*[x.double()] * 3)[0]) < 0.02
        torch.testing.assert_close(
            keys.dequantize(), fusedops.quantize_int8(x, x, x)[1].dequantize(), atol=0.05, rtol=0
        )


def test_mistakes_are_named():
    x = torch.randn(2, 9, 2, 16)
    q, k, v = fusedops.quantize_int8(x, x, x)
    assert v.dtype == BF16
    with pytest.raises(ValueError, match="query has a shift"):
        fusedops.memory_efficient_attention(k, k, v)
    with pytest.raises(ValueError, match="one dtype"):
        fusedops.memory_efficient_attention(q, x, v)
    with pytest.raises(TypeError, match="value must be float8_e4m3fn or a wider float"):
        fusedops.memory_efficient_attention(q, k, q)
    with pytest.raises(ValueError, match="the shift of key must be the same in all its rows"):
        fusedops.memory_efficient_attention(*(y.reshape(1, 18, 2, 16) for y in (q, k, v)))
    with pytest.raises(TypeError, match="floating-point dtype"):
        fusedops.memory_efficient_attention(*[q.unpack()[0]] * 3)


@pytest.mark.parametrize("fp8_product", [False, True])
def test_it_compiles(device, fp8_product):
    def run(*inputs):
        return fusedops.memory_efficient_attention_partial(*fusedops.quantize_int8(*inputs, fp8_product=fp8_product))

    inputs = torch.randn(3, 1, 200, 2, 64, device=device, dtype=FP16)
    compiled = torch.compile(run, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    torch.testing.assert_close(compiled(*inputs), run(*inputs), atol=0, rtol=0)


@on_own_kernels
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_keyword(target, monkeypatch, on_kernel, causal, compiled):
    q, k, v = (x.transpose(1, 2) for x in target.inputs(1, 200, 200, 4, 64, FP16, kv_heads=2))

    def run(q, **options):
        return fusedops.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True, **options)

    wanted = run(q)
    assert torch.equal(run(q, eight_bits=True), wanted), "a small call stays in 16 bits"
    monkeypatch.setattr(_eight_bits, "_LEAST_WORK", 0)
    monkeypatch.setattr(_eight_bits, "_LEAST_PAIRS_PER_ROW", 0)
    out = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(q, eight_bits=True)
    assert out.dtype == FP16 and 0.01 < error(out, wanted.double()) < 0.05 and True in on_kernel
    assert torch.equal(run(q.requires_grad_(), eight_bits=True), wanted), "so does training"
