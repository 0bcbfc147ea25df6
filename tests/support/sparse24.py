"""The selection rules, one element at a time, and what the tests share."""

import math

import torch
import torch.nn.functional as F

from fusedops import sp24

BY_MAGNITUDE = "largest_abs_values_greedy"
ALGOS = ["", BY_MAGNITUDE, "causal1122", "largest_notranspose", "largest_abs_notranspose"]


def reference_mask(x, algo=""):
    rows, columns = x.shape
    values = (x.abs() if "abs" in algo else x).double().tolist()
    keep = [[False] * columns for _ in range(rows)]

    def rank(place):
        value = values[place[0]][place[1]]
        row_by_row = place[0] if algo == "causal1122" else 0
        return row_by_row, not math.isnan(value), 0 if math.isnan(value) else -value, place

    for top in range(0, rows, 4):
        for left in range(0, columns, 4):
            down, across = range(top, min(top + 4, rows)), range(left, min(left + 4, columns))
            for r, c in sorted(((r, c) for r in down for c in across), key=rank):
                quota = 1 if algo == "causal1122" and r % 4 < 2 else 2
                column_is_free = "notranspose" in algo or sum(keep[i][c] for i in down) < 2
                keep[r][c] = column_is_free and sum(keep[r][j] for j in across) < quota
    return torch.tensor(keep, dtype=torch.bool, device=x.device).view(rows, columns)


def mask_of(sparse):
    ones = torch.ones(sparse.shape, dtype=sparse.dtype, device=sparse.device)
    return sp24.sparsify24_like(ones, sparse, out_dense=True).bool()


def randn(*shape, on, grad=False, dtype=torch.float16):
    return torch.randn(shape, device=on).to(dtype).requires_grad_(grad)


def integers(*shape, on, grad=False, dtype=torch.float16):
    """Small enough that sums of their products are exact."""
    return torch.randint(-3, 4, shape, device=on).to(dtype).requires_grad_(grad)


def same(actual, expected):
    torch.testing.assert_close(actual.to_dense(), expected, rtol=0, atol=0, equal_nan=True)


def near(actual, expected, roundings=4):
    actual = actual.to_dense()
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).abs().max()
    assert error <= roundings * torch.finfo(actual.dtype).eps * expected.double().abs().max()


def whole_number_layer(on, **options):
    layer = sp24.Sparse24Linear(40, 24, device=on, dtype=torch.float16, **options)
    for parameter in layer.parameters():
        parameter.data = integers(*parameter.shape, on=on)
    return layer


def by_hand(layer, x):
    return F.linear(x, sp24.sparsify24(layer.weight, layer.algo, layer.gradient).to_dense(), layer.bias)
