import pytest
import torch
import torch.nn.functional as F

from fusedops import sp24
from tests.support.sparse24 import by_hand, integers, same, whole_number_layer
from tests.support.sparse24_models import MODELS, check_activations


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("model", MODELS)
def test_activations(device, model):
    check_activations(device, MODELS[model], compiled)


@pytest.mark.parametrize("backend, dynamic", [("inductor", False), ("aot_eager", True)])
def test_weights(device, backend, dynamic):
    layer = whole_number_layer(device)

    def step(x, w):
        sparse = sp24.sparsify24(w, gradient="24dense")
        like = sp24.sparsify24_like(w * 2, sparse, "ste")
        out = F.linear(x, sparse) + F.linear(x, like) + x @ sp24.sparsify24_ste(w, bw_mul0=2)._sp24_to_dense().t()
        return out + layer(x)

    fast = compiled(step, backend, dynamic=dynamic)
    for tokens in (5, 9):
        x = integers(2, tokens, 40, on=device, grad=True)
        outs = [f(x, layer.weight) for f in (fast, step)]
        same(*outs)
        assert all(map(torch.equal, *(torch.autograd.grad(out.sum(), (x, layer.weight)) for out in outs)))


def test_sparse_tensors_cross_the_boundary(device):
    w, x = integers(24, 40, on=device, grad=True), integers(8, 40, on=device)
    sparse, eager = (sp24.sparsify24(w, gradient="24dense") for _ in range(2))
    same(compiled(sp24.sparsify24)(w.detach()), eager.to_dense())
    out = compiled(lambda x, s: F.linear(x, s))(x, sparse)
    same(out, F.linear(x, eager))
    same(*(torch.autograd.grad(y.sum(), w)[0] for y in (out, F.linear(x, eager))))
    same(compiled(lambda s: (s + F.relu(s)).to_dense())(eager.detach()), eager.to_dense() + eager.to_dense().relu())


def test_reused_weights(device):
    layer, x = whole_number_layer(device), integers(8, 40, on=device)
    fast = compiled(layer)
    for _ in range(2):
        layer.weight.data = integers(24, 40, on=device)
        with sp24.reuse_pruned_weights(layer):
            same(fast(x), by_hand(layer, x))
        layer.weight.data.neg_()
        same(fast(x), by_hand(layer, x))


def test_registered_operators(on):
    x, operators = integers(20, 136, on=on), torch.ops.fusedops
    values, meta, _, _, masks = sp24.sparse24_sparsify_both_ways(x)
    for operator, *arguments in [
        (operators._sparse24_prune, x, "largest_notranspose"),
        (operators._sparse24_pack, x.t(), masks, True, True, True, False),
        (operators._sparse24_unpack, values, meta, 20, 136),
        (operators._sparse24_scale, x.t(), masks, True, 0.5, 2.0),
        (operators._sparse24_product, values, meta, 20, x[:1], x[0, :20], True),
        (operators._sparse24_masked_product, x[:, :20], x, masks),
    ]:
        assert set(torch.library.opcheck(operator, ("", *arguments)).values()) == {"SUCCESS"}


def test_cuda_graphs_see_new_weights(on):
    if on == "cpu":
        pytest.skip("needs an NVIDIA GPU")
    layer, x = whole_number_layer(on), integers(16, 40, on=on, grad=True)

    def step():
        out = layer(x)
        return sp24.sparsify24(layer.weight.detach()), out.detach(), *torch.autograd.grad(out.sum(), (x, layer.weight))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        sparse, *results = step()
    for _ in range(2):
        layer.weight.data.copy_(integers(24, 40, on=on))
        graph.replay()
        expected, *wanted = step()
        assert all(map(torch.equal, results, wanted))
        same(F.linear(x, sparse), F.linear(x, expected))
