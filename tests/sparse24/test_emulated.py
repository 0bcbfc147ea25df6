"""The 2:4 kernels on the CPU, against the `torch` backend."""

import pytest
import torch

from fusedops._runtime import compiler
from fusedops.sparse24 import _steps
from fusedops.sparse24._backends import pytorch
from fusedops.sparse24._backends.hopper import product, tiles
from fusedops.sparse24._format import ALGORITHMS
from tests.support.emulator import build

pytestmark = pytest.mark.emulated
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def both(step, *arguments):
    return step("hopper", *arguments), step("torch", *arguments)


def assert_same(step, *arguments):
    ours, plain = both(step, *arguments)
    torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True)
    return plain


@pytest.mark.parametrize(
    "dtype, algo",
    [(FP16, ""), (BF16, "largest_abs_values_greedy"), (FP32, "causal1122"), (FP16, "largest_notranspose")],
)
def test_packing_steps(dtype, algo):
    x = torch.randn(133, 150).mul(4).round().to(dtype)  # with ties, and zeros of both signs
    values, meta, *_, masks = assert_same(_steps.prune, x, algo)
    assert_same(_steps.unpack, values, meta, *x.shape)
    assert_same(_steps.pack, x + 1, masks, False, True, False, True)
    assert_same(_steps.scale, x.T.contiguous(), masks, True, 0.3, 2.0)


def test_packing_groups_that_keep_fewer_than_two():
    x = torch.randn(40, 64).half()
    keep = pytorch.select(x, ALGORITHMS["largest_notranspose"]) & (torch.rand(40, 64) < 0.5)
    assert_same(_steps.pack, x, pytorch.encode_masks(keep), False, True, False, True)


def product_agrees(monkeypatch, tile, transposed, column_major):
    monkeypatch.setattr(tiles, "choose", lambda *_: tile._replace(cluster=1))
    values, meta, *_ = _steps.prune("torch", torch.randn(300, 200).half(), "")
    dense = torch.randn((216, 200) if transposed else (200, 216)).half()
    dense = dense.T.contiguous().T if column_major else dense
    bias = torch.randn(300 if transposed else 216).half()
    torch.testing.assert_close(*both(_steps.product, values, meta, 300, dense, bias, transposed), atol=2e-2, rtol=2e-3)


@pytest.mark.parametrize(
    "tile, transposed, column_major", [(0, False, False), (1, True, False), (3, True, True), (7, False, True)]
)
def test_products(monkeypatch, tile, transposed, column_major):
    product_agrees(monkeypatch, tiles.SPARSE[tile], transposed, column_major)


def test_the_masked_product(monkeypatch):
    monkeypatch.setattr(tiles, "masking_pays", lambda *_: True)
    masks = _steps.prune("torch", torch.randn(136, 264), "")[-1]
    a, b = torch.randn(150, 136).half(), torch.randn(150, 264).half()
    torch.testing.assert_close(*both(_steps.masked_product, a, b, masks), atol=2e-2, rtol=2e-3)


def test_the_emulator_notices_a_missing_wait(monkeypatch):
    path, wait = "sparse24/product.cu", b"stages.await_full();"
    assert wait in compiler._sources()[path]
    broken = compiler._sources() | {path: compiler._sources()[path].replace(wait, b"")}
    monkeypatch.setattr(compiler, "_sources", lambda: broken)
    monkeypatch.setattr(build, "library", build.library.__wrapped__)
    with pytest.raises(AssertionError, match=r"not close|deadlock"):
        product_agrees(monkeypatch, tiles.SPARSE[7], False, False)


@pytest.mark.parametrize("tokens, rows", [(1, 70), (11, 300), (20, 136)])
def test_a_few_tokens(tokens, rows, monkeypatch):
    monkeypatch.setattr(tiles, "_LEAST_SPLIT_DEPTH", 1024)
    values, meta, *_ = _steps.prune("torch", torch.randn(rows, 1100).half(), "")
    x, bias = torch.randn(tokens, 1100).half(), torch.randn(rows).half()
    torch.testing.assert_close(*both(_steps.product, values, meta, rows, x, bias, True), atol=2e-2, rtol=2e-3)


def test_tiles_from_a_counter_that_each_launch_leaves_at_zero(monkeypatch):
    monkeypatch.setattr(product, "_LEAST_WAVES", 1)
    for _ in range(2):
        product_agrees(monkeypatch, tiles.SPARSE[7], False, True)
