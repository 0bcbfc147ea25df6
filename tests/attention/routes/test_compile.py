"""torch.compile, CUDA graphs, checkpointing, autocast, streams and threads."""

import contextlib
import threading

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops import memory_efficient_attention as attention
from fusedops._attention import routes
from fusedops._attention.routes import operators
from fusedops.fmha import attn_bias as masks
from fusedops.fmha._lowering import lower
from tests.support.attention import BF16, FP16, TARGETS, Target, every_target

every_gpu_target = pytest.mark.parametrize(
    "target", [pytest.param(*each.values, id=each.id, marks=[*each.marks, pytest.mark.gpu]) for each in TARGETS[1:]]
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def with_gradients(function, tensors, *arguments):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves, *arguments)
    return out.detach(), *torch.autograd.grad(out, leaves, torch.ones_like(out))


def assert_same(got, want):
    """Up to the order in which a backend adds its partial gradients."""
    torch.testing.assert_close(got, want, atol=2e-3, rtol=4e-3)


def some_mask(kind, device):
    table = torch.tensor([[2, 0], [1, 3]], dtype=torch.int32, device=device)
    return {
        "none": None,
        "causal": masks.LowerTriangularMask(),
        "window": masks.LocalAttentionFromBottomRightMask(5, 2),
        "bias": torch.randn(1, 2, 40, 40, device=device, dtype=FP16),
        "packed": masks.BlockDiagonalMask.from_seqlens([9, 31], device=device).make_local_attention(7),
        "padded": masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([15, 25], 20, [20, 13], device=device),
        "paged": masks.PagedBlockDiagonalPaddedKeysMask.from_seqlens([15, 25], [20, 13], table, 10, device=device),
    }[kind]


KINDS = ["none", "causal", "window", "bias", "packed", "padded", "paged"]


@pytest.mark.parametrize("kind", KINDS)
def test_full_graph(device, kind):
    tensors, mask = Target("", device).inputs(1, 40, 40, 2, 32, FP16), some_mask(kind, device)
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    assert_same(with_gradients(compiled, tensors, mask), with_gradients(attention, tensors, mask))


def test_inductor_with_masks_built_inside_and_merged_parts(device):
    def model(q, k, v):
        packed = attention(q * 2, k, v, masks.BlockDiagonalCausalMask.from_seqlens([10, 30], device=q.device))
        parts = [
            fusedops.memory_efficient_attention_partial(q, k[:, part], v[:, part])
            for part in (slice(15), slice(15, None))
        ]
        return (
            packed
            + attention(q, k, v, masks.LowerTriangularMask())
            + fusedops.merge_attentions(*zip(*parts, strict=True))[0]
        )

    tensors = Target("", device).inputs(1, 40, 40, 2, 32, torch.float32)
    assert_same(with_gradients(torch.compile(model, fullgraph=True), tensors), with_gradients(model, tensors))


def test_explicit_forward_and_backward_compile(device):
    def both(q, k, v):
        out, lse = fusedops.memory_efficient_attention_forward_requires_grad(q, k, v)
        return fusedops.memory_efficient_attention_forward(q, k, v), *fusedops.memory_efficient_attention_backward(
            q, out, lse, q, k, v
        )

    tensors = Target("", device).inputs(2, 40, 40, 2, 32, FP16)
    assert_same(torch.compile(both, fullgraph=True, backend="aot_eager")(*tensors), both(*tensors))


@pytest.mark.parametrize("totals_change", [False, True])
def test_new_packed_lengths_do_not_recompile(device, totals_change):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attention, fullgraph=True, backend=counter)
    for lengths in ([10, 30], [25, 15], [1, 0, 20, 19], [40], [8] * 5):
        lengths = [*lengths, len(lengths)] if totals_change else lengths
        tensors = Target("", device).inputs(1, sum(lengths), sum(lengths), 2, 32, FP16)
        mask = masks.BlockDiagonalCausalMask.from_seqlens(lengths, device=device)
        assert_same(with_gradients(compiled, tensors, mask), with_gradients(attention, tensors, mask))
    # PyTorch compiles once more when it first sees the inputs' own shape change.
    assert counter.frame_count == 1 + totals_change


def test_compiled_code_validates_and_follows_overrides():
    compiled, q = torch.compile(attention, fullgraph=True, backend="aot_eager"), torch.randn(1, 8, 1, 8)
    with pytest.raises(ValueError, match="describes 7 queries"):
        compiled(q, q, q, masks.BlockDiagonalMask.from_seqlens([3, 4], device="cpu"))
    compiled(q, q, q)
    with fusedops.backend("flash2"), pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        compiled(q, q, q)


@pytest.mark.parametrize("kind", ["none", "bias", "packed"])
def test_opcheck(device, kind):
    q, k, v = (x.requires_grad_() for x in Target("", device).inputs(1, 40, 40, 2, 32, FP16))
    call = lower(q, k, v, some_mask(kind, device))
    if kind == "bias":
        call.modifiers.bias.requires_grad_()
    arguments = operators.flatten(call, routes.make_options(call)._replace(traced=True))
    torch.library.opcheck(torch.ops.fusedops._attention_forward.default, (None, *arguments))


def test_fake_and_meta_tensors():
    for mode in (FakeTensorMode(), torch.device("meta")):
        with mode:
            q, v = torch.empty(2, 9, 4, 8), torch.empty(2, 9, 4, 24)
            out, lse = fusedops.memory_efficient_attention_partial(q, q, v, masks.LowerTriangularMask())
        assert out.shape == (2, 9, 4, 24) and lse.shape == (2, 4, 9)


@every_target
@pytest.mark.parametrize("how", ["eager", "reentrant", "compiled"])
def test_checkpointing_replays_the_dropout_pattern(target, how):
    q, k, _ = target.inputs(2, 64, 64, 2, 64, FP16)
    v = torch.eye(64, dtype=FP16, device=q.device)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()
    target.passes(q, k, v, p=0.5)
    if how == "compiled" and target.backend == "cutlass":
        pytest.skip("cutlass declines dropout in compiled code")

    def model(v):
        return checkpoint(lambda v: attention(q, k, v * 1, p=0.5) * 1, v, use_reentrant=how == "reentrant")

    with fusedops.backend(target.backend):
        out = (torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else model)(v)
        out.sum().backward()
    # With one-hot values the output is the kept weights, and dv sums them over the queries.
    torch.testing.assert_close(v.grad[..., 0].float(), out.float().sum(1).transpose(1, 2), atol=1e-2, rtol=1e-2)


def test_two_compiled_dropout_calls_differ(device):
    q = torch.randn(1, 32, 2, 32, device=device, dtype=FP16, requires_grad=True)
    twice = torch.compile(
        lambda q: (attention(q, q, q, p=0.5), attention(q, q, q, p=0.5)), fullgraph=True, backend="aot_eager"
    )
    assert not torch.equal(*twice(q))


def test_autocast(device):
    q, k, v = Target("", device).inputs(1, 20, 20, 2, 32, torch.float32)
    bias = torch.randn(20, 20, device=device)
    want = attention(q.to(BF16), k.to(BF16), v.half().to(BF16), bias.to(BF16))
    with torch.autocast(device, BF16):
        for function in (attention, torch.compile(attention, fullgraph=True, backend="aot_eager")):
            out = function(q.requires_grad_(), k, v.half(), bias)
            torch.testing.assert_close(out, want)
            assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32
        assert attention(q.double(), k.double(), v.double()).dtype == torch.float64


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), no_sync():
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results


@every_gpu_target
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_graph(target, kind):
    tensors, mask = target.inputs(1, 40, 40, 2, 32, FP16), some_mask(kind, "cuda")
    trains = target.passes(*tensors, mask)

    def step():
        return with_gradients(attention, tensors, mask) if trains else attention(*tensors, mask)

    with fusedops.backend(target.backend):
        graph, results = capture(step)
        tensors[0].normal_()
        graph.replay()
        assert_same(results, step())


@every_gpu_target
@pytest.mark.parametrize("longest", [100, 700])
def test_cuda_graph_sees_new_packed_lengths(target, longest):
    tensors = target.inputs(1, 2 * longest, 2 * longest, 2, 64, FP16)
    with no_sync():
        mask = masks.BlockDiagonalCausalMask.from_seqlens([longest, 10, longest - 10])
    target.passes(*tensors, mask)
    lengths = [30, longest, 17]
    with fusedops.backend(target.backend):
        graph, results = capture(lambda: with_gradients(attention, tensors, mask))
        graph.replay()
        mask.q_seqinfo.from_seqlens_inplace(lengths)
        graph.replay()
        want = with_gradients(
            attention, [x[:, : sum(lengths)] for x in tensors], masks.BlockDiagonalCausalMask.from_seqlens(lengths)
        )
    assert_same([x[:, : sum(lengths)] for x in results], list(want))
    assert not any(x[:, sum(lengths) :].any() for x in results)


@every_target
def test_cache_lengths_are_read_from_the_tensor(target):
    q, k, v = target.inputs(1, 2, 2 * 600, 4, 64, FP16)
    mask = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 1], 600, [3, 40], device=target.device)
    target.passes(q, k, v, mask)
    with fusedops.backend(target.backend):
        attention(q, k, v, mask)
        mask.k_seqinfo.seqlen += 500
        assert_same(
            attention(q, k, v, mask),
            attention(q, k, v, type(mask).from_seqlens([1, 1], 600, [503, 540], device=target.device)),
        )


@every_gpu_target
def test_cuda_graph_draws_dropout_anew(target):
    tensors = target.inputs(2, 128, 128, 2, 64, FP16)
    target.passes(*tensors, p=0.5)
    with fusedops.backend(target.backend):
        graph, results = capture(lambda: with_gradients(attention, tensors, None, 0.5))
    graph.replay()
    first = results[0].clone()
    graph.replay()
    assert not torch.equal(first, results[0])


@every_gpu_target
def test_threads_and_streams(target):
    sets, mask = [target.inputs(2, 900, 900, 8, 64, FP16) for _ in range(4)], masks.LowerTriangularMask()
    target.passes(*sets[0], mask)
    results = {}

    def work(i):
        with torch.cuda.stream(torch.cuda.Stream()), fusedops.backend(target.backend):
            torch.cuda._sleep(2_000_000)  # a launch on the wrong stream would overtake the copies
            results[i] = [attention(*(x.clone() for x in sets[i]), mask) for _ in range(10)]

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    torch.cuda.synchronize()
    with fusedops.backend(target.backend):
        for i, tensors in enumerate(sets):
            assert all(torch.equal(out, attention(*tensors, mask)) for out in results[i])
