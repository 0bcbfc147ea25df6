import itertools

import pytest
import torch
import torch.nn.functional as F

import fusedops
from fusedops import sp24
from fusedops._runtime.plan_cache import forget_plans
from fusedops.sparse24 import _plan
from fusedops.sparse24._backends.hopper import tiles
from tests.support.sparse24 import integers, mask_of, near, randn, same


def exact(a, b):
    return (a.to_dense().double() @ b.to_dense().double()).to(a.dtype)


@pytest.mark.parametrize("algo", ["", "largest_abs_notranspose"])
@pytest.mark.parametrize("rows, depth, columns", [(1, 1, 1), (5, 7, 3), (128, 64, 8), (136, 200, 264), (387, 130, 201)])
def test_both_sides_and_orders(on, algo, rows, depth, columns):
    sparse = sp24.sparsify24(integers(rows, depth, on=on), algo)
    for s in (sparse, sparse.t()):
        for dense in (integers(s.shape[1], columns, on=on), integers(columns, s.shape[1], on=on).t()):
            for a, b in ((s, dense), (dense.t(), s.t())):
                out, bias = a @ b, integers(b.shape[1], on=on)
                assert type(out) is torch.Tensor and out.is_contiguous()
                same(out, exact(a, b))
                same(torch.addmm(bias, a, b), exact(a, b) + bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_are_kept_in_float32(on, dtype):
    w, x = sp24.sparsify24(randn(256, 2048, on=on, dtype=dtype)), randn(72, 2048, on=on, dtype=dtype)
    near(F.linear(x, w), x.double() @ w.to_dense().double().t(), roundings=1)


def test_odd_strides_and_neighbours_that_are_nan(on):
    sparse, bias = sp24.sparsify24(integers(40, 72, on=on)), integers(81, on=on)[1::2]
    for take in (
        lambda x: x[8:32, 8:80],
        lambda x: x[1:25, 3:75],
        lambda x: x[:48:2, :144:2],
        lambda x: x[8:80, 8:32].t(),
        lambda x: x[:1, :72],
    ):
        x = take(torch.full((96, 160), torch.nan, device=on).half())
        x.copy_(integers(*x.shape, on=on))
        for each in (x, x[:1].expand(5, -1)):
            same(F.linear(each, sparse, bias), exact(each, sparse.t()) + bias)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_vectors_and_batches(on, mode):
    sparse, bias = sp24.sparsify24(integers(24, 16, on=on)), integers(24, on=on)
    dense = sparse.to_dense()
    batches = [integers(16, on=on), integers(2, 3, 5, 16, on=on), integers(5, 3, 16, on=on).transpose(0, 1)]
    with mode():
        for x in [*batches, integers(0, 16, on=on), integers(1, 16, 4, on=on).mT]:
            same(F.linear(x, sparse, bias), F.linear(x, dense, bias))
            same(x @ sparse.T, x @ dense.T)
            x = x.mT if x.dim() > 1 else x
            same(sparse @ x, dense @ x)


def test_addmm_keywords(on):
    sparse, x, bias = sp24.sparsify24(integers(16, 24, on=on)), integers(8, 16, on=on), integers(8, 1, on=on)
    same(torch.addmm(bias, x, sparse, alpha=2, beta=-3), 2 * exact(x, sparse) - 3 * bias)
    same(torch.addmm(bias * torch.nan, x, sparse, beta=0), exact(x, sparse))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_dtypes(device, dtype):
    sparse, x = sp24.sparsify24(randn(30, 50, on=device, dtype=dtype)), randn(50, 9, on=device, dtype=dtype)
    near(sparse @ x, exact(sparse, x))


def test_bad_products():
    sparse = sp24.sparsify24(torch.ones(8, 12))
    with pytest.raises(ValueError, match="exactly one"):
        sparse @ sparse.t()
    with pytest.raises(NotImplementedError, match="inner sizes"):
        sparse @ torch.ones(8, 8)
    with pytest.raises(NotImplementedError, match="the same data type"):
        sparse @ torch.ones(12, 8).half()
    with pytest.raises(RuntimeError, match="one device"):
        sparse @ torch.ones(12, 8, device="meta")


def test_overrides_and_explain(monkeypatch):
    x = torch.ones(8, 8).half()
    explanation = sp24.explain(x)
    assert (explanation.prune, explanation.product) == ("torch", "torch")
    assert "hopper: needs a Hopper GPU" in repr(explanation)
    sparse = sp24.sparsify24(x)
    with fusedops.backend("cusparselt"), pytest.raises(ValueError, match="sparse tensor cores"):
        sparse @ x
    monkeypatch.setenv("FUSEDOPS_SPARSE24_BACKEND", "hopper")
    assert sp24.explain(sparse).product is None
    with pytest.raises(ValueError, match="FUSEDOPS_SPARSE24_BACKEND"):
        sp24.sparsify24(x)


@pytest.mark.hopper
def test_hopper_is_preferred():
    half, single = (sp24.explain(randn(8, 8, on="cuda", dtype=dtype)) for dtype in (torch.float16, torch.float32))
    assert (half.prune, half.product, single.prune, single.product) == ("hopper", "hopper", "hopper", "torch")


@pytest.fixture
def fresh_plans():
    forget_plans()
    yield
    forget_plans()


@pytest.mark.hopper
@pytest.mark.parametrize("tile", tiles.SPARSE, ids=lambda tile: "-".join(map(str, tile[:4])))
def test_every_tile_over_many_waves(tile, monkeypatch, fresh_plans):
    monkeypatch.setattr(tiles, "choose", lambda *_: tile)
    for (rows, depth, columns), k_major in itertools.product([(4232, 584, 3000), (136, 64, 40)], (True, False)):
        sparse = sp24.sparsify24(integers(rows, depth, on="cuda"))
        x = integers(columns, depth, on="cuda") if k_major else integers(depth, columns, on="cuda").t()
        bias, expected = integers(rows, on="cuda"), exact(x, sparse.t())
        if k_major or tile.box_columns == 64:
            assert all(torch.equal(F.linear(x, sparse, bias), expected + bias) for _ in range(20))
        if tile.box_columns == 64:
            same(sparse @ x.t(), expected.t())


@pytest.mark.hopper
@pytest.mark.parametrize("rows, depth, tokens", [(4096, 2304, 64), (136, 4104, 17), (1000, 2056, 33)])
def test_a_split_depth(rows, depth, tokens, monkeypatch, fresh_plans):
    monkeypatch.setattr(tiles, "_LEAST_SPLIT_DEPTH", 2048)
    assert tiles.choose_split(rows, tokens, depth, 132)
    sparse = sp24.sparsify24(integers(rows, depth, on="cuda"))
    x, bias = integers(tokens, depth, on="cuda"), integers(rows, on="cuda")
    assert torch.equal(F.linear(x, sparse, bias), exact(x, sparse.t()) + bias)


@pytest.mark.hopper
@pytest.mark.parametrize("rows, columns, tokens", [(8, 8, 1), (136, 264, 70), (4232, 3000, 520)])
def test_the_masked_product(rows, columns, tokens, monkeypatch, fresh_plans):
    monkeypatch.setattr(tiles, "masking_pays", lambda *_: True)
    sparse = sp24.sparsify24(randn(rows, columns, on="cuda"))
    a, b = integers(tokens, rows, on="cuda"), integers(tokens, columns, on="cuda")
    a[0, 0] = torch.inf
    expected = torch.where(mask_of(sparse), exact(a.t(), b), 0)
    for _ in range(10):
        same(_plan.run("masked_product", "hopper", a, b, sparse.threads_masks), expected)
