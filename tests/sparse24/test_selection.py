import pytest
import torch

import fusedops
from fusedops import sp24
from tests.support.sparse24 import ALGOS, BY_MAGNITUDE, integers, mask_of, randn, reference_mask, same

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize(
    "algo, expected",
    [
        ("", "1010 0001 0110 1100"),
        ("largest_values_greedy", "1010 0001 0110 1100"),
        (BY_MAGNITUDE, "1001 0011 0110 1100"),
        ("causal1122", "0100 0001 0110 1010"),
        ("largest_notranspose", "1100 1001 0110 1100"),
        ("largest_abs_notranspose", "1100 0011 0110 1100"),
    ],
)
def test_a_known_tile(on, algo, expected):
    tile = torch.tensor([[8, 11, 2, -1], [5, 3, -12, 10], [6, 13, 16, 4], [15, 14, 9, -7]], device=on).half()
    keep = mask_of(sp24.sparsify24(tile, algo))
    assert " ".join("".join(map(str, row)) for row in keep.int().tolist()) == expected


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ties_special_values_and_ragged_edges(on, algo, dtype):
    tiny = torch.finfo(dtype).tiny / 4
    special = [0.0, -0.0, torch.inf, -torch.inf, -torch.inf, torch.nan, -torch.nan, 1, -1, tiny, -tiny, 2 * tiny]
    special = torch.tensor(special, dtype=dtype, device=on)
    for shape in [(1, 1), (3, 2), (13, 30), (34, 136), (131, 7)]:
        for x in (randn(*shape, on=on, dtype=dtype), special[torch.randint(len(special), shape)]):
            keep, sparse = reference_mask(x, algo), sp24.sparsify24(x, algo)
            assert torch.equal(mask_of(sparse), keep)
            same(sparse, torch.where(keep, x, 0))
            same(sparse.t(), torch.where(keep, x, 0).t())


@pytest.mark.gpu
@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels_write_the_same_bytes_as_plain_pytorch(algo, dtype):
    for shape in [(512, 768), (1001, 520), (260, 333)]:
        x, y = randn(*shape, on="cuda", dtype=dtype), randn(*shape, on="cuda", dtype=dtype)
        fields = sp24.sparse24_sparsify_both_ways(x, algo)
        with fusedops.backend("torch"):
            expected = sp24.sparse24_sparsify_both_ways(x, algo)
            applied = sp24.sparse24_apply(y.t(), fields[4].transpose(0, 1))
        assert all(map(torch.equal, fields, expected))
        if "notranspose" not in algo:
            assert all(map(torch.equal, sp24.sparse24_apply(y.t().contiguous(), fields[4].transpose(0, 1)), applied))


@pytest.mark.gpu
@pytest.mark.large
def test_a_matrix_beyond_four_gigabytes():
    x = torch.ones(66_000, 32_896, dtype=torch.float16, device="cuda")
    x[-4:, -4:] = torch.arange(16).view(4, 4)
    sparse, corner = sp24.sparsify24(x), torch.where(reference_mask(x[-4:, -4:]), x[-4:, -4:], 0)
    same(sparse.to_dense()[-4:, -4:], corner)
    same(sp24.sparsify24_like(x, sparse, out_dense=True)[-4:, -4:], corner)
    last = torch.eye(len(x[0]), dtype=x.dtype, device="cuda")[:, -4:]
    same((sparse @ last)[-4:], corner)


def test_strides_do_not_matter(on):
    wide = integers(70, 300, on=on)
    for x in (wide.t(), wide[1:, 3:], wide[::2, ::3], wide[:, 8:264], wide[:1].expand(9, 300), wide[:, :1]):
        same(sp24.sparsify24(x), x * reference_mask(x))


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 0)])
def test_empty_matrices(on, shape):
    sparse = sp24.sparsify24(randn(*shape, on=on))
    assert sparse.to_dense().shape == shape
    same(sparse @ randn(shape[1], 8, on=on), torch.zeros(shape[0], 8, device=on).half())


def test_a_matrix_that_is_already_sparse_comes_back(on):
    x = (randn(256, 192, on=on).abs() + 1) * torch.tensor([[1, 0], [0, 1]], device=on).repeat(128, 96)
    same(sp24.sparsify24(x), x)


def test_a_sparse_argument_keeps_its_mask_and_class(on):
    first = sp24.sparsify24(randn(8, 8, on=on), BY_MAGNITUDE, backend="cusparselt")
    for again in (sp24.sparsify24(first), sp24.sparsify24_ste(first)):
        assert type(again) is sp24.Sparse24TensorCuSparseLt
        same(first + again, 2 * first.to_dense())


@pytest.mark.parametrize("algo", ["", "largest_notranspose"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_like(on, algo, dtype):
    pattern = sp24.sparsify24(randn(150, 264, on=on), algo)
    for pattern in (pattern, pattern.t()):  # noqa: B020
        keep = mask_of(pattern)
        x = randn(*pattern.shape, on=on, dtype=dtype).masked_fill(~keep, torch.nan)
        for each in (x, x.t().contiguous().t()):
            dense = sp24.sparsify24_like(each, pattern, backend="dense")
            assert type(dense) is torch.Tensor and dense.stride() == each.stride()
            sparse = sp24.sparsify24_like(each, pattern, backend="cusparselt")
            assert type(sparse) is sp24.Sparse24TensorCuSparseLt
            for result in (dense, sparse, sparse.t().to_dense().t()):
                same(result, torch.where(keep, x, 0))


def test_packed_size():
    sparse = sp24.sparsify24(torch.empty(4096, 1024, dtype=torch.float16, device="meta"))
    fields = (sparse.packed, sparse.meta, sparse.packed_t, sparse.meta_t, sparse.threads_masks)
    assert sum(field.nbytes for field in fields) <= 1.25 * 4096 * 1024 * 2


def test_threads_masks_have_a_bit_for_each_element(on):
    x = randn(16, 24, on=on)
    octets, keep = sp24.sparsify24(x).threads_masks.tolist(), reference_mask(x).tolist()
    for r in range(16):
        for c in range(24):
            bit = r % 8 // 4 * 32 + c % 8 // 4 * 16 + r % 4 * 4 + c % 4
            assert octets[r // 8][c // 8][bit // 8] >> bit % 8 & 1 == keep[r][c]


X = torch.ones(8, 8)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: sp24.sparsify24(X, gradient="dense"), ValueError, "gradient"),
        (lambda: sp24.sparsify24(X, algo="best"), RuntimeError, "algo"),
        (lambda: sp24.sparsify24(X, backend="dense"), AssertionError, "backend"),
        (lambda: sp24.sparsify24_ste(X, bw_mul0="1"), TypeError, "bw_mul0"),
        (lambda: sp24.sparsify24(X[None]), RuntimeError, "x must be .* 2-D"),
        (lambda: sp24.sparsify24(X.int()), RuntimeError, "int32"),
        (lambda: sp24.sparsify24([1]), TypeError, "x must be a tensor"),
        (lambda: sp24.sparsify24_like(X, X), ValueError, "pattern"),
        (lambda: sp24.sparsify24_like(X[1:], sp24.sparsify24(X)), RuntimeError, "x has shape"),
        (lambda: sp24.sparsify24_like(X.to("meta"), sp24.sparsify24(X)), RuntimeError, "x is on meta"),
        (lambda: sp24.sparsify24_like(X, sp24.sparsify24(X), backend="x"), RuntimeError, "backend"),
        (lambda: sp24.Sparse24Tensor((8, 200), *sp24.sparse24_sparsify_both_ways(X)), RuntimeError, "meta must"),
        (lambda: sp24.sparse24_apply(X, torch.zeros(1, 1, 8).byte()), RuntimeError, "threads_masks"),
        (lambda: sp24.sparseNM_dense(X, "largest", 3, 2), RuntimeError, "N and M"),
        (lambda: sp24.sparse24_largest_with_Krandom_mask_2d(X, 9), RuntimeError, "numRandom"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
