"""Softcap, ALiBi, sinks, a bias and dropout: alone, together, and with every kind of mask."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fusedops
from fusedops.fmha import attn_bias as masks
from tests.support.attention import (
    FP16,
    FP32,
    TARGETS,
    check,
    every_target,
)
from tests.support.masks import ARRANGEMENTS, BANDS, arrange, cache_masks
from tests.support.modifiers import KINDS, check_dropout_with_everything, extras, ours


@ours
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "lengths, band", [((70, 130), "causal"), ((140, 70), "bottom-right"), ((450, 700), "two-sided")]
)
def test_each_alone(target, kind, dim, lengths, band):
    q, k, v = target.inputs(2, *lengths, 2, dim, FP16)
    check(target, q, k, v, BANDS[band], **extras(target, 2, [kind], 2), lse_gradient=kind == "sinks")


@every_target
@pytest.mark.parametrize("kind", KINDS)
def test_a_backend_that_takes_one_applies_it(target, kind):
    check(target, *target.inputs(1, 40, 50, 2, 64, FP16), **extras(target, 2, [kind]))


@ours
@pytest.mark.parametrize("softcap", [6.0, 30.0, 1e6])
def test_caps_that_most_scores_stay_below(target, softcap):
    check(target, *target.inputs(1, 150, 200, 2, 64, FP16), softcap=softcap)


@ours
@pytest.mark.parametrize("dim", [40, 96, 128, 256])
@pytest.mark.parametrize("lengths", [(61, 77), (330, 520)], ids=str)
def test_all_with_a_learned_bias_and_grouped_heads(target, dim, lengths):
    q, k, v = target.inputs(2, *lengths, 4, dim, FP16, kv_heads=2)
    bias = target.randn(1, 4, *lengths, dtype=FP16).requires_grad_()
    check(target, q, k, v, BANDS["causal"].add_bias(bias), **extras(target, 4))


@ours
@pytest.mark.parametrize("dim", [40, 96, 128])
@pytest.mark.parametrize("lengths", [(197, 197), (200, 136), (700, 1024)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_a_full_bias(target, dim, lengths, causal):
    bias = (target.randn(2, 1, *lengths, dtype=FP16) * 3).requires_grad_()
    check(target, *target.inputs(2, *lengths, 1, dim, FP16), BANDS["causal"].add_bias(bias) if causal else bias)


@ours
def test_nan_in_keys_that_only_the_bias_and_the_band_together_hide(target):
    q, k, v = target.inputs(1, 40, 40, 2, 32, FP16)
    bias, hidden = target.randn(40, 40, dtype=FP16), torch.arange(40, device=target.device)[:, None, None] == 20
    bias[20:, 20] = -torch.inf
    poisoned = (x.masked_fill(hidden, torch.nan) for x in (k, v))
    check(target, q, *poisoned, BANDS["causal"].add_bias(bias), clean=(q, k, v))


@ours
@pytest.mark.parametrize("kind", ["packed", "packed causal", "packed window", "padded causal", "gappy"])
@pytest.mark.parametrize("q_lengths", [[1, 1, 1, 1], [9, 0, 3, 30], [130, 100, 3, 20]], ids=str)
def test_sequences(target, kind, q_lengths):
    if kind.startswith("packed"):
        mask = masks.BlockDiagonalMask.from_seqlens(q_lengths, [140, 105, 7, 132])
        mask = mask.make_local_attention_from_bottomright(33) if "window" in kind else mask
        mask = mask.make_causal() if "causal" in kind else mask
    else:
        mask = cache_masks(q_lengths, 96, target.device)[kind]
    check(target, *target.inputs(1, sum(q_lengths), 384, 4, 64, FP16, kv_heads=2), mask, **extras(target, 4, KINDS, 4))


@ours
def test_pages_give_what_a_padded_cache_does(target):
    padded = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 5], 48, [33, 20])
    table = torch.tensor([[4, 0, 2], [1, 5, 3]], dtype=torch.int32, device=target.device)
    paged, options = (
        padded.make_paged(table, 16, masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask),
        extras(target, 2),
    )
    q, k, v = target.inputs(1, 7, 96, 2, 64, FP16)
    target.passes(q, k, v, paged, **options)
    logical = (x.view(6, 16, 2, 64)[table.flatten()].view(x.shape) for x in (k, v))
    with fusedops.backend(target.backend):
        got = fusedops.memory_efficient_attention_forward(q, k, v, paged, **options)
    torch.testing.assert_close(got, check(target, q, *logical, padded, **options)[0], atol=2e-3, rtol=2e-3)


@ours
@pytest.mark.parametrize("heads", [(), (2, 2)], ids=str)
def test_three_and_five_dimensions(target, heads):
    q, k, v = (target.randn(2, length, *heads, 64, dtype=FP16) for length in (20, 30, 30))
    check(target, q, k, v, **extras(target, 4 if heads else 1))


@ours
def test_sinks_alone_are_learned_and_serve_rows_without_keys(target):
    sinks = torch.tensor([0.5, -torch.inf], device=target.device, requires_grad=True)
    for kv_len in (0, 3):
        q, k, v = target.inputs(1, 5, kv_len, 2, 64, FP16)
        with fusedops.backend(target.backend):
            out, lse = fusedops.memory_efficient_attention_partial(q, k, v, BANDS["bottom-right"], sinks=sinks)
        assert not out[:, :2].any() and out.isfinite().all() and lse[0, :, 0].tolist() == [0.5, -torch.inf]
        assert torch.autograd.grad(lse[0, 0, :2].sum(), sinks)[0].tolist() == [2, 0]


@ours
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("kind", ["window", "bias", "packed"])
@pytest.mark.parametrize("lengths", [(60, 100), (330, 520)], ids=str)
def test_dropout_with_everything(target, dim, kind, lengths):
    check_dropout_with_everything(target, dim, kind, lengths)


@ours
@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(
    lengths=st.tuples(st.integers(1, 330), st.integers(1, 330)),
    heads=st.sampled_from([(2, 2), (4, 2)]),
    arrangements=st.lists(ARRANGEMENTS, min_size=4, max_size=4),
    mask=st.sampled_from([*BANDS, "bias"]),
    kinds=st.sampled_from([KINDS, ("softcap",), ("alibi_slopes",)]),
)
def test_any_shape_strides_mask_and_extras(target, lengths, heads, arrangements, mask, kinds):
    lengths = [length % 100 + 1 for length in lengths] if target.interpreted else lengths
    tensors = [
        *target.inputs(1, *lengths, heads[0], 64, FP16, kv_heads=heads[1]),
        target.randn(1, 1, *lengths, dtype=FP16),
    ]
    q, k, v, bias = map(arrange, tensors, arrangements)
    check(target, q, k, v, BANDS.get(mask, bias), **extras(target, heads[0], kinds))


def test_compiled(device):
    target = TARGETS[0].values[0]._replace(device=device)
    leaves, options = [x.requires_grad_() for x in target.inputs(2, 20, 30, 2, 64, FP16)], extras(target, 2)

    def step(q, k, v):
        return fusedops.memory_efficient_attention(q, k, v, BANDS["causal"], **options)

    torch._dynamo.reset()
    outs = [function(*leaves) for function in (step, torch.compile(step, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*((out, torch.autograd.grad(out.sum(), [*leaves, options["sinks"]])) for out in outs))


def test_the_separate_backward_takes_them():
    target = TARGETS[0].values[0]
    q, k, v = target.inputs(2, 20, 30, 2, 8, FP32)
    options = extras(target, 2)
    out, lse, *expected = check(target, q, k, v, d_out=q, **options)
    grads = fusedops.memory_efficient_attention_backward(q, out, lse, q, k, v, **options)
    torch.testing.assert_close(list(grads), expected[:3])


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"softcap": -1}, ValueError, "softcap must be positive"),
        ({"softcap": "1"}, TypeError, "softcap must be a number"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, r"alibi_slopes must have shape \[2\] or \[4, 2\]"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, ValueError, "gets no gradient"),
        ({"sinks": [1.0, 2.0]}, TypeError, "sinks must be a tensor"),
        ({"sinks": torch.ones(2).int()}, TypeError, "sinks must have a floating-point"),
        ({"sinks": torch.ones(2, device="meta")}, ValueError, "sinks is on meta"),
    ],
)
def test_bad_arguments(options, error, words):
    x = torch.ones(4, 3, 2, 8)
    with pytest.raises(error, match=words):
        fusedops.memory_efficient_attention(x, x, x, **options)
