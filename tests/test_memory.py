"""No plan, cache or closure keeps a caller's tensor, in either pass of any public operator."""

import gc
import inspect

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

import fusedops
from fusedops._runtime.plan_cache import PlanCache, forget_plans
from tests.support import operators

every_operator = pytest.mark.parametrize("name", operators.CASES)


def run_both_passes(name, n, device):
    """Returns weak references to the memory of its inputs, its output and its gradients."""
    function, arguments = operators.build(name, n, device)
    state = list(function.state_dict(keep_vars=True).values()) if isinstance(function, torch.nn.Module) else []
    tensors = [x for x in tree_leaves([arguments, state]) if isinstance(x, torch.Tensor)]
    out = function(*arguments)
    d_out = torch.randn_like(out)
    assert out.requires_grad == (name not in operators.WITHOUT_GRADIENT)
    learned = [x for x in tensors if x.requires_grad]
    grads = torch.autograd.grad(out, learned, d_out, materialize_grads=True) if out.requires_grad else ()
    return [StorageWeakRef(x.untyped_storage()) for x in (*tensors, out, d_out, *grads)]


def kept(name, n, device):
    references = run_both_passes(name, n, device)
    if not all(each.expired() for each in references):
        gc.collect()
    return [place for place, each in enumerate(references) if not each.expired()]


@every_operator
def test_inputs_and_outputs_are_freed(name, device):
    forget_plans()
    assert not kept(name, 24, device), "by the call that plans"
    assert not kept(name, 24, device), "by a warm call"


@pytest.mark.emulated
@pytest.mark.parametrize(
    "name", ["attention", "packed_attention", "paged_attention", "sparse_attention", "sparse_linear"]
)
def test_our_kernels_free_them_too(name, monkeypatch):
    randn = torch.randn
    monkeypatch.setattr(torch, "randn", lambda *shape, **options: randn(*shape, **options).half())
    with fusedops.backend("hopper"):
        assert not kept(name, 8, "cpu")


def test_a_kept_tensor_is_noticed(monkeypatch):
    cache = PlanCache()
    monkeypatch.setattr(fusedops, "masked_matmul", lambda a, b, mask: cache.add("a view", a.detach()[0]) @ b + mask)
    monkeypatch.setattr(torch.autograd, "grad", lambda *_, **__: ())
    assert kept("masked_matmul", 8, "cpu") == [0]


def test_every_public_function_has_a_case():
    holds_no_tensor = {"explain", "get_stack_strides"}
    functions = {name for name in fusedops.__all__ if inspect.isfunction(getattr(fusedops, name))}
    source = inspect.getsource(operators)
    assert {name for name in functions if f"fusedops.{name}" not in source} == holds_no_tensor


@pytest.mark.gpu
@every_operator
def test_memory_stays_flat_over_new_shapes(name):
    def allocated_after(lengths):
        for n in lengths:
            run_both_passes(name, n, "cuda")
        # Autograd's thread may hold the last graph, and so its leaves, until it takes the next.
        torch.ones((), device="cuda", requires_grad=True).exp().backward()
        gc.collect()
        return torch.cuda.memory_allocated()

    # Each kernel takes a few job counters when it is first loaded.
    before = allocated_after([24, 300])
    assert allocated_after(range(25, 300)) - before < 1 << 18


@pytest.mark.gpu
@every_operator
def test_cuda_graph_trees_find_no_stray_tensor(name):
    """`reduce-overhead` raises if anything but an output stays alive in its pool."""
    torch.compiler.reset()
    forget_plans()
    function, arguments = operators.build(name, 72, "cuda")
    learned = [x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad]

    def results_of(run):
        torch.compiler.cudagraph_mark_step_begin()
        out = run(*arguments)
        grads = torch.autograd.grad(out, learned, torch.ones_like(out), materialize_grads=True) if learned else ()
        return [x.detach().to(torch.float32, copy=True) for x in (out, *grads)]

    compiled = torch.compile(function, mode="reduce-overhead")
    steps = [results_of(compiled) for _ in range(3)]
    for got in steps:
        for own, wanted in zip(got, results_of(function), strict=True):
            assert (own - wanted).norm() <= 0.02 * wanted.norm()
