"""The private functions that run one pass each, as ring-attention libraries use them."""

import pytest
import torch

from fusedops import flash_attn as fa2
from fusedops import flash_attn_interface as fa3
from fusedops.flash_attn import flash_attn_interface as private
from tests.support import flash_attn as reference
from tests.support.attention import FP16
from tests.support.flash_attn import offsets

CLOSE = {"atol": 4e-3, "rtol": 4e-3}


def by_autograd(function, inputs, d_out):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, d_out)


def test_blocks_of_keys_give_their_shares_of_the_gradients(target):
    q, k, v = target.inputs(1, 20, 40, 2, 64, FP16, kv_heads=1)
    d_out, options = torch.randn_like(q), (0.0, 0.1, False, -1, -1, 0.0, None)
    out, lse, _, _ = private._flash_attn_forward(q, k, v, *options, False)
    dq_shares, dk, dv = q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for dq, block in zip(dq_shares, (slice(25), slice(25, 40)), strict=True):
        keys, values = k[:, block], v[:, block]
        private._flash_attn_backward(d_out, q, keys, values, out, lse, dq, dk[:, block], dv[:, block], *options, False)
    expected = by_autograd(lambda *x: reference.dense(*x, softmax_scale=0.1)[0], (q, k, v), d_out)
    torch.testing.assert_close((dq_shares.sum(0), dk, dv), expected, **CLOSE)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_packed_passes_agree_with_autograd(target, dropout):
    """Some queries see no key, and come back with FlashAttention-2's LSE of +inf."""
    q, k, v = (x[0] for x in target.inputs(1, 30, 20, 2, 64, FP16))
    lengths = (offsets([18, 9], q.device), offsets([5, 14], q.device), 18, 14)
    d_out, options = torch.randn_like(q), (dropout, None, True, -1, -1, 0.0, None)
    torch.manual_seed(1)
    out, lse, _, state = private._flash_attn_varlen_forward(q, k, v, *lengths, *options)
    grads = [torch.full_like(x, torch.nan) for x in (q, k, v)]
    private._flash_attn_varlen_backward(d_out, q, k, v, out, lse, *grads, *lengths, *options, False, state)
    torch.manual_seed(1)
    expected = by_autograd(lambda *x: fa2.flash_attn_varlen_func(*x, *lengths, dropout, causal=True), (q, k, v), d_out)
    assert (lse[:, :13] == torch.inf).all()
    torch.testing.assert_close(grads, expected, **CLOSE)


@pytest.mark.parametrize("used", [None, [4, 9]])
def test_flash_attention_3s_passes(device, used):
    q, k, v, d_out = torch.randn(4, 2, 9, 2, 16, device=device)
    used = used and torch.tensor(used, device=device).int()
    out, lse, *_ = fa3._flash_attn_forward(q, k, v, seqused_k=used, causal=True)
    dq, dk, dv = torch.empty(3, *q.shape, device=device)
    fa3._flash_attn_backward(d_out, q, k, v, out, lse, sequed_k=used, dq=dq, dk=dk, dv=dv, is_causal=True)

    def definition(*inputs):
        rows = [x.flatten(0, 1) for x in inputs]
        return reference.packed(*rows, [0, 9, 18], [0, 9, 18], seqused_k=used, causal=True)[0].view(q.shape)

    torch.testing.assert_close(out, definition(q, k, v))
    torch.testing.assert_close((dq, dk, dv), by_autograd(definition, (q, k, v), d_out))


def test_both_passes_compile():
    def passes(q, d_out):
        options = (0.0, None, True, -1, -1, 0.0, None)
        out, lse, _, state = private._wrapped_flash_attn_forward(q, q, q, *options, False)
        grads = [torch.empty_like(q) for _ in range(3)]
        private._wrapped_flash_attn_backward(d_out, q, q, q, out, lse, *grads, *options, False, state)
        return out, grads

    inputs = torch.randn(2, 1, 6, 2, 8)
    torch.testing.assert_close(torch.compile(passes, fullgraph=True, backend="aot_eager")(*inputs), passes(*inputs))


def test_errors_come_before_a_buffer_is_filled():
    q, dq = torch.randn(1, 6, 2, 8), torch.zeros(1, 6, 2, 8)
    options = (None, False, -1, -1, 0.0, None, False)
    out, lse, _, _ = private._flash_attn_forward(q, q, q, 0.0, *options)
    for arguments, message in (
        ((lse, dq, None, None, 0.1), "rng_state must be"),
        ((lse, dq, dq[:, 1:], None, 0.0), "dk must be a tensor of shape"),
        ((lse.mT, dq, None, None, 0.0), "softmax_lse must have shape"),
    ):
        with pytest.raises(ValueError, match=message):
            private._flash_attn_backward(q, q, q, q, out, *arguments, *options)
    assert not dq.any()
