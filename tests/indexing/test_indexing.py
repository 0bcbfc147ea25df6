"""Both operators on both backends. Without a GPU, the Triton kernels run in its interpreter."""

import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fusedops
from fusedops import index_select_cat, scaled_index_add
from fusedops._runtime.plan_cache import PlanCache
from fusedops.indexing import _calls, _plans

FP16, FP32, FP64 = torch.float16, torch.float32, torch.float64


def randn(place, dtype, *shape, strided=False):
    if strided:
        return (
            torch.randn([2 * size for size in shape[::-1]], device=place)
            .to(dtype)[(slice(None, None, 2),) * len(shape)]
            .permute(*range(len(shape))[::-1])
        )
    return torch.randn(shape, device=place).to(dtype)


def some_index(place, rows, count, repeats, dtype=torch.int64):
    index = torch.randint(rows, (count,)) if repeats else torch.randperm(rows)[:count]
    return index.to(place, dtype).repeat_interleave(2)[::2]


def assert_rounded_once(got, exact):
    """Within half a unit of the last place, plus the float32 arithmetic before the rounding."""
    slack = 64 * torch.finfo(FP32).eps * max(exact.abs().max().item(), 1) if exact.numel() else 0
    torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(got.dtype).eps / 2, atol=slack)


def check_add(index, x, source, scaling, grad):
    def run(add, cast):
        leaves = [cast(t).detach().requires_grad_() for t in (x, source, scaling) if t is not None]
        out = add(leaves[0].clone(), *leaves[1:])
        return out.detach(), *torch.autograd.grad(out, leaves, cast(grad))

    got = run(lambda x, source, scaling=None: scaled_index_add(x, index, source, scaling, 0.3), lambda t: t)
    exact = run(lambda x, source, scaling=1: x.index_add(0, index, source * scaling, alpha=0.3), torch.Tensor.double)
    for result, want, like in zip(got, exact, (x, x, source, scaling), strict=False):
        assert result.dtype == like.dtype
        assert_rounded_once(result, want)
    assert scaled_index_add(x, index, source, scaling, 0.3) is x and torch.equal(x, got[0])


def check_select(sources, indices):
    leaves, wide = ([cast(x).detach().requires_grad_() for x in sources] for cast in (lambda x: x, torch.Tensor.double))
    out, exact = (
        index_select_cat(leaves, indices),
        torch.cat([x[index].flatten() for x, index in zip(wide, indices, strict=True)]),
    )
    assert torch.equal(out, exact.to(sources[0].dtype))
    grad = randn(out.device, out.dtype, len(out), strided=True)
    for got, want in zip(
        torch.autograd.grad(out, leaves, grad), torch.autograd.grad(exact, wide, grad.double()), strict=True
    ):
        assert_rounded_once(got.to(out.dtype), want)


@pytest.mark.parametrize("width", [1, 24, 600])
@pytest.mark.parametrize("dtypes", [(FP16, FP16, FP16), (FP16, FP16, FP32), (FP32, FP16, None), (FP32, FP32, FP32)])
@settings(max_examples=3, suppress_health_check=list(HealthCheck))
@given(
    rows=st.integers(1, 9),
    count=st.integers(0, 12),
    height=st.integers(1, 5),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_shape_stride_and_dtype(place, rows, count, height, width, dtypes, flags):
    index = some_index(place, rows, count, flags[0], torch.int32 if flags[1] else torch.int64)
    x, grad = (randn(place, dtypes[0], rows, height, width, strided=flag) for flag in flags[1:])
    source = randn(place, dtypes[1], len(index), height, width, strided=flags[2])
    check_add(index, x, source, dtypes[2] and randn(place, dtypes[2], width, strided=flags[1]), grad)
    check_select([x[:, 0], randn(place, FP32, 7, 33)], [index, some_index(place, 7, 7, False)])


@pytest.mark.parametrize("repeats", [False, True])
def test_long_indices(place, repeats):
    index = some_index(place, 700, 600, repeats)
    x, source, grad = (randn(place, FP16, rows, 1, 8) for rows in (700, 600, 700))
    check_add(index, x, source, randn(place, FP32, 8), grad)
    check_select([x[:, 0], source[:, 0, :3]], [index, index[:0]])


@pytest.mark.parametrize("rows, height, width", [(700, 1, 8), (5, 3, 50), (40, 1, 300)])
@pytest.mark.parametrize("spread", ["unique", "uniform", "skewed"])
def test_the_longest_indices(place, monkeypatch, rows, height, width, spread):
    """The sources are whole numbers, whose sums do not depend on the order."""
    monkeypatch.setattr("fusedops.indexing._backends.triton._MOST_SEARCHED", 3)
    monkeypatch.setattr(_plans, "_plans", PlanCache())
    index = some_index(place, rows, 150, spread != "unique", torch.int32)
    index = index.where(index % 4 == 0, 1) if spread == "skewed" else index
    x, grad = (randn(place, FP16, rows, height, width, strided=flag) for flag in (True, False))
    source = randn(place, FP16, len(index), height, width).mul(4).round()
    check_add(index, x, source, randn(place, FP32, width), grad)
    check_select([x[:, 0], source[:, 0, :3]], [index, index[:0]])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [7, 30_000])
def test_a_long_index_repeats_bit_for_bit_in_deterministic_mode(deterministic, rows):
    index, source = some_index("cuda", rows, 20_000, True), randn("cuda", FP32, 20_000, 1, 24)
    first, second = (scaled_index_add(source.new_zeros(rows, 1, 24), index, source) for _ in range(2))
    assert torch.equal(first, second)
    assert_rounded_once(first, torch.zeros_like(first, dtype=FP64).index_add_(0, index, source.double()))


@pytest.mark.gpu
@pytest.mark.parametrize("rows, width", [(1_000_000, 64), (300_000, 8), (50_000, 200)])
def test_a_million_indices_with_stale_memory(rows, width):
    index = torch.randint(rows, (1_000_000,), device="cuda")
    source = torch.randint(-8, 8, (len(index), 1, width), device="cuda").float()
    want = source.new_zeros(rows, 1, width).index_add_(0, index, source)
    for _ in range(5):
        x = torch.zeros_like(want)
        torch.full_like(want, torch.nan)  # the allocator hands this block on, for the sums
        assert torch.equal(scaled_index_add(x, index, source), want)


@pytest.mark.gpu
def test_new_lengths_compile_nothing(monkeypatch):
    triton = pytest.importorskip("triton")

    def step(length):
        sources = [randn("cuda", FP16, length + more, 64).requires_grad_() for more in (0, 7)]
        index_select_cat(
            sources, [some_index("cuda", length, length - fewer, True) for fewer in (0, 9)]
        ).sum().backward()

    step(301)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **what: compiled.append(what["repr"]))
    for length in (320, 329, 512, 1017):
        step(length)
    assert not compiled


def test_a_plan_serves_only_its_own_form(place):
    """The same shapes, first aligned and then not; each twice, since a second call takes a shorter path."""
    index, memory = some_index(place, 4, 3, True), randn(place, FP16, 2, 520)
    for offset in (0, 0, 1, 1):
        x, source = (memory[i, offset : offset + rows * 128].view(rows, 2, 64) for i, rows in enumerate((4, 3)))
        want = x.double().index_add(0, index, source.double(), alpha=offset + 0.5)
        assert_rounded_once(scaled_index_add(x, index, source.clone() if offset else source, alpha=offset + 0.5), want)
        assert torch.equal(index_select_cat([x[:, 1]], [index]), x[index, 1].flatten())


def test_explain(device):
    explanation = fusedops.indexing.explain(torch.ones(1, device=device))
    assert explanation.backend == ("triton" if device == "cuda" else "torch")
    assert f"{explanation.backend}: chosen" in repr(explanation)


def test_gradcheck(place):
    index = torch.tensor([2, 0, 2], device=place)
    x, source, scaling = (randn(place, FP64, *shape).requires_grad_() for shape in ((3, 1, 2), (3, 1, 2), (2,)))
    assert torch.autograd.gradcheck(
        lambda x, *rest: scaled_index_add(x.clone(), index, *rest, 0.3), (x, source, scaling)
    )
    assert torch.autograd.gradcheck(lambda x: index_select_cat([x[:, 0]], [index]), (x,))


def test_a_source_that_is_part_of_the_input(place):
    x = randn(place, FP32, 4, 2, 3)
    index = torch.tensor([1, 2, 3], device=place)
    want = x.index_add(0, index, x[:3])
    torch.testing.assert_close(scaled_index_add(x, index, x[:3]), want)


def test_deterministic_mode_and_expanded_gradients(place, deterministic):
    x, index = randn(place, FP32, 3, 2, 4).requires_grad_(), torch.tensor([0, 0], device=place)
    total = scaled_index_add(x.clone(), index, x[1:]).sum() + index_select_cat([x[:, 0]], [index]).sum()
    assert torch.autograd.grad(total, x)[0][..., 0].tolist() == [[3, 1], [2, 2], [2, 2]]


def test_full_graph_and_opcheck(place):
    def model(x, source, scaling, index):
        return index_select_cat([scaled_index_add(x * 2, index, source, scaling).flatten(1)], [index])

    torch._dynamo.reset()
    index = torch.tensor([3, 1, 3], device=place)
    leaves = [randn(place, FP32, *shape).requires_grad_() for shape in ((4, 2, 8), (3, 2, 8), (8,))]
    outs = [function(*leaves, index) for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*((out, torch.autograd.grad(out.square().sum(), leaves)) for out in outs))
    torch.library.opcheck(_calls.added_op, (leaves[0], index, *leaves[1:], 0.5, "torch"))
    torch.library.opcheck(_calls.select_op, ([leaves[0].detach()[0].requires_grad_()], [index % 2], "torch"))


def test_cuda_graph(place):
    if place != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    x, source, index = (
        torch.zeros(900, 1, 8, device=place),
        randn(place, FP32, 600, 1, 8),
        some_index(place, 900, 600, True),
    )
    scaled_index_add(x, index, source)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        scaled_index_add(x, index, source)
    want = x.index_add(0, index.random_(900), source)
    graph.replay()
    torch.testing.assert_close(x, want)


@pytest.mark.gpu
def test_an_index_out_of_range_asserts_on_a_gpu():
    code = "import torch, fusedops; x = torch.ones(4, 1, 8).cuda()\nwith fusedops.backend('triton'):"
    code += " print(fusedops.scaled_index_add(x, torch.tensor([0, -1]).cuda(), x[:2]))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode and "index out of range" in done.stderr


X, INDEX = torch.zeros(4, 2, 3), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("error", "cause", "changes"),
    [
        (IndexError, "holds -1", {"index": torch.tensor([0, -1])}),
        (IndexError, "holds 4", {"index": torch.tensor([0, 4])}),
        (TypeError, "int64 or int32", {"index": INDEX.float()}),
        (ValueError, r"source must have shape \[2, 2, 3\]", {"source": X}),
        (ValueError, "scaling must have shape", {"scaling": torch.ones(2)}),
        (ValueError, "index is on meta", {"index": INDEX.to("meta")}),
        (ValueError, "input must have 3 dimensions", {"input": X[0]}),
        (ValueError, "expanded", {"input": X[:1].expand(4, 2, 3)}),
        (RuntimeError, "leaf", {"input": X.clone().requires_grad_()}),
        (RuntimeError, "leaf", {"input": X.clone().requires_grad_()[:3]}),
        (TypeError, "alpha", {"alpha": torch.ones(())}),
    ],
)
def test_bad_arguments_change_nothing(error, cause, changes):
    arguments = {"input": X, "index": INDEX, "source": torch.ones(2, 2, 3)} | changes
    with pytest.raises(error, match=cause):
        scaled_index_add(**arguments)
    assert not arguments["input"].any()


def test_bad_selections():
    with pytest.raises(ValueError, match="same length"):
        index_select_cat([X[0]], [INDEX, INDEX])
    with pytest.raises(IndexError, match=r"indices\[1\] holds 2"):
        index_select_cat([X[0], X[0]], [INDEX, INDEX + 1])


def test_autograd_notices_the_write(place):
    weight, x = torch.ones(3, device=place, requires_grad=True), torch.ones(4, 2, 3, device=place)
    product = (weight * x).sum()
    scaled_index_add(x, INDEX.to(place), torch.ones(2, 2, 3, device=place))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_an_override_binds_only_families_with_that_backend(monkeypatch):
    monkeypatch.setenv("FUSEDOPS_BACKEND", "hopper")
    assert index_select_cat([X[0] + 1], [INDEX]).tolist() == [1] * 6
    monkeypatch.setenv("FUSEDOPS_INDEXING_BACKEND", "hopper")
    with pytest.raises(ValueError, match="known ones are triton, torch"):
        index_select_cat([X[0]], [INDEX])
