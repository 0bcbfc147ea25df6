"""A `ScaledTensor` keeps its scale, or raises."""

import copy
import io

import pytest
import torch

import fusedops
from fusedops import memory_efficient_attention as attention
from fusedops.fmha.common import ScaledTensor, pack_fp8_tensorwise_per_head


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


KEEPING = {
    "rows": lambda x: x[:, 2:7],
    "every other row": lambda x: x[:, ::2],
    "an entry": lambda x: x[1:],
    "a head": lambda x: x[:, :, 1],
    "channels": lambda x: x[..., :4],
    "an index": lambda x: x[:, torch.tensor([4, 0, 4])],
    "index_select": lambda x: x.index_select(2, torch.tensor([3, 1], device=x.device)),
    "transpose": lambda x: x.transpose(1, 2),
    "transposed twice": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "groups": lambda x: x.view(2, 9, 2, 2, 8),
    "packed": lambda x: x.reshape(1, 18, 4, 8),
    "expand": lambda x: x[:, :, :, None].expand(-1, -1, -1, 3, -1),
    "chunk": lambda x: x.chunk(2, 2)[1],
    "unbind": lambda x: x.unbind(0)[1],
    "clone": torch.clone,
    "detach": torch.detach,
    "data": lambda x: x.data,
    "cpu": lambda x: x.cpu(),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "float": lambda x: x.float(),
    "save": saved_and_loaded,
}


def scaled(scale_shape, device="cpu"):
    codes = torch.randn(2, 9, 4, 8, device=device).to(torch.float8_e4m3fn)
    return pack_fp8_tensorwise_per_head(codes, torch.rand(scale_shape, device=device) + 0.5, torch.float32)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("scale_shape", [(), (2, 4), (2, 2), (2, 9, 4)], ids=str)
def test_views_and_copies_keep_the_scale(device, scale_shape, inference):
    x = scaled(scale_shape, device)
    for name, operation in KEEPING.items():
        with torch.inference_mode(inference):
            result = operation(x)
        assert type(result) is ScaledTensor, name
        assert torch.equal(result.dequantize(), operation(x.dequantize())), name


@pytest.mark.parametrize(
    "operation",
    [
        torch.Tensor.tolist,
        torch.sum,
        lambda x: x * 2,
        lambda x: torch.cat([x, x]),
        lambda x: x.view(torch.uint8),
    ],
)
def test_other_operators_raise(operation):
    with pytest.raises((NotImplementedError, RuntimeError), match=r"ScaledTensor|tensor subclasses"):
        operation(scaled((2, 4)))


def sliced_attention(q, k, v):
    return attention(q, k[:, :5], v[:, :5])


def test_attention_on_slices_eager_and_compiled(device):
    inputs = torch.randn(3, 1, 9, 2, 64, device=device).half().unbind()
    quantized = fusedops.quantize_fp8(*inputs)
    expected = sliced_attention(*(x.dequantize() for x in quantized))
    torch._dynamo.reset()
    for got in (
        sliced_attention(*quantized),
        torch.compile(sliced_attention, fullgraph=True, backend="aot_eager")(*quantized),
        torch.compile(lambda *x: sliced_attention(*fusedops.quantize_fp8(*x)), fullgraph=True, backend="aot_eager")(
            *inputs
        ),
    ):
        assert (got - expected).norm() < 0.05 * expected.norm()
