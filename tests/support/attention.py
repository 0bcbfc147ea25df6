"""The reference that every backend is held to."""

import contextlib
import os
from typing import NamedTuple

import pytest
import torch

import fusedops

FP16, BF16, FP32, FP64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


with contextlib.suppress(ImportError):
    import xformers.ops  # noqa: F401 (its wheel registers FlashAttention-3)


class Target(NamedTuple):
    backend: str
    device: str

    def randn(self, *shape, dtype=BF16):
        return torch.randn(shape, device=self.device).to(FP16 if self.interpreted and dtype == BF16 else dtype)

    @property
    def interpreted(self):
        """Triton's interpreter is slow, and has no bfloat16."""
        return self == ("triton", "cpu")

    def inputs(self, batch, q_len, kv_len, heads, dim, dtype=BF16, kv_heads=None, value_dim=None):
        keys = (batch, kv_len, kv_heads or heads)
        shapes = ((batch, q_len, heads, dim), (*keys, dim), (*keys, value_dim or dim))
        return [self.randn(*shape, dtype=dtype) for shape in shapes]

    @property
    def precise(self):
        """The most precise dtype of the usual ones that the backend takes."""
        return FP32 if self.backend in ("torch", "cutlass", "triton") else FP16

    def passes(self, q, k, v, mask=None, **arguments):
        """Skips the test unless the backend declares the forward pass; says whether it declares the backward."""
        tiles = q.shape[0] * q.shape[2:-1].numel() * (q.shape[1] // 64 + 1) * (k.shape[1] // 64 + 1)
        if self.interpreted and tiles > 24:
            pytest.skip("too large for Triton's interpreter")
        if self == EMULATED and tiles > 2000:
            pytest.skip("too large for the emulator")
        with fusedops.backend(self.backend):
            verdict = fusedops.explain(q, k, v, mask, **arguments)
        if verdict.forward is None:
            pytest.skip(f"{self.backend} declines: {str(verdict).splitlines()[2].strip()}")
        return verdict.backward is not None


HOPPER, EMULATED = Target("hopper", "cuda"), Target("hopper", "cpu")
TARGETS = [
    pytest.param(Target("torch", "cpu"), id="torch-cpu"),
    pytest.param(Target("triton", "cuda" if torch.cuda.is_available() else "cpu"), id="triton"),
    pytest.param(EMULATED, id="hopper", marks=pytest.mark.emulated)
    if os.environ.get("EMULATE_HOPPER")
    else pytest.param(HOPPER, id="hopper", marks=pytest.mark.hopper),
    *(
        pytest.param(Target(name, "cuda"), id=f"{name}-cuda", marks=pytest.mark.gpu)
        for name in ("torch", "flash2", "flash3", "flash4", "cudnn", "cutlass")
    ),
]
every_target = pytest.mark.parametrize("target", TARGETS)


def dense_bias(mask, q, k):
    if mask is None or isinstance(mask, torch.Tensor):
        return mask
    if hasattr(mask, "block_tables"):  # one spare column keeps the width from being taken for the logical one
        logical = mask.block_tables.numel() * mask.page_size
        return mask.materialize((q.shape[1], k.shape[1] + (k.shape[1] == logical)), device=q.device)[:, : k.shape[1]]
    return mask.materialize((q.shape[1], k.shape[1]), device=q.device)


def alibi_bias(slopes, mask, q, k):
    """`[B, H, Mq, Mk]`, from the lengths that the mask keeps on the host."""
    slopes, rows, keys = slopes.double().view(-1, slopes.shape[-1], 1, 1), q.shape[1], k.shape[1]
    i, j = torch.arange(rows, device=q.device)[:, None], torch.arange(keys, device=q.device)
    if not hasattr(mask, "q_seqinfo"):
        return -slopes * (i + keys - rows - j).abs()
    bias = slopes.new_zeros(1, slopes.shape[1], rows, keys)
    spans = zip(mask.q_seqinfo.intervals(), mask.k_seqinfo.intervals(), strict=True)
    for n, ((top, bottom), (_, end)) in enumerate(spans):
        bias[0, :, top:bottom] = -slopes[n % len(slopes)] * (i[top:bottom] - bottom + end - j).abs()
    return bias


def _product(a, b):
    """Many CPUs are slow at 16-bit products. They sum in float32 and round once, as this does."""
    return (a.float() @ b.float()).to(a.dtype) if a.is_cpu and a.element_size() == 2 else a @ b


def plain_attention(q, k, v, bias=None, scale=None, kept=None, softcap=None, alibi=None, sinks=None):
    """Textbook attention in the inputs' dtype, for any layout. Returns the output and the LSE."""
    rank = q.ndim
    if rank == 4:
        k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    q, k, v = (x.movedim(1, -2) for x in (q, k, v))
    scores = _product(q, k.mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if alibi is not None:
        scores = scores + alibi.to(q.dtype).view(-1, *scores.shape[1:])
    if bias is not None:
        scores = scores.masked_fill(~bias, -torch.inf) if bias.dtype == torch.bool else scores + bias.to(scores.dtype)
    if sinks is not None:
        scores = torch.cat(
            [scores, sinks.to(q.dtype).view(*scores.shape[1:-2], 1, 1).expand(*scores.shape[:-1], 1)], -1
        )
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights, lse = scores.softmax(-1).masked_fill(empty, 0), scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
    weights = weights[..., : k.shape[-2]]
    out = _product(weights if kept is None else weights * kept, v)
    return out.movedim(-2, 1), lse[:, None] if rank == 3 else lse


def assert_close_to_plain(name, got, exact, plain, factor, cancelling=0.0):
    """The error against float64 may be `factor` times plain PyTorch's in the same dtype, plus the result's rounding.

    `cancelling` is the size of the terms that a gradient is a difference of, whose rounding stays where it is 0.
    In 32 and 64 bits, rounding is dominated by the weights, whose exponent is a difference of rounded scores and LSE.
    """
    assert got.shape == exact.shape, name
    if not got.numel():
        return
    size = max(exact.abs().max().item(), cancelling)
    number = torch.finfo(got.dtype)
    rounding = number.eps * (1 if got.element_size() == 2 else 64) * max(size, number.tiny)
    allowed = factor * (plain.double() - exact).nan_to_num(0, 0, 0).abs().max().item() + rounding
    error = (got.double() - exact).abs().max().item()
    assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def poison_free_memory(device):
    if device == "cuda":
        [
            torch.full((size,), torch.nan, device=device)
            for size in (128, 128, 1 << 12, 1 << 16, 1 << 16, 1 << 17, 1 << 22)
        ]


def check(
    target, q, k, v, mask=None, scale=None, *, d_out=None, lse_gradient=False, backward=True, clean=None, **extras
):
    """Compares output, LSE and gradients with float64. `clean` is the inputs without NaN that must not matter."""
    backward = target.passes(q, k, v, mask, scale=scale, **extras) and backward
    learned = getattr(mask, "_bias", mask)
    learned = [learned] if isinstance(learned, torch.Tensor) and learned.requires_grad else []
    names = ["dq", "dk", "dv", *["dbias"] * len(learned), "dsinks"]
    learned += [extras["sinks"]] if "sinks" in extras and extras["sinks"].requires_grad else []
    alibi = alibi_bias(extras["alibi_slopes"], mask, q, k) if "alibi_slopes" in extras else None
    if d_out is None:
        d_out = target.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype)
    d_lse = target.randn(q.shape[0], *(q.shape[2:-1] or [1]), q.shape[1], dtype=FP32)

    def run(attention, tensors):
        leaves = [x.detach().requires_grad_(backward) for x in tensors]
        with torch.set_grad_enabled(backward):
            out, lse = attention(*leaves)
        if not backward:
            return out, lse
        outputs, grads = [out, lse][: 1 + lse_gradient], [d_out.to(out.dtype), d_lse.to(lse.dtype)][: 1 + lse_gradient]
        poison_free_memory(target.device)
        return out.detach(), lse.detach(), *torch.autograd.grad(outputs, leaves + learned, grads)

    def reference(*leaves):
        return plain_attention(
            *leaves, dense_bias(mask, q, k), scale, None, extras.get("softcap"), alibi, extras.get("sinks")
        )

    exact, plain = (run(reference, [x.to(dtype) for x in clean or (q, k, v)]) for dtype in (FP64, q.dtype))
    poison_free_memory(target.device)
    with fusedops.backend(target.backend):
        got = run(
            lambda *leaves: fusedops.memory_efficient_attention_partial(*leaves, mask, scale=scale, **extras), (q, k, v)
        )
        inference = fusedops.memory_efficient_attention_forward(q, k, v, mask, scale=scale, **extras)

    assert got[0].is_contiguous() and got[0].dtype == q.dtype
    assert got[1].dtype == (FP64 if q.dtype == FP64 else FP32)
    assert_close_to_plain("out", got[0], exact[0], plain[0], 2)
    assert_close_to_plain("out without the LSE", inference, exact[0], plain[0], 2)
    torch.testing.assert_close(got[1].double(), exact[1], atol=2e-4, rtol=2e-5)
    for name, *results in zip(names, got[2:], exact[2:], plain[2:], strict=False):
        # A row that sees one key has a gradient of exactly 0: the difference of two sums of about unit size.
        cancels = name != "dv" and results[1].abs().max() < 1e-9 if results[1].numel() else False
        assert_close_to_plain(name, *results, 3, cancelling=float(cancels))
    return got


def everywhere(names, cases, emulated=1):
    """The first cases also run in the emulator."""
    return pytest.mark.parametrize(
        f"target, {names}",
        [pytest.param(EMULATED, *case, marks=pytest.mark.emulated) for case in cases[:emulated]]
        + [pytest.param(HOPPER, *case, marks=pytest.mark.hopper) for case in cases],
    )
