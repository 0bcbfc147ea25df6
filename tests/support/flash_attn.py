"""FlashAttention's definitions, one sequence at a time."""

import itertools

import torch

from tests.support.attention import assert_close_to_plain, plain_attention, poison_free_memory


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def one_sequence(
    q,
    k,
    v,
    causal=False,
    window_size=(-1, -1),
    attention_chunk=0,
    softmax_scale=None,
    softcap=0.0,
    slopes=None,
    qv=None,
):
    """`[length, heads, dim]`. Returns the output, and the LSE as `[heads, length]`."""
    if qv is not None:
        q, k = torch.cat([q, qv.to(q.dtype)], -1), torch.cat([k, v], -1)
    diagonal = torch.arange(len(q), device=q.device)[:, None] + len(k) - len(q)
    key = torch.arange(len(k), device=q.device)
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = ((key >= diagonal - left) | (left < 0)) & ((key <= diagonal + right) | (right < 0))
    if attention_chunk:
        visible &= key // attention_chunk == diagonal // attention_chunk
    alibi = None if slopes is None or not len(q) * len(k) else -slopes[:, None, None] * (diagonal - key).abs()
    out, lse = plain_attention(q[None], k[None], v[None], visible, softmax_scale, None, softcap, alibi)
    return out[0], lse[0]


def dense(q, k, v, alibi_slopes=None, qv=None, **options):
    results = []
    for b in range(len(q)):
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(q), -1)[b]
        results.append(one_sequence(q[b], k[b], v[b], slopes=slopes, qv=None if qv is None else qv[b], **options))
    return tuple(map(torch.stack, zip(*results, strict=True)))


def packed(q, k, v, cu_q, cu_k, seqused_q=None, seqused_k=None, alibi_slopes=None, **options):
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    lse = q.new_full((q.shape[1], len(q)), -torch.inf)
    for b in range(len(cu_q) - 1):
        rows = slice(cu_q[b], cu_q[b + 1] if seqused_q is None else cu_q[b] + seqused_q[b])
        keys = slice(cu_k[b], cu_k[b + 1] if seqused_k is None else cu_k[b] + seqused_k[b])
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(cu_q) - 1, -1)[b]
        out[rows], lse[:, rows] = one_sequence(q[rows], k[keys], v[keys], slopes=slopes, **options)
    return out, lse


def rotated(x, cos, sin, positions, interleaved):
    """`[length, heads, dim]`, as a product of complex numbers."""
    pairs = cos.shape[1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turn = torch.complex(cos.double(), sin.double())[positions, None]
    turned = torch.complex(x[..., first].double(), x[..., second].double()) * turn
    out = x.double().clone()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out.to(x.dtype)


def tables(positions, pairs, dtype, device):
    angles = torch.rand(positions, pairs, device=device) * 6.28
    return angles.cos().to(dtype), angles.sin().to(dtype)


def check(ours, reference, inputs, empty=-torch.inf, backward=True):
    """Both functions give the output and the LSE. `empty` is our LSE for a query without keys."""

    def run(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_(backward) for x in inputs]
        poison_free_memory(leaves[0].device.type)
        out, lse = function(*leaves)[:2]
        if not backward:
            return out, lse
        d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(inputs[0].dtype).to(out)
        return out.detach(), lse.detach(), *torch.autograd.grad(out, leaves, d_out)

    dtype = inputs[0].dtype
    got, exact, plain = run(ours, dtype), run(reference, torch.float64), run(reference, dtype)
    assert_close_to_plain("out", got[0], exact[0], plain[0], 2)
    expected = exact[1].masked_fill(exact[1] == -torch.inf, empty)
    torch.testing.assert_close(got[1].double(), expected, atol=2e-4, rtol=2e-5)
    for place, grads in enumerate(zip(got[2:], exact[2:], plain[2:], strict=True)):
        assert_close_to_plain(f"the gradient of input {place}", *grads, 3)
    return got
