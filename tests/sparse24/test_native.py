import pytest
import torch

from fusedops import sp24
from tests.support.sparse24 import integers, near, randn, reference_mask, same


def test_the_fields_make_a_tensor(on):
    x, y, dense = integers(20, 136, on=on), integers(20, 136, on=on), integers(136, 8, on=on)
    keep, fields = reference_mask(x), sp24.SparsifyBothWays.OPERATOR(x)
    sparse = sp24.Sparse24TensorCutlass(x.shape, *fields, requires_grad=True)
    assert sparse.requires_grad
    same(sparse, x * keep)
    same(sp24.Sparse24Tensor(y.shape, *sp24.sparse24_apply(y, fields[4]), fields[4]), y * keep)
    same(sp24.sparse24_apply_dense_output(y.t(), sparse.t().threads_masks, 2, -1), torch.where(keep, -y, 2 * y).t())
    same(sp24._sparse24_gemm(fields[0], dense, fields[1])[:20], (x * keep) @ dense)
    same(sp24.sparse24_largest_mask_2d(x), keep.half())


@pytest.mark.parametrize("m", [4, 8])
@pytest.mark.parametrize("ranking", ["largest", "largest_abs"])
def test_n_of_m(on, m, ranking):
    x = (torch.randperm(9 * 64, device=on) - 200.25).half().view(9, 64)
    groups = x.view(9, -1, m)
    keys = groups.abs() if "abs" in ranking else groups
    same(sp24.sparseNM_dense(x, ranking, 2, m), (groups * (keys >= keys.topk(2).values[..., 1:])).view(9, 64))


def test_partly_random_masks(device):
    x = randn(64, 64, on=device)
    greedy = sp24.sparse24_largest_mask_2d(x)
    same(sp24.sparse24_largest_with_Krandom_mask_2d(x, 0), greedy)
    mask = sp24.sparse24_largest_with_Krandom_mask_2d(x, 5)
    same(sp24.sparse24_largest_with_Krandom_mask_2d(x, 5), mask)
    tiles, values = mask.view(16, 4, 16, 4), x.view(16, 4, 16, 4)
    assert tiles.sum(1).max() == tiles.sum(3).max() == 2 and tiles.sum((1, 3)).min() >= 7
    same((tiles * values).amax((1, 3)), values.amax((1, 3)))
    assert (mask != greedy).float().mean() > 0.1


def test_fp8(device):
    a = sp24.sparseNM_dense(randn(24, 72, on=device, dtype=torch.bfloat16), "largest_abs", 2, 4).to(torch.float8_e4m3fn)
    b = randn(16, 72, on=device).to(torch.float8_e4m3fn).t()
    a_scale, b_scale = torch.rand(24, 1, device=device), torch.rand(1, 16, device=device)
    packed, mdata = sp24._sparse24_sm90_cutlass_compress(a)
    out = sp24._sparse24_fp8_sm90_cutlass_gemm(packed, mdata, b, a_scale=a_scale, b_scale=b_scale)
    assert out.dtype == torch.bfloat16
    near(out, a_scale * (a.float() @ b.float()) * b_scale, roundings=1)
    with pytest.raises(RuntimeError, match="a_scale"):
        sp24._sparse24_fp8_sm90_cutlass_gemm(packed, mdata, b, a_scale=b_scale)
