"""What only our Hopper kernels promise, on the GPU."""

import subprocess
import sys

import pytest
import torch

import fusedops
from fusedops import memory_efficient_attention as attention
from fusedops._attention.backends.hopper.forward import tiles
from fusedops._runtime import compiler, dispatch, launch
from fusedops._runtime.plan_cache import forget_plans
from fusedops.fmha import attn_bias as masks
from tests.support.attention import BF16, FP16, HOPPER, Target, check
from tests.support.variants import SPLIT_BY_CHOICE

pytestmark = pytest.mark.hopper

CAUSAL = masks.LowerTriangularMask()


def step(tensors, d_out, mask):
    leaves = [x.detach().requires_grad_() for x in tensors]
    with fusedops.backend("hopper"):
        out = attention(*leaves, mask)
    return out.detach(), *torch.autograd.grad(out, leaves, d_out)


@pytest.mark.parametrize(
    ("dim", "chosen"),
    [(dim, each) for dim in (32, 64, 88, 128, 160, 192, 256) for each in tiles.forward_candidates(dim, dim)],
    ids=str,
)
def test_every_forward_tile_on_every_kind_of_job(force_tiles, dim, chosen):
    force_tiles(chosen)
    lengths = [700, 37, 0, 197, 64, 513, 1] * 3
    for mask in (None, CAUSAL, masks.LocalAttentionFromBottomRightMask(300, 20)):
        q, k, v = HOPPER.inputs(5, 900, 777, 16, dim, FP16)
        k[:, 400:] *= 1 + 40 * (torch.arange(16, device="cuda") % 4 == 0)[:, None]
        check(HOPPER, q, k, v, mask, backward=False)
    check(
        HOPPER,
        *HOPPER.inputs(1, sum(lengths), sum(lengths), 6, dim, FP16),
        masks.BlockDiagonalCausalMask.from_seqlens(lengths),
        backward=False,
    )


@pytest.mark.parametrize(
    "shape",
    [
        (40, 197, 16, 64),
        (300, 50, 8, 128),
        (30, 380, 16, 128),
        (6, 1100, 16, 48),
        (4, 1100, 16, 112),
        (4, 700, 16, 160),
    ],
    ids=str,
)
@pytest.mark.parametrize("mask", [None, CAUSAL], ids=["full", "causal"])
@pytest.mark.large
def test_many_jobs_for_each_block(shape, mask):
    batch, length, heads, dim = shape
    check(HOPPER, *HOPPER.inputs(batch, length, length, heads, dim), mask)


@pytest.mark.parametrize("dim, value_dim", [(192, 128), (136, 184), (192, 192)])
@pytest.mark.parametrize("kv_heads", [1, 8])
@pytest.mark.parametrize(
    "mask",
    [
        None,
        masks.LocalAttentionFromBottomRightMask(300, 100),
        masks.BlockDiagonalCausalMask.from_seqlens([1000, 0, 1, 1499]),
    ],
    ids=["full", "window", "packed"],
)
def test_the_wide_backward(dim, value_dim, kv_heads, mask):
    check(HOPPER, *HOPPER.inputs(1, 2500, 2500, 8, dim, kv_heads=kv_heads, value_dim=value_dim), mask)


@pytest.mark.parametrize("longest", [8, 300])
def test_tens_of_thousands_of_sequences(longest):
    lengths = torch.randint(9, (70000,)).tolist()
    lengths[12345] = longest
    tensors, d_out = (
        HOPPER.inputs(1, sum(lengths), sum(lengths), 2, 64, FP16),
        HOPPER.randn(1, sum(lengths), 2, 64, dtype=FP16),
    )
    got = step(tensors, d_out, masks.BlockDiagonalCausalMask.from_seqlens(lengths))
    for part in (slice(0, 200), slice(12300, 12400), slice(69800, 70000)):
        rows = slice(sum(lengths[: part.start]), sum(lengths[: part.stop]))
        mask = masks.BlockDiagonalCausalMask.from_seqlens(lengths[part])
        out, _, *grads = check(HOPPER, *(x[:, rows] for x in tensors), mask, d_out=d_out[:, rows])
        torch.testing.assert_close([x[:, rows] for x in got], [out, *grads], atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("length", [128, 512])
@pytest.mark.large
def test_offsets_past_two_to_the_31(length):
    """Tens of gigabytes; the last batch entry lies past 2^31 elements in q, out, dq and the sums."""
    q = torch.empty(410, 10496, 4, 128, dtype=BF16, device="cuda").normal_()
    k, v = (HOPPER.randn(410, length, 4, 128) for _ in "kv")
    assert q[:-1].numel() > 2**31
    got = [x[-1:].clone() for x in step((q, k, v), q, None)]
    out, _, *grads = check(HOPPER, q[-1:], k[-1:], v[-1:], d_out=q[-1:])
    for part, want in zip(got, (out, *grads), strict=True):
        assert (part - want).float().norm() < 0.01 * want.float().norm()


@pytest.mark.parametrize(
    ("shape", "kv_heads", "mask"),
    [
        ((2, 1500, 8, 128), 8, CAUSAL),
        ((2, 2048, 32, 128), 16, CAUSAL),
        ((3, 2048, 16, 128), 16, CAUSAL),
        ((2, 1500, 8, 64), 8, None),
        ((1, 2000, 8, 64), 1, CAUSAL),
        ((1, 2000, 4, 64), 4, masks.LocalAttentionFromBottomRightMask(300, 100)),
        ((20, 197, 8, 64), 8, None),
        ((1, 2048, 2, 128), 2, CAUSAL),
        ((1, 250, 32, 64), 1, None),
        ((1, 3000, 8, 64), 1, [2900, 0, 100]),
        ((1, 900, 4, 256), 1, CAUSAL),
        ((1, 900, 4, 160), 1, CAUSAL),
        ((1, 3000, 8, 64), 4, [1000, 1, 0, 1700, 299]),
        *SPLIT_BY_CHOICE,
    ],
    ids=lambda value: type(value).__name__ if not isinstance(value, (tuple, int)) else str(value),
)
@pytest.mark.large
def test_deterministic_mode_repeats_bit_for_bit(shape, kv_heads, mask, deterministic):
    batch, length, heads, dim = shape
    mask = masks.BlockDiagonalCausalMask.from_seqlens(mask) if isinstance(mask, list) else mask
    tensors, d_out = HOPPER.inputs(batch, length, length, heads, dim, kv_heads=kv_heads), HOPPER.randn(*shape)
    out, _, *grads = check(HOPPER, *tensors, mask, d_out=d_out)
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(200):
        differences += sum((x != y).sum() for x, y in zip(step(tensors, d_out, mask), (out, *grads), strict=True))
    assert differences == 0


@pytest.mark.parametrize("length", [100, 600])
@pytest.mark.parametrize("heads", [(4, 4, 4), (4, 2, 2)], ids=str)
def test_views_of_one_tensor_get_one_gradient_buffer(length, heads):
    q, k, v = HOPPER.randn(2, length, sum(heads), 64).split(heads, 2)
    _, _, dq, dk, dv = check(HOPPER, q, k, v, CAUSAL)
    assert [(x.stride(), x.data_ptr() - dq.data_ptr()) for x in (dq, dk, dv)] == [
        (x.stride(), x.data_ptr() - q.data_ptr()) for x in (q, k, v)
    ]


@pytest.mark.parametrize("length", [200, 2048])
def test_extra_memory(length):
    tensors, d_out = HOPPER.inputs(32, length, length, 16, 128, kv_heads=8), HOPPER.randn(32, length, 16, 128)
    step(tensors, d_out, CAUSAL)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = step(tensors, d_out, CAUSAL)
    extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - sum(x.nbytes for x in results)
    statistics = 3 * 4 * d_out.numel() // 128 + 1024
    # The short form keeps one job's dQ for each block, in 17 bits an element: two heads of four tiles of 64 rows.
    waiting = torch.cuda.get_device_properties().multi_processor_count * 2 * 256 * 128 * 17 // 8
    # The long form keeps dQ's sums and a list of finished blocks. For each row it has four words of LSE and delta,
    # and one that says how far its sums are.
    rows = d_out.numel() // 128
    sums = 4 * d_out.numel() + 5 * 4 * rows + 16 * (rows // 64 + 32 * 16 + 1)  # with a spare entry for each head
    assert extra <= statistics + (sums if length > 256 else waiting)


@pytest.mark.parametrize("dim", [40, 64, 128])
@pytest.mark.parametrize("mask", [None, CAUSAL])
def test_backward_passes_on_two_streams_round_only_finished_sums(dim, mask):
    """A share of dQ that came after the rounding would be missing from its rows, and be far more than a last digit."""
    *tensors, d_out = torch.randn(4, 8, 1500, 16, dim, dtype=FP16, device="cuda")
    with fusedops.backend("triton"):
        q = tensors[0].detach().requires_grad_()
        (expected,) = torch.autograd.grad(attention(q, *tensors[1:], mask), q, d_out)
    torch.cuda.synchronize()
    streams, errors = (torch.cuda.Stream(), torch.cuda.Stream()), []
    for turn in range(12):
        with torch.cuda.stream(streams[turn % 2]):
            dq = step([x * 1 for x in tensors], d_out * 2**turn / 64, mask)[1].float() / 2**turn * 64
            errors.append(((dq - expected).norm(dim=-1) / (expected.float().norm(dim=-1) + 0.05)).max())
    torch.cuda.synchronize()
    assert max(errors) < 0.03


def test_short_backward_is_one_launch(monkeypatch):
    leaves = [x.requires_grad_() for x in HOPPER.inputs(32, 197, 197, 8, 64)]
    with fusedops.backend("hopper"):
        out, launched = attention(*leaves), []
    original = launch.Launch._launch
    monkeypatch.setattr(
        launch.Launch, "_launch", lambda self, *rest: (launched.append(self._kernel.name), original(self, *rest))
    )
    torch.autograd.grad(out, leaves, out.detach())
    assert launched == ["fusedops_fmha_backward"]


def test_another_backend_serves_if_the_compiler_is_missing(monkeypatch):
    def missing(*_):
        raise dispatch.KernelUnavailable("NVRTC could not be loaded")

    monkeypatch.setattr(compiler, "cached_cubin", missing)
    monkeypatch.setattr(launch, "load", launch.LoadedKernel)
    monkeypatch.setattr(dispatch, "_warned", set())
    forget_plans()
    tensors = HOPPER.inputs(2, 300, 300, 2, 64)
    with fusedops.backend("hopper", "flash2"), pytest.warns(RuntimeWarning, match="NVRTC could not be loaded"):
        out = attention(*tensors)
    torch.testing.assert_close(out, check(Target("torch", "cuda"), *tensors)[0], atol=1e-2, rtol=1e-2)
    forget_plans()


IN_A_GREEN_CONTEXT = """
import torch, fusedops
from torch.cuda.green_contexts import GreenContext

def run():
    with fusedops.backend("hopper"):
        out = fusedops.memory_efficient_attention(q, q, q, fusedops.LowerTriangularMask())
    return out, torch.autograd.grad(out.sum(), q)[0]

torch.autograd.set_multithreading_enabled(False)  # autograd's own thread would stay in the primary context
q = torch.randn(2, 2000, 8, 64, device="cuda").half().requires_grad_()
expected = run()
torch.cuda.synchronize()
context = GreenContext.create(num_sms=16, device_id=0)
context.set_context()
got = run()
torch.cuda.synchronize()
context.pop_context()
torch.testing.assert_close(got, expected, atol=1e-2, rtol=1e-2)
"""


def test_a_green_context():
    subprocess.run([sys.executable, "-c", IN_A_GREEN_CONTEXT], check=True, timeout=100)
