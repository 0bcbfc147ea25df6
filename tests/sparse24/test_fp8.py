"""Products of FP8 codes, and layers that are frozen with them."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import fusedops
from fusedops import sparse24
from tests.support import sparse24_models as models

FP8 = torch.float8_e4m3fn


def assert_near(got, expected, tolerance):
    assert (got.cpu().double() - expected.cpu()).norm() <= tolerance * expected.norm()


def rounded(x):
    """Each row to FP8, in float64."""
    scales = x.float().abs().amax(-1, keepdim=True) / 448
    return (x.float() / scales).to(FP8).double() * scales


def check_gemm(device, rows, depth, columns, column_major=True):
    a = models.two_of_four(torch.randn(rows, -depth % 4 + depth))[:, :depth].to(device, FP8)
    b = torch.randn(depth, columns, device=device).to(FP8)
    a_scale, b_scale = torch.rand(rows, 1, device=device), torch.rand(1, columns, device=device)
    packed = sparse24._sparse24_sm90_cutlass_compress(a)
    given = b.t().contiguous().t() if column_major else b
    out = sparse24._sparse24_fp8_sm90_cutlass_gemm(*packed, given, a_scale=a_scale, b_scale=b_scale)
    assert out.dtype == torch.bfloat16 and out.is_contiguous()
    assert_near(out, a_scale * (a.double() @ b.double()) * b_scale, 3e-3)


@pytest.mark.parametrize("sizes, column_major", [((140, 288, 40), True), ((5, 37, 3), False)])
def test_xformers_product(on_any, sizes, column_major):
    check_gemm(on_any, *sizes, column_major)


@pytest.mark.hopper
@pytest.mark.parametrize("sizes", [(7000, 640, 3336), (512, 8192, 512)])
def test_large_products(sizes):
    check_gemm("cuda", *sizes)


def test_metadata_of_the_first_release():
    a = torch.tensor([[0, 1, 0, 2, 3, 4, 0, 0] * 4]).to(FP8)
    packed, mdata = torch.tensor([[1, 2, 3, 4] * 4]).to(FP8), torch.tensor([0b0100_1101] * 4, dtype=torch.uint8)
    out = sparse24._sparse24_fp8_sm90_cutlass_gemm(packed, mdata, torch.eye(32).to(FP8))
    assert torch.equal(out, a.bfloat16())


def frozen_layer(device, inputs=136, outputs=70):
    layer = fusedops.sparsify_linears(nn.Linear(inputs, outputs, device=device, dtype=torch.float16))
    weight = sparse24.bake(copy.deepcopy(layer)).weight.detach()
    return sparse24.freeze(layer, fp8=True), weight


@pytest.mark.parametrize("tokens", [3, 16, 50])
def test_a_layer_rounds_its_weights_and_many_tokens(on_any, tokens):
    layer, weight = frozen_layer(on_any)
    x = (torch.randn(tokens, 136) * torch.logspace(-2, 2, tokens)[:, None]).to(on_any, torch.float16)
    expected = F.linear(rounded(x) if tokens > 16 else x.double(), rounded(weight), layer.bias.double())
    out = layer(x.requires_grad_())
    assert_near(out, expected, 3e-3)
    assert_near(torch.autograd.grad(out.sum(), x)[0], rounded(weight).sum(0).expand_as(x), 2e-3)


def test_a_token_of_zeros_or_nan_stays_alone(on_any):
    layer, _ = frozen_layer(on_any)
    x = torch.randn(20, 136).to(on_any, torch.float16)
    x[0], x[1, 5] = 0, torch.nan
    out = layer(x)
    assert torch.equal(out[0], layer.bias) and out[1].isnan().all() and out[2:].isfinite().all()


def build(device="cpu"):
    return models.mlp(128, 256, 128, device=device, dtype=torch.bfloat16)


def test_it_is_small_and_passes_through_files_and_dtypes(device, tmp_path):
    model, x = fusedops.sparsify_linears(build(device)), torch.randn(30, 128, device=device).bfloat16()
    before = model(x)
    expected = sparse24.freeze(sparse24.freeze(model), fp8=True)(x)
    assert_near(expected, before.double(), 0.08)
    assert sum(x.nbytes for x in model.buffers()) < 0.34 * 2 * 2 * 128 * 256
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model")
    state = safetensors.torch.load_file(tmp_path / "model", device)
    other = sparse24.freeze(fusedops.sparsify_linears(build(device)), fp8=True)
    other.load_state_dict(state)
    for each in (
        other,
        sparse24.load_frozen(build(device), state),
        sparse24.load_frozen(build("meta"), state, assign=True),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model).type(torch.float32).bfloat16(),
        torch.compile(model, backend="aot_eager", fullgraph=True),
    ):
        assert torch.equal(each(x), expected)
    assert_near(sparse24.bake(model)(x[:9]), other(x[:9]).double(), 0.01)


def test_version_2_is_read_and_stored_as_version_4():
    state = {
        "format": torch.tensor([2, 1, 6]),
        "weight": torch.tensor([[[448, -112], [56, 0]]]).to(FP8),
        "positions": torch.tensor([[0b1101_1000]], dtype=torch.uint8),
        "largest": torch.tensor([2.0]),
    }
    layer = sparse24.load_frozen(nn.Linear(6, 1, bias=False), state)
    torch.testing.assert_close(layer.weight.clone(), torch.tensor([[2, 0, -0.5, 0, 0, 0.25]]))
    stored = layer.state_dict()
    assert stored["format"].tolist() == [4, 1, 6] and stored["scale_bits"].view(torch.float32) == 2 / 448
    assert stored["packed"].shape == (1, 16) and torch.equal(
        stored["packed"][0, :3].view(FP8).float(), torch.tensor([448, -112, 56.0])
    )


def test_the_two_kinds_of_frozen_layer_refuse_each_others_state():
    plain, fp8 = (sparse24.freeze(fusedops.sparsify_linears(build()), fp8=kind) for kind in (False, True))
    for model, other in ((plain, fp8), (fp8, plain)):
        for load in (model.load_state_dict, lambda state, model=model: sparse24.load_frozen(model, state)):
            with pytest.raises(RuntimeError, match=r"FP8, but the frozen layer"):
                load(other.state_dict())


@pytest.mark.hopper
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("tokens", [1, 9, 17, 33, 64, 65, 1000])
@pytest.mark.parametrize("inputs, outputs", [(4100, 1000), (2048, 6150)])
def test_every_kernel_of_a_frozen_layer(inputs, outputs, tokens, fp8):
    layer = fusedops.sparsify_linears(nn.Linear(inputs, outputs, device="cuda", dtype=torch.bfloat16))
    weight = sparse24.bake(copy.deepcopy(layer)).weight.detach()
    x = torch.randn(tokens, inputs, device="cuda", dtype=torch.bfloat16)
    operands = (rounded(x) if fp8 and tokens > 16 else x.double(), rounded(weight) if fp8 else weight.double())
    assert_near(sparse24.freeze(layer, fp8=fp8)(x), F.linear(*operands, layer.bias.double()), 5e-3 if fp8 else 2e-3)
