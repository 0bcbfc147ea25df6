"""Inside `torch.compile`, export and CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as pytorch

import fusedops
from fusedops import create_block_mask, flex_attention
from tests.support.flex import gradients, inputs
from tests.support.flex_patterns import causal


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def layer(q, k, v, table, ids, window):
    """It builds its mask, and its functions capture an intermediate tensor, a size and a number."""
    length, scaled = q.shape[2], table * 2

    def score_mod(s, b, h, q, k):
        s += scaled[h, (k - q).clamp(-4, 4) + 4]
        return s + scaled[h][0] * (k < length - 3)

    same = pytorch.and_masks(lambda b, h, q, k: ids[b, q] == ids[b][k], lambda b, h, q, k: q - k < window)
    mask = create_block_mask(same, q.shape[0], None, length, length, q.device)
    out, aux = flex_attention(q, k, v, score_mod, mask, return_aux=pytorch.AuxRequest(lse=True, max_scores=True))
    return out.view(2, -1) + aux.lse.mean() + aux.max_scores.mean()


def layer_inputs(device, length):
    leaves = [*inputs(device, length, torch.float16 if device == "cuda" else torch.float32)]
    leaves.append(torch.randn(2, 9, device=device, requires_grad=True))
    return leaves, torch.randint(3, (2, length), device=device).sort().values


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_graph_serves_new_lengths_and_numbers(device, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, fullgraph=True, backend=counter, dynamic=True)
    for length, window in ((150, 20), (170, 33), (300, 7)):
        leaves, ids = layer_inputs(device, length)
        got, wanted = (gradients(run(*leaves, ids, window).float() / 9, leaves) for run in (compiled, layer))
        torch.testing.assert_close(got, wanted, **{"atol": 2e-2, "rtol": 2e-2} if device == "cuda" else {})
    assert counter.frame_count == 1


@pytest.mark.parametrize("make", [create_block_mask, pytorch.create_block_mask])
@pytest.mark.parametrize("size", [128, 20])
def test_the_function_itself_compiles_with_a_mask_from_outside(device, make, size):
    leaves, mask = inputs(device), make(causal, None, None, 70, 70, device, size)
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    got, wanted = (gradients(run(*leaves, block_mask=mask), leaves) for run in (compiled, flex_attention))
    torch.testing.assert_close(got, wanted)


def test_without_functions():
    leaves = inputs()
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled(*leaves), leaves), gradients(flex_attention(*leaves), leaves))


def test_an_operation_that_we_cannot_compile():
    leaves, points = inputs(), torch.randn(70, 3, requires_grad=True)

    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, q, k: s + (points[q] * points[k]).logsumexp(0))

    with pytest.warns(RuntimeWarning, match="cannot compile"):
        runs = (torch.compile(attend, fullgraph=True, backend="aot_eager"), attend)
        got, wanted = (gradients(run(*leaves), [*leaves, points]) for run in runs)
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, table, ids):
            return layer(q, k, v, table, ids, 20)

    leaves, ids = layer_inputs("cpu", 70)
    exported = torch.export.export(Layer(), (*leaves, ids), strict=strict).run_decompositions({}).module()
    leaves, ids = layer_inputs("cpu", 70)
    torch.testing.assert_close(*(gradients(run(*leaves, ids), leaves) for run in (exported, Layer())))


def test_activation_checkpointing():
    leaves, ids = layer_inputs("cpu", 70)

    def checkpointed(*arguments):
        return torch.utils.checkpoint.checkpoint(layer, *arguments, use_reentrant=False)

    wanted = gradients(layer(*leaves, ids, 9), leaves)
    for run in (checkpointed, torch.compile(checkpointed, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(gradients(run(*leaves, ids, 9), leaves), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_a_cuda_graph_sees_new_documents_and_tables(backend):
    if backend == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), fusedops.backend(backend):
        leaves, ids = layer_inputs("cuda", 700)

        def step():
            return [x.detach() for x in gradients(layer(*leaves, ids, 300).float() / 9, leaves)]

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            replayed = step()
        for _ in range(2):
            fresh, new_ids = layer_inputs("cuda", 700)
            for x, new in zip([*leaves, ids], [*fresh, new_ids], strict=True):
                x.detach().copy_(new.detach())
            graph.replay()
            torch.testing.assert_close(replayed, step(), atol=2e-2, rtol=2e-2)


def test_a_float_that_follows_the_length_does_not_recompile():
    def attend(q):
        weight = 1 / q.shape[2]
        return flex_attention(q, q, q, lambda s, b, h, i, j: s * (j * weight) + j / q.shape[2])

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, fullgraph=True, backend=counter, dynamic=True)
    for length in (40, 50, 60):
        q = torch.randn(2, 3, length, 8)
        torch.testing.assert_close(compiled(q), attend(q))
    assert counter.frame_count == 1
