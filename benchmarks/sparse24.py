"""2:4 pruning, one product, and training steps of an MLP. Shapes are tokens x width x hidden."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedops

from . import peers
from .results import Row
from .timing import Call, device_us, host_us, sustained_us

Shape = tuple[int, int, int]
SHAPES = [
    (16384, 2048, 6144),
    (2048, 5120, 15360),
    (1024, 8192, 24576),
    (4096, 8192, 24576),
    (44160, 1024, 4096),
    (12288, 1536, 6144),
]
OTHER_SHAPES = [(8192, 768, 3072), (8192, 4096, 14336), (3000, 2560, 10240), (512, 4096, 16384), (32, 8192, 28672)]
_BY_MAGNITUDE = "largest_abs_values_greedy"


def name_of(shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return "x".join(map(str, shape)) + {torch.float16: " fp16", torch.bfloat16: " bf16"}.get(dtype, " fp8")


def check_error(name: str, actual: Tensor, expected: Tensor, epsilons: int = 4) -> None:
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    if not error < epsilons * torch.finfo(actual.dtype).eps:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.1e}")


def prune(rows: int, columns: int, dtype: torch.dtype) -> Row:
    w = torch.randn(rows, columns, device="cuda", dtype=dtype)
    with fusedops.backend("torch"):
        expected = fusedops.sparsify24(w[-256:]).to_dense()
    check_error("hopper", fusedops.sparsify24(w).to_dense()[-256:], expected)
    calls: dict[str, Call] = {"hopper": lambda: fusedops.sparsify24(w), "copy": w.clone}
    if xformers := peers.xformers():
        theirs = xformers.sparsify24_like(w, xformers.sparsify24(w), out_dense=True)[-256:]
        if (theirs != expected).float().mean() > 0.03:  # it breaks ties in its own way
            raise AssertionError("xformers chose another mask")
        calls["xformers"] = lambda: xformers.sparsify24(w)
    return Row("prune", name_of((rows, columns), dtype), device_us(calls))


def _product_calls(shape: Shape, dtype: torch.dtype) -> dict[str, Call]:
    """cuSPARSELt writes the transpose of our result, which is its native layout."""
    tokens, width, hidden = shape
    x, w = (torch.randn(rows, width, device="cuda", dtype=dtype) for rows in (tokens, hidden))
    sparse = fusedops.sparsify24(w)
    pruned = sparse.to_dense()
    compressed, expected = torch._cslt_compress(pruned), F.linear(x, pruned)
    search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
    algorithm, split_k, mode, _ = search(compressed, x.t(), None, None, None, False)

    def cusparselt(**options: int) -> Tensor:
        return torch._cslt_sparse_mm(compressed, x.t(), **options).t()  # type: ignore[arg-type]

    sparse_calls = {
        "hopper": lambda: F.linear(x, sparse),
        "cuSPARSELt, searched": lambda: cusparselt(alg_id=algorithm, split_k=split_k, split_k_mode=mode),
        "cuSPARSELt, default": lambda: cusparselt(),
    }
    for name, call in sparse_calls.items():
        check_error(name, call(), expected)
    return {**sparse_calls, "cuBLAS, dense": lambda: F.linear(x, w)}


def product(shape: Shape, dtype: torch.dtype) -> Row:
    return Row(
        "product", name_of(shape, dtype), device_us(_product_calls(shape, dtype)), 2 * shape[0] * shape[1] * shape[2]
    )


def _step_calls(shape: Shape, dtype: torch.dtype) -> dict[str, Call]:
    """Forward and backward, with all three gradients. Every step prunes anew."""
    tokens, width, hidden = shape
    x, d_out = (torch.randn(tokens, width, device="cuda", dtype=dtype, requires_grad=grad) for grad in (True, False))
    first, second = (nn.Linear(*sizes, False, "cuda", dtype) for sizes in ((width, hidden), (hidden, width)))
    dense, w1, w2 = nn.Sequential(first, nn.GELU(), second), first.weight, second.weight
    layers = fusedops.sparsify_linears(copy.deepcopy(dense, {id(w1): w1, id(w2): w2}))

    def gradients(out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, (x, w1, w2), d_out)

    def mlp(w1: Tensor, w2: Tensor) -> Tensor:
        return F.linear(F.gelu(F.linear(x, w1)), w2)

    def masked(y: Tensor, algo: str = "") -> Tensor:
        return y * fusedops.sparsify24_like(torch.ones_like(y), fusedops.sparsify24(y.detach(), algo), out_dense=True)

    calls = {
        "weights": lambda: gradients(layers(x)),
        "functional": lambda: gradients(mlp(*(fusedops.sparsify24(w, _BY_MAGNITUDE, "24dense") for w in (w1, w2)))),
        "activations": lambda: gradients(second(F.gelu(fusedops.sparsify24(first(x))))),
    }
    by_weights = gradients(mlp(masked(w1, _BY_MAGNITUDE), masked(w2, _BY_MAGNITUDE)))
    by_activations = gradients(second(F.gelu(masked(first(x)))))
    for name, call in calls.items():
        for actual, expected in zip(call(), by_activations if name == "activations" else by_weights, strict=True):
            check_error(name, actual, expected)
    return {**calls, "dense": lambda: gradients(dense(x))}


def _step_rows(case: str, us: dict[str, float], prefix: str = "") -> Iterator[Row]:
    for kind in ("weights", "functional", "activations"):
        yield Row(prefix + kind, case, {"hopper": us[kind], "dense": us["dense"]})


def _suite(shapes: list[Shape], dtype: torch.dtype) -> Iterator[Row]:
    with fusedops.backend("hopper"):
        rows = [prune(*sizes, dtype) for sizes in dict.fromkeys((hidden, width) for _, width, hidden in shapes)]
        rows += [product(shape, dtype) for shape in shapes]
        for shape in shapes:
            rows += _step_rows(name_of(shape, dtype), device_us(_step_calls(shape, dtype)))
    yield from rows


def rows() -> Iterator[Row]:
    return _suite(SHAPES, torch.float16)


def more_rows() -> Iterator[Row]:
    """Other shapes in the other dtype, a sustained run, and host time."""
    yield from _suite(OTHER_SHAPES, torch.bfloat16)
    shape, dtype = SHAPES[0], torch.float16
    sustained = {name: sustained_us(call, 2) for name, call in _step_calls(shape, dtype).items()}
    yield from _step_rows(name_of(shape, dtype), sustained, "sustained ")
    small = (256, 256, 256)
    yield Row("host", name_of(small, dtype), host_us(_product_calls(small, dtype)))
