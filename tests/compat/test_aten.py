"""PyTorch's operators with fusedops behind them. Without a GPU, they are registered for the CPU instead."""

import contextlib
import functools
import gc

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import (
    SDPBackend,
    activate_flash_attention_impl,
    current_flash_attention_impl,
    restore_flash_attention_impl,
    sdpa_kernel,
)
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusedops
from fusedops._attention import routes
from fusedops._attention.routes import inquiries
from fusedops._runtime import pytorch_kernels
from fusedops.compat import _aten
from fusedops.compat._aten import calls, flash, sdpa

aten = torch.ops.aten
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
TOLERANCE = {"atol": 0.04, "rtol": 0.03} if ON_GPU else {"atol": 1e-5, "rtol": 1e-4}
pytestmark = [pytest.mark.hopper] if ON_GPU else []
OPERATORS = {
    "cudnn": lambda q, k, v, bias, *rest: aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, *rest),
    "flash": lambda q, k, v, bias, *rest: aten._scaled_dot_product_flash_attention(q, k, v, *rest),
    "efficient": lambda q, k, v, bias, *rest: aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, *rest),
}
BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class PytorchsKernel(Exception):
    """On a CPU, this stands for the original kernel."""


@pytest.fixture
def passes(monkeypatch):
    """Activates fusedops for calls of any size, and lists the passes that reach it."""
    seen = []
    for name, direction in (("attend", "forward"), ("forward_alone", "forward"), ("backward_alone", "backward")):
        real = getattr(routes, name)
        monkeypatch.setattr(routes, name, lambda *a, real=real, direction=direction: seen.append(direction) or real(*a))
    monkeypatch.setattr(calls, "_LEAST_WORK", 1)
    originals = torch.library.Library("aten", "IMPL")
    if not ON_GPU:
        monkeypatch.setattr(_aten, "_DISPATCH_KEY", "CPU")
        monkeypatch.setattr(inquiries, "has_own_kernels", lambda *_: True)
        monkeypatch.setattr(_aten, "Library", OverridingLibrary)
        for name in (*sdpa.forward_operators(None), *sdpa.BACKWARD, *flash.FORWARD, *flash.BACKWARD):
            if hasattr(aten, name.partition(".")[0]):
                originals.impl(name, original_kernel, "CPU")
    activate_flash_attention_impl("fusedops")
    yield seen
    restore_flash_attention_impl(_raise_warn=False)
    gc.collect()
    originals._destroy()


class OverridingLibrary(torch.library.Library):
    """The stand-ins for PyTorch's kernels are in Python too."""

    def impl(self, *arguments, **options):
        super().impl(*arguments, **options, allow_override=True)


def original_kernel(*_, **__):
    raise PytorchsKernel


def inputs(q_len=70, kv_len=70, kv_heads=4, heads_first=False):
    shapes = ((q_len, 4), (kv_len, kv_heads), (kv_len, kv_heads))
    tensors = (torch.randn(2, n, heads, 64, device=DEVICE, dtype=DTYPE).transpose(1, 2) for n, heads in shapes)
    return [(x.contiguous() if heads_first else x).requires_grad_() for x in tensors]


def with_gradients(out, leaves):
    d_out = torch.linspace(-1, 1, out.numel(), device=DEVICE).view(out.shape).cos()
    return [x.float() for x in (out, *torch.autograd.grad(out, leaves, d_out.to(out.dtype)))]


def plainly(q, k, v, mask=None, **options):
    with sdpa_kernel(SDPBackend.MATH):
        mask = mask.float() if mask is not None and mask.is_floating_point() else mask
        return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, enable_gqa=True, **options)


def metadata(results):
    return [(x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x for x in results]


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("lengths", [(70, 70), (33, 90), (1, 50)], ids=str)
@pytest.mark.parametrize("name, kv_heads", [("cudnn", 4), ("cudnn", 2), ("flash", 4), ("flash", 1), ("efficient", 4)])
def test_each_operator_is_right_and_keeps_the_promises_of_its_fake_kernel(passes, name, kv_heads, lengths, heads_first):
    leaves = inputs(*lengths, kv_heads, heads_first)
    results = OPERATORS[name](*leaves, None, 0.0, True)
    grads = torch.autograd.grad(results[0], leaves, results[0].detach(), retain_graph=True)
    visible = torch.ones(lengths, dtype=torch.bool, device=DEVICE).tril((name == "flash") * (lengths[1] - lengths[0]))
    wanted = with_gradients(plainly(*leaves, visible), leaves)
    torch.testing.assert_close(with_gradients(results[0], leaves), wanted, **TOLERANCE)
    assert passes == ["forward", "backward", "backward"]

    fakes = [torch.empty_like(x, device="meta").requires_grad_() for x in leaves]
    promised = OPERATORS[name](*fakes, None, 0.0, True)
    assert metadata(results[1:]) == metadata(promised[1:])
    promised_grads = torch.autograd.grad(promised[0], fakes, promised[0].detach())
    for own, fake in zip((results[0], *grads), (promised[0], *promised_grads), strict=True):
        assert all(a == b or size == 1 for a, b, size in zip(own.stride(), fake.stride(), fake.shape, strict=True))


@pytest.mark.parametrize("name", ["cudnn", "efficient"])
def test_a_bias_with_a_hidden_row(passes, name):
    leaves, bias = inputs(33, 72), torch.randn(2, 1, 33, 72, device=DEVICE, dtype=DTYPE)
    bias[0, 0, 5] = bias[1, :, :, 60:] = -torch.inf
    leaves += [bias.requires_grad_()] if name == "efficient" else []
    out, lse, *_ = OPERATORS[name](*leaves[:3], bias.expand(2, 4, 33, 72))
    wanted = with_gradients(plainly(*leaves[:3], bias), leaves)
    torch.testing.assert_close(with_gradients(out, leaves), wanted, **TOLERANCE)
    assert not lse.isneginf().any()


@pytest.mark.parametrize("restored", [False, True])
@pytest.mark.parametrize("name", OPERATORS)
def test_the_backward_pass_repeats_the_dropout_pattern(passes, name, restored):
    q, k, _ = inputs(64, 64)
    v = torch.eye(64, device=DEVICE, dtype=DTYPE).repeat(2, 4, 1, 1).requires_grad_()
    with fusedops.backend("torch"):
        weights = OPERATORS[name](q, k, v, None, 0.5)[0]
    if restored:
        restore_flash_attention_impl()
    (dv,) = torch.autograd.grad(weights, v, v.detach())
    assert 0.45 < (weights == 0).float().mean() < 0.55
    torch.testing.assert_close(dv, weights.mT, **TOLERANCE)
    assert ((dv == 0) == (weights.mT == 0)).all()


@pytest.mark.skipif(ON_GPU, reason="a device assertion would end the process")
def test_pytorchs_dropout_pattern_is_not_taken_for_ours(passes):
    q, k, v = inputs()
    out, lse, *_ = OPERATORS["cudnn"](q, k, v, None, 0.5)
    seed, offset = torch.tensor(1234), torch.tensor(8)
    with pytest.raises(RuntimeError, match="activated between the two passes"):
        aten._scaled_dot_product_cudnn_attention_backward(
            out, q, k, v, out, lse, seed, offset, None, None, None, 70, 70, 0.5, False
        )


def reaches_pytorch():
    return contextlib.nullcontext() if ON_GPU else pytest.raises(PytorchsKernel)


@pytest.mark.parametrize("name", OPERATORS)
def test_small_calls_borrowed_kernels_and_calls_after_restoring_are_pytorchs(monkeypatch, passes, name):
    attend = functools.partial(OPERATORS[name], *inputs(), None)
    with reaches_pytorch():
        pytorch_kernels.unreplaced(attend)()
    with monkeypatch.context() as patch, reaches_pytorch():
        patch.setattr(calls, "_LEAST_WORK", 1 << 30)
        attend()[0].sum().backward()
    assert current_flash_attention_impl() == "fusedops" and pytorch_kernels.foreign_replacement() is None
    restore_flash_attention_impl()
    with reaches_pytorch():
        attend()[0].sum().backward()
    assert not passes and not _aten._backward_libraries


def test_only_large_calls_on_hopper_are_ours(monkeypatch):
    def is_ours(batch, heads, length, dim, dtype=torch.bfloat16):
        return calls.is_ours(torch.empty(dim, dtype=dtype, device="meta"), heads, batch, batch * length, length)

    assert not is_ours(8, 16, 2048, 64)
    monkeypatch.setattr(inquiries, "is_available", lambda *_: True)
    assert is_ours(8, 16, 2048, 64) and is_ours(256, 12, 197, 64)
    assert not (is_ours(1, 12, 197, 64) or is_ours(8, 1, 4096, 1024) or is_ours(8, 16, 2048, 64, torch.float64))
    with fusedops.backend("torch"):
        assert is_ours(1, 1, 4, 8)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (9, 0)], ids=str)
def test_varlen_attention(passes, window, compiled):
    lengths, offsets = [40, 1, 159], torch.tensor([0, 40, 41, 200], dtype=torch.int32, device=DEVICE)
    leaves = [torch.randn(200, 4, 64, device=DEVICE, dtype=DTYPE, requires_grad=True) for _ in "qkv"]
    torch.compiler.reset()
    attend = torch.compile(varlen_attn, backend="inductor" if ON_GPU else "aot_eager") if compiled else varlen_attn
    out, lse = attend(*leaves, offsets, offsets, 159, 159, window_size=window, return_aux=AuxRequest(lse=True))
    left, right = (200 if side < 0 else side for side in window)
    visible = torch.block_diag(*(torch.ones(n, n).triu(-left).tril(right) for n in lengths)).bool().to(DEVICE)
    q, k, v = (x.transpose(0, 1) for x in leaves)
    wanted = with_gradients(plainly(q, k, v, visible).transpose(0, 1), leaves)
    torch.testing.assert_close(with_gradients(out, leaves), wanted, **TOLERANCE)
    scores = (q.float() @ k.float().mT / 8).masked_fill(~visible, -torch.inf)
    torch.testing.assert_close(lse, scores.logsumexp(2), **TOLERANCE)
    assert passes == ["forward", "backward"]


def test_varlen_attention_on_small_pages(passes):
    varlen_attn_out = getattr(torch.nn.attention.varlen, "varlen_attn_out", None)
    if varlen_attn_out is None:
        pytest.skip("this release of PyTorch has no pages in varlen_attn")
    q, (k, v) = torch.randn(3, 4, 64).to(DEVICE, DTYPE), torch.randn(2, 3, 16, 4, 64).to(DEVICE, DTYPE)
    offsets, used, table = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([0, 3], [20], [[2, 0]]))
    varlen_attn_out(out := torch.empty_like(q), q, k, v, offsets, None, 3, 20, seqused_k=used, block_table=table)
    keys, values = (x[[2, 0]].flatten(0, 1)[:20].transpose(0, 1) for x in (k, v))
    torch.testing.assert_close(out.float(), plainly(q.transpose(0, 1), keys, values).transpose(0, 1), **TOLERANCE)


def test_fp8_attention(passes):
    q, k, v = (x.detach().to(torch.float8_e4m3fn) for x in inputs(128, 128))
    scales = torch.rand(3, 2, 4, device=DEVICE) + 0.5
    out = aten._scaled_dot_product_flash_attention.quantized(q, k, v, *scales, 0.0, True)[0]
    real = (x.float() * scale[..., None, None] for x, scale in zip((q, k, v), scales, strict=True))
    torch.testing.assert_close(out.float(), plainly(*real, is_causal=True), atol=0.04, rtol=0.03)


@pytest.mark.parametrize("kept", [True, False])
def test_a_policy_for_pytorchs_operator_saves_our_forward_pass(passes, kept):
    policy = [aten._scaled_dot_product_cudnn_attention.default] * kept
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    out = checkpoint(
        lambda *x: OPERATORS["cudnn"](*x, None)[0].sin(), *inputs(), use_reentrant=False, context_fn=contexts
    )
    out.sum().backward()
    assert passes.count("forward") == 2 - kept


@pytest.mark.hopper
@pytest.mark.parametrize("how", ["eager", "compiled", "graphed", "mixed"])
@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_through_the_function(passes, backend, how):
    """In a mixed call, each pass once meets PyTorch's other one."""
    leaves = inputs(200, 200, heads_first=how == "compiled")
    mask = None if backend == SDPBackend.FLASH_ATTENTION else torch.rand(2, 1, 200, 200, device=DEVICE) > 0.3
    torch.compiler.reset()
    attend = functools.partial(F.scaled_dot_product_attention, attn_mask=mask)
    if how in ("compiled", "graphed"):
        attend = torch.compile(attend, mode="reduce-overhead" if how == "graphed" else None)
    wanted = with_gradients(plainly(*leaves, mask), leaves)
    for turn in range(3 if how == "graphed" else 2):
        with sdpa_kernel(backend):
            out = attend(*leaves)
        if how == "mixed":
            activate_flash_attention_impl("fusedops") if turn else restore_flash_attention_impl()
        torch.testing.assert_close(with_gradients(out, leaves), wanted, **TOLERANCE)
    assert passes[:2] == ["forward", "backward"] and (how != "mixed" or len(passes) == 2)


@pytest.mark.hopper
def test_a_causal_bias_and_jagged_tensors(passes):
    q, k, v = inputs(33, 90)
    visible = torch.ones(33, 90, dtype=torch.bool, device=DEVICE).tril(57)
    out = F.scaled_dot_product_attention(q, k, v, causal_lower_right(33, 90))
    torch.testing.assert_close(out.float(), plainly(q, k, v, visible), **TOLERANCE)
    parts = [torch.randn(n, 4, 64, device=DEVICE, dtype=DTYPE, requires_grad=True) for n in (30, 77)]
    x = torch.nested.as_nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    out, alone = F.scaled_dot_product_attention(x, x, x).unbind()[1], parts[1].transpose(0, 1)
    wanted = with_gradients(plainly(alone, alone, alone), parts[1:])
    torch.testing.assert_close(with_gradients(out, parts[1:]), wanted, **TOLERANCE)
    assert passes == ["forward", "forward", "backward"]


@pytest.mark.hopper
@pytest.mark.parametrize("backend", ["cudnn", "flash2", "cutlass"])
def test_a_borrowed_backend_does_not_come_back_to_us(passes, backend):
    leaves = inputs()
    with fusedops.backend(backend):
        got = with_gradients(F.scaled_dot_product_attention(*leaves), leaves)
    torch.testing.assert_close(got, with_gradients(plainly(*leaves), leaves), **TOLERANCE)
    assert passes == ["forward", "backward"]
