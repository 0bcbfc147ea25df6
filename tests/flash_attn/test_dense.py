"""Batches of equal lengths, and the signatures."""

import functools
import inspect

import numpy
import pytest
import torch

import fusedops
from fusedops import flash_attn as fa2
from fusedops import flash_attn_interface as fa3
from tests.support import flash_attn as reference
from tests.support.attention import FP16

OPTIONS = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
VARLEN = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
TAIL = (
    "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits pack_gqa "
    "deterministic sm_margin return_attn_probs"
)
PASS = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
SIGNATURES = {
    fa2.flash_attn_func: f"q k v {OPTIONS}",
    fa2.flash_attn_qkvpacked_func: f"qkv {OPTIONS}",
    fa2.flash_attn_kvpacked_func: f"q kv {OPTIONS}",
    fa2.flash_attn_varlen_func: f"q k v {VARLEN} {OPTIONS} block_table",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {OPTIONS}",
    fa2.flash_attn_varlen_kvpacked_func: f"q kv {VARLEN} {OPTIONS}",
    fa2.flash_attn_with_kvcache: "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
    "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
    "return_softmax_lse",
    fa2.flash_attn_interface._wrapped_flash_attn_forward: f"q k v {PASS} return_softmax",
    fa2.flash_attn_interface._wrapped_flash_attn_backward: f"dout q k v out softmax_lse dq dk dv {PASS} deterministic "
    "rng_state",
    fa3.flash_attn_func: f"q k v {TAIL}",
    fa3.flash_attn_varlen_func: f"q k v {VARLEN} seqused_q seqused_k {TAIL}",
    fa3.flash_attn_qkvpacked_func: "qkv softmax_scale causal q_descale k_descale v_descale window_size attention_chunk "
    "softcap deterministic num_heads_q sm_margin return_attn_probs",
    fa3.flash_attn_with_kvcache: "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx "
    "cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale k_descale v_descale "
    "softmax_scale causal window_size attention_chunk softcap rotary_interleaved scheduler_metadata num_splits "
    "pack_gqa sm_margin return_softmax_lse",
    fa3.flash_attn_combine: "out_partial lse_partial out out_dtype",
}


def test_arguments_have_flash_attentions_names_and_order():
    for function, names in SIGNATURES.items():
        parameters = inspect.signature(function).parameters.values()
        assert [each.name for each in parameters if each.kind != each.KEYWORD_ONLY] == names.split(), function


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window_size": (9, 4), "softmax_scale": 0.2},
        {"window_size": (9, 4), "causal": True},
        {"window_size": (-1, 3)},
        {"window_size": (5, -1)},
    ],
    ids=str,
)
@pytest.mark.parametrize("lengths", [(20, 37), (37, 20)], ids=str)
def test_masks_are_aligned_at_the_bottom_right(target, lengths, options):
    ours = functools.partial(fa2.flash_attn_func, return_attn_probs=True, **options)
    inputs = target.inputs(2, *lengths, 2, 64, FP16, kv_heads=1)
    reference.check(ours, functools.partial(reference.dense, **options), inputs, empty=torch.inf)


@pytest.mark.parametrize("slopes", [(2,), (3, 2)], ids=str)
def test_softcap_and_alibi(device, slopes):
    options = {"softcap": 2.0, "alibi_slopes": torch.rand(slopes, device=device), "causal": True}
    inputs = [torch.randn(3, n, 2, 32, device=device) for n in (9, 14, 14)]
    ours = functools.partial(fa2.flash_attn_func, return_attn_probs=True, **options)
    reference.check(ours, functools.partial(reference.dense, **options), inputs)


def test_packed_forms(device):
    qkv, q = torch.randn(2, 9, 3, 2, 16, device=device), torch.randn(2, 5, 4, 16, device=device)
    options = {"causal": True, "return_attn_probs": True}

    def expected(q, k, v):
        return reference.dense(q, k, v, causal=True)

    for module in (fa2, fa3):
        ours = functools.partial(module.flash_attn_qkvpacked_func, **options)
        reference.check(ours, lambda qkv: expected(*qkv.unbind(2)), [qkv])
    ours = functools.partial(fa2.flash_attn_kvpacked_func, **options)
    reference.check(ours, lambda q, kv: expected(q, *kv.unbind(2)), [q, qkv[:, :, 1:]])
    ours = functools.partial(fa3.flash_attn_qkvpacked_func, num_heads_q=4, **options)
    reference.check(ours, lambda qkv: expected(*qkv.split([4, 1, 1], 2)), [qkv.flatten(2, 3)])


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (3, 2)}], ids=str)
@pytest.mark.parametrize("lengths", [(20, 37), (37, 20), (1, 30)], ids=str)
def test_attention_chunk(target, lengths, options):
    options = options | {"attention_chunk": 16}
    ours = functools.partial(fa3.flash_attn_func, return_attn_probs=True, **options)
    reference.check(ours, functools.partial(reference.dense, **options), target.inputs(2, *lengths, 1, 64, FP16))


def test_qv_joins_the_scores(device):
    shapes = ((2, 5, 4, 8), (2, 9, 1, 8), (2, 9, 1, 24), (2, 5, 4, 24))
    reference.check(
        lambda q, k, v, qv: fa3.flash_attn_func(q, k, v, qv=qv, return_attn_probs=True),
        lambda q, k, v, qv: reference.dense(q, k, v, qv=qv),
        [torch.randn(shape, device=device) for shape in shapes],
    )


@pytest.mark.parametrize("chunk", [0, 8])
@pytest.mark.parametrize("given", ["qkv", "k", ""])
def test_descales(device, given, chunk):
    codes = [torch.randn(2, 20, heads, 64, device=device).to(torch.float8_e4m3fn) for heads in (4, 2, 2)]
    scales = {name: torch.rand(2, 2, device=device) + 0.5 for name in given}
    real = [
        x.double() * scales[name].repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        if name in scales
        else x.double()
        for name, x in zip("qkv", codes, strict=True)
    ]
    out = fa3.flash_attn_func(*codes, attention_chunk=chunk, **{f"{name}_descale": x for name, x in scales.items()})
    expected = reference.dense(*real, attention_chunk=chunk)[0]
    assert out.dtype == torch.bfloat16
    assert (out - expected).norm() < (0.04 if device == "cuda" else 0.01) * expected.norm()  # kernels round P to FP8


def test_combine_merges_splits_of_the_keys(device):
    q, k, v = torch.randn(3, 2, 12, 2, 16, device=device)
    parts = [fa3.flash_attn_func(q, k[:, a:b], v[:, a:b], return_attn_probs=True) for a, b in ((0, 5), (5, 5), (5, 12))]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    outs[1] = torch.nan
    buffer = torch.empty_like(q)
    out, lse = fa3.flash_attn_combine(outs, lses.transpose(2, 3), buffer)
    assert out is buffer
    torch.testing.assert_close((out, lse.transpose(1, 2)), reference.dense(q, k, v))
    assert fa3.flash_attn_combine(outs, lses.transpose(2, 3), out_dtype=FP16)[0].dtype == FP16


def test_dropout_keeps_the_mean(device):
    q, v = torch.zeros(1, 256, 2, 16, device=device), torch.ones(1, 256, 2, 16, device=device)
    out, _, probabilities = fa2.flash_attn_func(q, q, v, 0.5, return_attn_probs=True)
    assert abs(out.mean() - 1) < 0.02 and out.std() > 0.03 and probabilities is None


def test_deterministic_is_for_one_call():
    q = torch.randn(1, 4, 1, 8, requires_grad=True)
    for wanted in (True, False):
        assert fa2.flash_attn_func(q, q, q, deterministic=wanted).grad_fn.kept.plan.problem.deterministic is wanted


def test_hints_change_nothing():
    q = torch.randn(1, 4, 1, 8)
    hinted = fa3.flash_attn_func(q, q, q, num_splits=4, pack_gqa=True, sm_margin=8)
    assert torch.equal(hinted, fusedops.memory_efficient_attention(q, q, q))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda q: fa2.flash_attn_func(q[0], q, q), r"q must be \[batch, length, heads, dim\]"),
        (lambda q: fa2.flash_attn_func(q, None, q), "k must be a tensor"),
        (lambda q: fa2.flash_attn_func(q, q, q, window_size=4), "window_size must be a pair"),
        (lambda q: fa2.flash_attn_func(q, q, q, window_size=(1.5, 0)), "window_size"),
        (lambda q: fa2.flash_attn_func(q, q, q, softcap=-1.0), "softcap"),
        (lambda q: fa2.flash_attn_qkvpacked_func(q), "qkv must be a tensor"),
        (lambda q: fa3.flash_attn_func(q, q, q, attention_chunk=-2), "attention_chunk"),
        (lambda q: fa3.flash_attn_func(q, q, q, qv=q[:, :1]), "qv must be"),
        (lambda q: fa3.flash_attn_func(*[q.to(torch.float8_e4m3fn)] * 3, k_descale=torch.ones(3)), "k_descale must be"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.randn(2, 4, 2, 8))


@pytest.mark.parametrize("kind", [torch.tensor, numpy.array, list])
def test_a_window_of_any_sequence_type(kind):
    q = torch.randn(1, 9, 1, 8)
    for interface in (fa2, fa3):
        expected = interface.flash_attn_func(q, q, q, window_size=(2, 1))
        assert torch.equal(interface.flash_attn_func(q, q, q, window_size=kind([2, 1])), expected)


def test_fp8_inputs_may_require_a_gradient_until_one_is_taken(device):
    q = torch.randn(1, 9, 1, 64, device=device).to(torch.float8_e4m3fn)
    descales = {f"{name}_descale": torch.rand(1, 1, device=device) for name in "qkv"}
    expected = fa3.flash_attn_func(q, q, q, **descales)
    out = fa3.flash_attn_func(q.requires_grad_(), q, q, **descales)
    assert torch.equal(out, expected)
    with pytest.raises(NotImplementedError, match="backward"):
        out.sum().backward()
