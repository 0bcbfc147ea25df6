import pytest
import torch
import torch.nn.functional as F

from fusedops import quantize_fp8, scaled_dot_product_attention

CASES = {
    "plain": ((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4), None, {"scale": 0.3}),
    "causal": ((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), None, {"is_causal": True}),
    "matrices": ((5, 8), (7, 8), (7, 8), (5, 7), {}),
    "three": ((3, 5, 8), (3, 7, 8), (3, 7, 8), (3, 1, 7), {}),
    "five": ((2, 4, 3, 5, 8), (2, 1, 3, 7, 8), (4, 3, 7, 8), (4, 1, 5, 7), {}),
    "one query head": ((1, 1, 5, 8), (2, 3, 7, 8), (2, 1, 7, 8), (1, 7), {}),
    "one key head": ((2, 3, 5, 8), (7, 8), (7, 8), None, {}),
    "groups": ((2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8), None, {"enable_gqa": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_means_what_pytorch_does(device, case):
    *shapes, mask_shape, options = CASES[case]
    leaves = [torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True) for shape in shapes]
    bias = mask_shape and torch.randn(mask_shape, device=device, dtype=torch.float64)
    for mask in (bias, None if bias is None else bias > 0):
        outs = [f(*leaves, mask, **options) for f in (scaled_dot_product_attention, F.scaled_dot_product_attention)]
        torch.testing.assert_close(*((out, torch.autograd.grad(out.square().sum(), leaves)) for out in outs))


def test_compiles():
    x, compiled = (
        torch.randn(2, 3, 5, 8),
        torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager"),
    )
    torch.testing.assert_close(
        compiled(x, x, x, is_causal=True), F.scaled_dot_product_attention(x, x, x, is_causal=True)
    )


@pytest.mark.parametrize("shape, words", [((2, 2, 7, 8), "enable_gqa"), ((3, 4, 7, 8), "broadcast"), ((8,), "2 dim")])
def test_bad_shapes(shape, words):
    with pytest.raises(ValueError, match=words):
        scaled_dot_product_attention(torch.ones(2, 4, 5, 8), torch.ones(shape), torch.ones(shape))


def test_a_scale_is_not_lost_in_silence():
    with pytest.raises(TypeError, match="ScaledTensors"):
        scaled_dot_product_attention(*quantize_fp8(*torch.ones(3, 1, 2, 4, 16)))


@pytest.mark.gpu
@pytest.mark.parametrize("with_mask", [False, True])
def test_float32_keeps_its_accuracy_where_tf32_is_allowed(monkeypatch, with_mask):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    leaves = [torch.randn(2, 4, 300, 64, device="cuda", requires_grad=True) for _ in range(3)]
    mask = torch.randn(300, 300, device="cuda") > -1 if with_mask else None
    out = scaled_dot_product_attention(*leaves, mask)
    exact = F.scaled_dot_product_attention(*(x.double() for x in leaves), mask).float()
    results = [(each, torch.autograd.grad(each.square().sum(), leaves)) for each in (out, exact)]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
