"""Softcap, ALiBi, sinks, a bias and dropout, as arguments and as checks."""

import pytest
import torch

import fusedops
from fusedops.fmha import attn_bias as masks
from tests.support.attention import (
    FP16,
    FP64,
    TARGETS,
    alibi_bias,
    assert_close_to_plain,
    dense_bias,
    plain_attention,
)

ours = pytest.mark.parametrize(
    "target", [each for each in TARGETS if each.id.split("-")[0] in ("torch", "triton", "hopper")]
)


KINDS = ("softcap", "alibi_slopes", "sinks")


def extras(target, heads, kinds=KINDS, sequences=None, dtype=FP16):
    slopes = torch.rand((heads,) if sequences is None else (sequences, heads), device=target.device) * 0.3 - 0.02
    made = {"softcap": 1.5, "alibi_slopes": slopes, "sinks": (target.randn(heads, dtype=dtype) + 2).requires_grad_()}
    return {kind: made[kind] for kind in kinds}


def check_dropout(target, dim, lengths, mask, **options):
    q_len, kv_len = lengths
    inputs, d_out = target.inputs(1, *lengths, 2, dim, FP16, kv_heads=1), target.randn(1, q_len, 2, dim, dtype=FP16)
    if not target.passes(*inputs, mask, p=0.25, **options):
        pytest.skip(f"{target.backend} has no backward pass for this")

    def attend(q, k, v, **options):
        torch.manual_seed(1)
        with fusedops.backend(target.backend):
            return fusedops.memory_efficient_attention(q, k, v, mask, 0.25, **options)

    # With one-hot values, the output shows which weights were kept.
    one_hot = torch.eye(kv_len, kv_len + -kv_len % dim, dtype=FP16, device=target.device)[None, :, None]
    shown = torch.cat([attend(inputs[0] * 0, inputs[1], part) for part in one_hot.split(dim, -1)], -1)
    kept = (shown[..., :kv_len] != 0).transpose(1, 2)
    alibi = alibi_bias(options["alibi_slopes"], mask, *inputs[:2]) if "alibi_slopes" in options else None
    learned = [options["sinks"]] if "sinks" in options else []

    def run(attention, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        out = attention(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves + learned, d_out.to(dtype))

    def reference(q, k, v):
        bias, factors = dense_bias(mask, q, k), kept.to(q.dtype) / 0.75
        return plain_attention(q, k, v, bias, None, factors, options.get("softcap"), alibi, options.get("sinks"))[0]

    results = (run(lambda *x: attend(*x, **options), FP16), run(reference, FP64), run(reference, FP16))
    for name, *each in zip(("out", "dq", "dk", "dv", *["dsinks"] * len(learned)), *results, strict=True):
        assert_close_to_plain(name, *each, 3)


def check_dropout_with_everything(target, dim, kind, lengths):
    (q_len, kv_len), options = lengths, extras(target, 2)
    mask = {
        "window": masks.LocalAttentionFromBottomRightMask(21, 5),
        "bias": target.randn(1, 2, *lengths, dtype=FP16),
        "packed": masks.BlockDiagonalMask.from_seqlens([11, q_len - 11], [27, kv_len - 27]),
    }[kind]
    check_dropout(target, dim, lengths, mask, **options)
