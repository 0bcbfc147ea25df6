"""The adapters of kernels that cannot run here, against stand-ins that follow their documented interfaces."""

import itertools
import types

import pytest
import torch

import fusedops
from fusedops._attention.backends.borrowed import packages
from fusedops._runtime.device import Device
from fusedops.fmha import attn_bias as masks
from tests.support.attention import FP16, Target, assert_close_to_plain, check, dense_bias, plain_attention
from tests.support.checks import check_dropout_pattern, check_with_nan_in_unseen_keys
from tests.support.masks import BANDS, cache_masks
from tests.support.stand_ins import Kernel

CK, FLASH = Target("ck", "cpu"), Target("flash2", "cpu")
CK_FORWARD = """efficient_attention_forward_ck(Tensor query, Tensor key, Tensor value, Tensor? attn_bias,
Tensor? seqstart_q, Tensor? seqstart_k, int? max_seqlen_q, float dropout_p, bool compute_logsumexp,
int custom_mask_type, float? scale, Tensor? seqlen_k, int? window_size, Tensor? block_tables, int? page_size)
-> (Tensor, Tensor?, int, int)"""
CK_BACKWARD = """efficient_attention_backward_ck(Tensor grad_out, Tensor query, Tensor key, Tensor value,
Tensor? attn_bias, Tensor? seqstart_q, Tensor? seqstart_k, int? max_seqlen_q, int? max_seqlen_k, Tensor? seqlen_k,
Tensor logsumexp, Tensor output, float dropout_p, int rng_seed, int rng_offset, int custom_mask_type, float? scale,
int? window_size) -> (Tensor, Tensor, Tensor, Tensor)"""


def spans(q_starts, kv_starts, counts=None, table=None, page=None):
    """For each sequence, its rows of q and of k."""
    for n, (top, bottom) in enumerate(itertools.pairwise(q_starts.tolist())):
        start = 0 if table is not None and len(kv_starts) == len(q_starts) else int(kv_starts[n])
        rows = torch.arange(start, kv_starts[n + 1] if counts is None else start + counts[n])
        yield slice(top, bottom), rows if table is None else table[n, rows // page] * page + rows % page


def ck_window(kind, size):
    return size - 1 if size else -1, 0 if kind else -1, kind == 2


def ck_forward(q, k, v, bias, q_starts, kv_starts, longest, p, with_lse, kind, scale, counts, size, table, page):
    assert bias is None or (bias.dtype == q.dtype and bias.stride(-1) == 1 and bias.shape[:2] == (len(q), q.shape[2]))
    assert q_starts is None or (longest and (len(kv_starts) == len(q_starts) or table is not None))
    seed = int(torch.randint(1 << 30, ())) if p else 0
    sequences = None if q_starts is None else spans(q_starts, kv_starts, counts, table, page)
    out, lse = Kernel(q, k, v, sequences, ck_window(kind, size), scale, bias, p, seed + 7).forward()
    return out, lse if with_lse else None, seed, 7


def ck_backward(
    grad, q, k, v, bias, q_starts, kv_starts, _, longest, counts, lse, out, p, seed, offset, kind, scale, size
):
    assert q.is_contiguous() and (q_starts is None or (longest and bias is None))
    sequences = None if q_starts is None else spans(q_starts, kv_starts, counts)
    *grads, d_bias = Kernel(q, k, v, sequences, ck_window(kind, size), scale, bias, p, seed + offset).backward(
        grad, out, lse
    )
    if bias is None or not bias.requires_grad:
        return *grads, torch.empty(0)
    # The operator gives the gradient the strides of the bias, and writes one head after the other.
    d_biases = torch.empty_strided(bias.shape, bias.stride(), dtype=bias.dtype)
    for entry, head, row in itertools.product(*map(range, bias.shape[:3])):
        d_biases[entry, head, row] = d_bias[entry, head, row]
    return *grads, d_biases


def flash_package():
    def kernel(q, k, v, starts, softmax_scale, window_size_left, window_size_right, softcap, causal, **_):
        assert not causal
        q, k, v = (x[None] if starts else x for x in (q, k, v))
        return Kernel(
            q,
            k,
            v,
            starts and spans(*starts),
            (window_size_left, window_size_right, True),
            softmax_scale,
            softcap=softcap,
        )

    def forward(q, k, v, *starts, **options):
        return *(x[0] if starts else x for x in kernel(q, k, v, starts, **options).forward()), None, None

    def backward(grad, q, k, v, out, lse, dq, dk, dv, *starts, **options):
        grads = kernel(q, k, v, starts, **options).backward(*(x[None] if starts else x for x in (grad, out, lse)))
        for to, gradient in zip((dq, dk, dv), grads, strict=False):
            to.copy_(gradient.view(to.shape))

    functions = {f"_flash_attn_{kind}{f.__name__}": f for f in (forward, backward) for kind in ("", "varlen_")}
    return types.SimpleNamespace(_wrapped_flash_attn_forward=forward, **functions)


@pytest.fixture
def amd(card):
    if hasattr(torch.ops.xformers, "efficient_attention_forward_ck"):
        pytest.skip("the real operator is registered")
    card(Device("rocm", 0, "MI300"))
    with torch.library._scoped_library("xformers", "FRAGMENT") as library:
        for schema, function in ((CK_FORWARD, ck_forward), (CK_BACKWARD, ck_backward)):
            library.impl(library.define(schema.replace("\n", " ")), function, "CPU")
        yield


@pytest.mark.parametrize("name", ["full", "causal", "bottom-right", "window"])
def test_ck_bands_with_grouped_heads(amd, name):
    got = check(CK, *CK.inputs(2, 130, 150, 4, 20, FP16, kv_heads=2, value_dim=16), BANDS[name], lse_gradient=True)
    assert len(got) == 5


@pytest.mark.parametrize("shape", [(2, 3, 43, 51), (1, 3, 43, 51), (1, 3, 43, 64), (51,)], ids=str)
def test_ck_bias(amd, shape):
    bias = CK.randn(*shape, dtype=FP16).requires_grad_()
    inputs = CK.inputs(2, 43, shape[-1], 3, 32, FP16)
    assert len(check(CK, *inputs, BANDS["causal"].add_bias(bias))) == 6
    assert len(check(CK, *inputs, bias)) == 6


def test_ck_packed(amd):
    mask = masks.BlockDiagonalMask.from_seqlens([30, 0, 9, 41]).make_local_attention(7)
    assert len(check(CK, *CK.inputs(1, 80, 80, 2, 16, FP16), mask)) == 5


@pytest.mark.parametrize("kind", ["padded", "padded causal", "gappy", "gappy causal"])
def test_ck_caches(amd, kind):
    check_with_nan_in_unseen_keys(CK, *CK.inputs(1, 9, 512, 2, 16, FP16), cache_masks([1, 5, 1, 2], 128, "cpu")[kind])


@pytest.mark.parametrize("kind", ["paged causal", "paged gappy"])
def test_ck_pages(amd, kind):
    (q, k, v), mask = CK.inputs(1, 9, 512, 2, 16, FP16), cache_masks([1, 5, 1, 2], 128, "cpu")[kind]
    exact = plain_attention(q.double(), k.double(), v.double(), dense_bias(mask, q, k))[0]
    out = fusedops.memory_efficient_attention_forward(q, k, v, mask, op=fusedops.fmha.ck.FwOp)
    assert_close_to_plain("out", out, exact, exact, 0)


@pytest.mark.parametrize("kind", ["dense", "packed"])
def test_ck_dropout(amd, kind):
    check_dropout_pattern(CK, kind)


def test_ck_serves_only_when_asked_for(amd):
    verdict = fusedops.explain(*CK.inputs(1, 8, 8, 1, 8, FP16))
    assert verdict.forward != "ck" and "ck: able, but not preferred" in str(verdict)


@pytest.mark.parametrize(
    "mask", [BANDS["causal"], BANDS["two-sided"], masks.BlockDiagonalCausalMask.from_seqlens([150, 50])]
)
def test_flash_package(card, monkeypatch, mask):
    card(Device("cuda", 0, "A100", 80, 108))
    q, k, v = FLASH.inputs(1, 200, 200, 4, 16, FP16, kv_heads=2)
    monkeypatch.setattr(packages, "optional", lambda name: "is not installed")
    assert "but flash-attn is not installed" in str(fusedops.explain(q, k, v, mask, softcap=2))
    monkeypatch.setattr(packages, "optional", lambda name: flash_package())
    assert len(check(FLASH, q, k, v, mask, softcap=2)) == 5


def flash4_package():
    def kernel(q, k, v, softmax_scale, window_size_left, window_size_right):
        window = (-1 if bound is None else bound for bound in (window_size_left, window_size_right))
        return Kernel(q, k, v, None, (*window, True), softmax_scale)

    def forward(q, k, v, *, return_lse, **options):
        out, lse = kernel(q, k, v, **options).forward()
        return out, lse if return_lse else None, None, None, None

    def backward(q, k, v, out, dout, lse, **options):
        return tuple(kernel(q, k, v, **options).backward(dout, out, lse)[:3])

    return types.SimpleNamespace(_flash_attn_fwd=forward, _flash_attn_bwd=backward)


@pytest.mark.parametrize("name", BANDS)
def test_flash4(card, monkeypatch, name):
    card(Device("cuda", 0, "B200", 100, 148))
    monkeypatch.setattr(packages, "optional", lambda name: flash4_package())
    target = Target("flash4", "cpu")
    inputs = target.inputs(2, 130, 150, 4, 20, FP16, kv_heads=2)
    assert len(check(target, *inputs, BANDS[name], lse_gradient=True)) == 5
    assert "flash4: able, but not preferred" in str(fusedops.explain(*inputs, BANDS[name]))
