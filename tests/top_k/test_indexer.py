"""`select_keys` and `selection_loss` against their definitions over all the scores."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import fusedops
from fusedops._attention.lists import rows, selection
from tests.support.attention import BF16, FP16, FP32, FP64, assert_close_to_plain
from tests.support.flex import TORCH, TRITON, every_target
from tests.support.lists import as_mask, drawn

FP8 = torch.float8_e4m3fn


def index_scores(q, k, weights):
    return (torch.einsum("bqhd,bkd->bqhk", q, k).relu() * weights[..., None]).sum(2)


def small_integers(target, *shape, dtype):
    """Their products are exact in every dtype, and often tie."""
    return torch.randint(-2, 3, shape, device=target.device).to(FP16 if target.interpreted and dtype == BF16 else dtype)


def expected_keys(scores, allowed, count, block_size=1):
    scores = F.pad(scores.where(allowed, -torch.inf), (0, -scores.shape[2] % block_size), value=-torch.inf)
    best = scores.unflatten(2, (-1, block_size)).amax(3).sort(descending=True, stable=True)
    chosen = best.indices.where(best.values > -torch.inf, 1 << 30)[..., :count].sort().values
    return F.pad(chosen.where(chosen < 1 << 30, -1), (0, count - chosen.shape[2]), value=-1).int()


def selected(target, *arguments, **options):
    with fusedops.backend(target.backend):
        return fusedops.select_keys(*arguments, **options)


@every_target
@pytest.mark.parametrize(
    "queries, keys, count, block_size, dtype",
    [(70, 150, 101, 1, BF16), (2, 4301, 300, 1, FP8), (17, 333, 5, 6, FP16), (3, 10, 20, 1, FP32)],
)
def test_the_selection_is_exact_and_ties_go_to_the_lower_index(target, queries, keys, count, block_size, dtype):
    batch, queries = (2, queries) if target.device == "cuda" or target.backend != "hopper" else (1, min(queries, 4))
    q, k = (
        small_integers(target, batch, queries, 3, 24, dtype=dtype),
        small_integers(target, batch, keys, 24, dtype=dtype),
    )
    weights, key_scale = small_integers(target, batch, queries, 3, dtype=FP32), 2.0 ** k[..., 0].float()
    first = torch.randint(keys // 2, (batch, queries), device=target.device)
    first[0, 0] = keys
    position = torch.arange(keys, device=target.device)
    allowed = (position >= first[..., None]).tril(keys - queries)
    scores = index_scores(q.double(), k.double(), weights) * key_scale[:, None]
    options = {"causal": True, "key_range": (first, None), "block_size": block_size, "key_scale": key_scale}
    assert torch.equal(
        selected(target, q, k, weights, count, **options), expected_keys(scores, allowed, count, block_size)
    )


@every_target
def test_every_bit_of_a_score_counts_and_nan_outside_the_range_does_not(target, monkeypatch):
    monkeypatch.setattr(selection, "chunks", lambda q, _: rows.chunks(q, 1 << 30))
    q = torch.ones(2, 2, 1, 1, device=target.device)
    k = 1 + torch.randperm(600, device=target.device).view(2, 300, 1) * 2.0**-23
    weights, end = (
        torch.tensor([[[1.0], [-1]]] * 2, device=target.device),
        torch.tensor([[280], [200]], device=target.device),
    )
    allowed = torch.arange(300, device=target.device) < end[..., None]
    wanted = expected_keys(index_scores(q, k, weights), allowed, 37)
    assert torch.equal(selected(target, q, k.where(allowed.mT, torch.nan), weights, 37, key_range=(None, end)), wanted)


@pytest.mark.parametrize(
    "changes, error",
    [
        ({"k": torch.zeros(1, 6, 1, 8)}, "k must be"),
        ({"k": torch.zeros(1, 6, 8).half()}, "one floating-point dtype"),
        ({"weights": torch.zeros(1, 4, 3)}, "weights must have shape"),
        ({"count": -1}, "count"),
        ({"key_range": (torch.zeros(4).int(), None)}, "key_range"),
        ({"key_range": (None, torch.tensor([[7]]))}, "key_range must hold"),
    ],
)
def test_bad_arguments(changes, error):
    arguments = {"q": torch.zeros(1, 4, 2, 8), "k": torch.zeros(1, 6, 8), "weights": torch.zeros(1, 4, 2), "count": 2}
    with pytest.raises((ValueError, TypeError), match=error):
        fusedops.select_keys(**arguments | changes)


def plain_loss(index_q, index_k, weights, q, k, visible, block_size, sinks):
    def by_block(x, filler):
        return F.pad(x, (0, -x.shape[2] % block_size), value=filler).unflatten(2, (-1, block_size))

    scores = torch.einsum("bqhd,bkd->bqhk", q, k[:, :, 0]) * q.shape[3] ** -0.5
    scores = torch.cat([scores.where(visible[:, :, None], -torch.inf), sinks[:, None].expand(*q.shape[:3], 1)], 3)
    target = F.normalize(by_block(scores.softmax(3)[..., :-1].sum(2), 0).sum(3).float(), 1, 2)
    own = by_block(index_scores(index_q, index_k, weights).where(visible, -1e4), -1e4).max(3).values
    return F.kl_div(own.log_softmax(2), target.to(own.dtype), reduction="none").sum(2).mean()


@pytest.mark.parametrize("target", [TORCH, TRITON])
@pytest.mark.parametrize("block_size, dtype", [(1, FP16), (3, FP32)])
def test_the_loss_and_its_gradients(target, block_size, dtype):
    shapes = [(2, 4, 3, 16), (2, 40, 16), (2, 4, 3), (2, 4, 5, 24), (2, 40, 1, 24)]
    tensors, sinks = [target.randn(*shape, dtype=dtype) / 2 for shape in shapes], target.randn(5, dtype=dtype)
    indices = drawn(2, 4, 11, below=-(-40 // block_size), device=target.device)
    visible = as_mask(indices, 40, 1, block_size)[:, 0].tril(36)

    def run(loss, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in tensors]
        value = loss(*leaves)
        return value, *torch.autograd.grad(value, leaves[:3])

    exact, plain = (
        run(lambda *x: plain_loss(*x, visible, block_size, sinks.to(x[0].dtype)), each) for each in (FP64, dtype)
    )
    with fusedops.backend(target.backend):
        got = run(
            lambda *x: fusedops.selection_loss(*x, indices, block_size=block_size, causal=True, sinks=sinks), dtype
        )
    for number, results in enumerate(zip(got, exact, plain, strict=True)):
        assert_close_to_plain(f"result {number}", *results, 3)


def step(index_q, index_k, weights, q, k):
    indices = fusedops.select_keys(index_q, index_k, weights, 8, causal=True)
    out = fusedops.sparse_attention(q, k, k, indices)
    return out.float().square().mean() + fusedops.selection_loss(index_q, index_k, weights, q, k, indices)


def step_inputs(length, device, dtype):
    shapes = [(length, 2, 32), (length, 32), (length, 2), (length, 4, 64), (length, 1, 64)]
    return [torch.randn(2, *shape, device=device, dtype=dtype).requires_grad_() for shape in shapes]


def results(function, inputs):
    value = function(*inputs)
    return value, *torch.autograd.grad(value, inputs)


def test_autocast_settles_mixed_dtypes():
    inputs = step_inputs(20, "cpu", FP32)
    with torch.autocast("cpu", BF16):
        mixed = step(inputs[0].bfloat16(), *inputs[1:])
    assert mixed == step(*(x if x is inputs[2] else x.bfloat16() for x in inputs))


def test_a_tangent_is_never_dropped():
    index_q, *others = step_inputs(20, "cpu", FP32)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        step(forward_ad.make_dual(index_q, torch.ones_like(index_q)), *others)


def test_a_training_step_compiles_once_for_all_lengths(device):
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (20, 27):
        inputs = step_inputs(length, device, FP32)
        with torch.compiler.set_stance("default" if length == 20 else "fail_on_recompile"):
            torch.testing.assert_close(results(compiled, inputs), results(step, inputs))


@pytest.mark.gpu
def test_a_cuda_graph_sees_new_inputs():
    inputs, graph, stream = step_inputs(100, "cuda", BF16), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(step, inputs)
        with torch.cuda.graph(graph, stream=stream):
            replayed = results(step, inputs)
        for x in inputs:
            x.detach().normal_()
        graph.replay()
        torch.testing.assert_close(replayed, results(step, inputs), rtol=2e-2, atol=1e-5)
