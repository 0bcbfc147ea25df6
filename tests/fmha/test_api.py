"""The public functions: their errors, forms and gradients."""

import pytest
import torch

import fusedops
from fusedops import fmha
from fusedops import memory_efficient_attention as attention
from fusedops.fmha import attn_bias as masks
from fusedops.fmha import merge_training
from tests.support.attention import FP16, FP64, Target, assert_close_to_plain, every_target, plain_attention

X = torch.zeros(2, 5, 4, 8)
PACKED = masks.BlockDiagonalMask.from_seqlens([2, 3], device="cpu")


def paged(table):
    return masks.PagedBlockDiagonalPaddedKeysMask.from_seqlens([5], [2], torch.tensor(table), 2, device="cpu")


@pytest.mark.parametrize(
    ("error", "cause", "changes"),
    [
        (TypeError, "key must be a tensor", {"key": [1]}),
        (ValueError, "same layout", {"query": X[0, 0], "key": X[0, 0], "value": X[0, 0]}),
        (ValueError, "same layout", {"key": X[0]}),
        (TypeError, "key must be a dense tensor", {"key": X.to_sparse()}),
        (ValueError, "batch sizes differ", {"value": X[:1]}),
        (ValueError, "different lengths", {"value": X[:, :4]}),
        (ValueError, "different head sizes", {"key": X[..., :4]}),
        (ValueError, "different numbers of heads", {"key": X[:, :, :2]}),
        (ValueError, "multiple of those", {"key": X[:, :, :3], "value": X[:, :, :3]}),
        (ValueError, "use expand", {"query": X[:, :, None], "key": X[:, :, None, :1], "value": X[:, :, None, :1]}),
        (ValueError, "one dtype", {"value": X.half()}),
        (ValueError, "one device", {"value": X.to("meta")}),
        (TypeError, "floating-point dtype", dict.fromkeys(("query", "key", "value"), X.long())),
        (ValueError, "dropout probability", {"p": 1.5}),
        (ValueError, "dropout probability", {"p": float("nan")}),
        (TypeError, "p must be a number", {"p": "0.1"}),
        (ValueError, "scale must be finite", {"scale": float("inf")}),
        (TypeError, "no gradient", {"scale": torch.ones((), requires_grad=True)}),
        (TypeError, "output_dtype", {"output_dtype": torch.int32}),
        (TypeError, "attn_bias must be", {"attn_bias": masks.LowerTriangularMask}),
        (TypeError, "floating-point or boolean", {"attn_bias": torch.zeros(5, 5, dtype=torch.int64)}),
        (ValueError, r"broadcast to \[2, 4, 5, 5\]", {"attn_bias": torch.zeros(8, 5, 5)}),
        (ValueError, "attn_bias is on meta", {"attn_bias": torch.zeros(5, 5, device="meta")}),
        (ValueError, "batch size must be 1", {"attn_bias": PACKED}),
        (ValueError, "describes 5 queries", {"query": X[:1, :4], "key": X[:1], "value": X[:1], "attn_bias": PACKED}),
        (ValueError, "describes 5 keys", {"query": X[:1], "key": X[:1, :4], "value": X[:1, :4], "attn_bias": PACKED}),
        (
            ValueError,
            "whole number of pages",
            {"query": X[:1], "key": X[:1], "value": X[:1], "attn_bias": paged([[0]])},
        ),
        (ValueError, "page outside", {"query": X[:1], "key": X[:1, :4], "value": X[:1, :4], "attn_bias": paged([[2]])}),
        (TypeError, "must be a pair", {"op": fmha.flash.FwOp}),
        (TypeError, "AttentionFwOpBase", {"op": (fmha.flash.BwOp, None)}),
    ],
)
def test_bad_arguments(error, cause, changes):
    attention(X, X, X)  # a cached plan must not let anything through
    for function in (attention, fusedops.explain)[: 1 if "outside" in cause else 2]:
        with pytest.raises(error, match=cause):
            function(**{"query": X, "key": X, "value": X} | changes)


def test_forms_that_keep_no_pattern_refuse_dropout():
    for call in (
        lambda: fusedops.memory_efficient_attention_partial(X, X, X, p=0.1),
        lambda: fusedops.memory_efficient_attention_forward_requires_grad(X, X, X, p=0.1),
        lambda: fusedops.memory_efficient_attention_backward(X, X, X, X, X, X, p=0.1),
    ):
        with pytest.raises(NotImplementedError, match="p must be 0"):
            call()


@pytest.mark.parametrize(
    "mask",
    [None, masks.LocalAttentionFromBottomRightMask(1, 1), PACKED.make_causal(), "learned"],
    ids=lambda x: type(x).__name__,
)
def test_gradcheck_through_partial_and_merge(mask):
    q, k, v = (torch.randn(1, 5, heads, 3, dtype=FP64, requires_grad=True) for heads in (2, 1, 1))
    bias = torch.randn(2, 1, 5, dtype=FP64, requires_grad=True)

    def merged(q, k, v, bias):
        parts = [
            fusedops.memory_efficient_attention_partial(q, *kv, bias if mask == "learned" else mask)
            for kv in ((k, v), (v, k))
        ]
        return fusedops.merge_attentions(*zip(*parts, strict=True))

    assert torch.autograd.gradcheck(merged, (q, k, v, bias))


@every_target
def test_parts_merge_into_the_whole(target):
    q, k, v = target.inputs(2, 70, 500, 2, 64, FP16)
    d_out, spans = target.randn(*q.shape, dtype=FP16), (slice(0, 100), slice(100, 100), slice(100, 500))
    target.passes(q, k, v)

    def run(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in (q, k, v)]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out.to(dtype))

    def by_parts(q, k, v):
        parts = (
            merge_training.memory_efficient_attention_partial_autograd(q, k[:, span], v[:, span]) for span in spans
        )
        return merge_training.merge_attentions_autograd(*parts)

    exact, plain = (run(lambda *x: plain_attention(*x)[0], dtype) for dtype in (FP64, FP16))
    with fusedops.backend(target.backend):
        got = run(by_parts, FP16)
        # The explicit backward must use the merged results that it is given.
        lse = fusedops.memory_efficient_attention_forward_requires_grad(q, k, v)[1]
        shares = [
            fusedops.memory_efficient_attention_backward(d_out, got[0], lse, q, k[:, span], v[:, span])
            for span in spans
        ]
    dq, dk, dv = zip(*shares, strict=True)
    for results in (got, (got[0], sum(dq), torch.cat(dk, 1), torch.cat(dv, 1))):
        for name, *each in zip(("out", "dq", "dk", "dv"), results, exact, plain, strict=True):
            assert_close_to_plain(name, *each, 3)


def test_merging_parts_without_keys():
    outs, lses = (
        torch.zeros(2, 1, 3, 2, 4, 8, requires_grad=True),
        torch.full((2, 1, 2, 4, 3), -torch.inf, requires_grad=True),
    )
    out, lse = fusedops.merge_attentions(outs, list(lses), output_dtype=FP16)
    assert out.dtype == FP16 and not out.any() and (lse == -torch.inf).all()
    assert not any(
        grad.any()
        for grad in torch.autograd.grad((out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse)))
    )
    assert fusedops.merge_attentions(outs.detach(), lses.detach(), write_lse=False)[1] is None
    for cause, arguments in (
        ("write_lse", (outs, lses, False)),
        ("number of chunks", (outs, lses[:1])),
        ("shape", (outs, lses[..., :2])),
    ):
        with pytest.raises(ValueError, match=cause):
            fusedops.merge_attentions(*arguments)


def test_partial_apply_rearranges_both_tensors():
    q = torch.randn(2, 6, 3, 8)
    part = merge_training.memory_efficient_attention_partial_autograd(q, q, q).apply(lambda x: x[:1, 2:])
    torch.testing.assert_close(
        (part._attn, part._lse), fusedops.memory_efficient_attention_partial(q[:1, 2:], q[:1], q[:1])
    )


@pytest.mark.parametrize("form", ["padded", "by sequence"])
def test_backward_takes_the_padded_forms_of_the_lse(device, form):
    q = Target("", device).randn(1, 5, 2, 8, dtype=FP16)
    out, lse = fusedops.memory_efficient_attention_forward_requires_grad(q, q, q, PACKED)
    parts = lse.split([5] if form == "padded" else [2, 3], -1)
    other = torch.cat([torch.nn.functional.pad(part, (0, 32 - part.shape[-1]), value=torch.inf) for part in parts])
    torch.testing.assert_close(
        *(fusedops.memory_efficient_attention_backward(q, out, each, q, q, q, PACKED) for each in (lse, other))
    )
    with pytest.raises(ValueError, match="lse must have shape"):
        fusedops.memory_efficient_attention_backward(q, out, lse[..., :2], q, q, q, PACKED)
    with pytest.raises(ValueError, match="grad must have shape"):
        fusedops.memory_efficient_attention_backward(q[0], out, lse, q, q, q, PACKED)


def test_output_dtype_holds_under_autograd(device):
    q = Target("", device).randn(1, 9, 2, 8).requires_grad_()
    out = attention(q, q, q, output_dtype=torch.float32)
    assert out.dtype == torch.float32 and torch.autograd.grad(out.sum(), q)[0].dtype == q.dtype
    assert fusedops.memory_efficient_attention_partial(q, q, q, op=fmha.triton_splitk.FwOp_S4)[0].dtype == torch.float32
    assert not fusedops.memory_efficient_attention_forward(q, q, q).requires_grad


def test_float8_inputs_give_bfloat16():
    q = torch.randn(1, 9, 2, 16).to(torch.float8_e4m3fn)
    for mask in (None, masks.BlockDiagonalMask.from_seqlens([4, 5])):
        torch.testing.assert_close(attention(q, q, q, mask), attention(*[q.float()] * 3, mask).bfloat16())


def test_lengths_that_change_before_the_backward_are_noticed():
    q, mask = torch.randn(1, 5, 1, 8, requires_grad=True), masks.BlockDiagonalMask.from_seqlens([2, 3], device="cpu")
    out = attention(q, q, q, mask)
    mask.q_seqinfo.from_seqlens_inplace([3, 2])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_mask_from_inference_mode_can_train():
    with torch.inference_mode():
        mask = masks.BlockDiagonalMask.from_seqlens([2, 3], device="cpu")
    q = torch.randn(1, 5, 1, 8, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(attention(q, q, q, each).sum(), q) for each in (mask, PACKED)))


def test_operator_classes_list_only_masks_that_xformers_has():
    """xFormers' own tests build each listed mask by its name."""
    listed = fmha.flash3.FwOp.SUPPORTED_ATTN_BIAS_TYPES
    assert fmha.attn_bias.BlockDiagonalCausalMask in listed
    assert fmha.attn_bias.BlockDiagonalLocalAttentionFromBottomRightMask not in listed


def test_operator_classes():
    inputs = fmha.Inputs(*(torch.randn(2, 6, 8) for _ in "qkv"), p=0.5)
    assert all(not op.supports(inputs) for op in (fmha.flash.FwOp, fmha.flash3.BwOp, fmha.cutlass.FwOp, fmha.ck.FwOp))
    assert not fmha.ck.FwOp.is_available() and fmha.cutlass.BwOp.SUPPORTS_ATTN_BIAS_GRAD
    assert (
        torch.Tensor not in fmha.flash.FwOp.SUPPORTED_ATTN_BIAS_TYPES
        and torch.float32 in fmha.cutlass.FwOp.SUPPORTED_DTYPES
    )
    assert (
        fmha.triton_splitk.FwOp.get_operator(8) is fmha.triton_splitk.FwOp_S8
        and fmha.triton_splitk.FwOp_S8.NAME == "triton_splitK8"
    )
    assert inputs.normalize_bmhk() == (2, 6, 8) and inputs.get_qkv_in_bmghk()[0].shape == (2, 6, 1, 1, 8)

    torch.manual_seed(1)
    out, context = fmha._memory_efficient_attention_forward_requires_grad(inputs, None)
    gradients = context.op_bw.apply(context, inputs, torch.ones_like(out))
    torch.manual_seed(1)
    attention(inputs.query, inputs.key, inputs.value.requires_grad_(), p=0.5).sum().backward()
    torch.testing.assert_close(gradients.dv, inputs.value.grad)
    assert context.get_padded_lse(4).shape == (2, 1, 8)
