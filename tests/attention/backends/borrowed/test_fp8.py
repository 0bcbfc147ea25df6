"""cuDNN's and FlashAttention-3's FP8 kernels: against stand-ins of their interfaces, and for real where installed."""

import types

import pytest
import torch

import fusedops
from fusedops._attention.backends.borrowed import flash3, frontend
from fusedops._attention.call import Options
from fusedops._attention.plans import planning
from fusedops._runtime.device import Device
from fusedops.fmha._lowering import lower
from fusedops.fmha.common import pack_fp8_tensorwise_per_head
from tests.support.attention import BF16, dense_bias, plain_attention
from tests.support.masks import BANDS
from tests.support.stand_ins import Kernel

FP8 = torch.float8_e4m3fn
SCHEMA = """fwd(Tensor q, Tensor k, Tensor v, Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None,
float? softmax_scale=None, int window_size_left=-1, int window_size_right=-1, int num_splits=0) -> (Tensor, Tensor)"""


def inputs(device, *shapes):
    """FP8 tensors with scales of those shapes, and the values that they stand for."""
    data = [torch.randn(2, length, heads, 64, device=device).to(FP8) for length, heads in ((70, 4), (90, 2), (90, 2))]
    scales = (torch.rand(shape, device=device) + 0.5 for shape in shapes)
    scaled = [pack_fp8_tensorwise_per_head(x, scale, BF16) for x, scale in zip(data, scales, strict=False)]
    return scaled or data, [x.dequant_func(x.float(), x.scale) for x in scaled] or [x.float() for x in data]


def check(backend, given, real, mask):
    with fusedops.backend(backend):
        out, lse = fusedops.memory_efficient_attention_partial(*given, mask)
    exact, exact_lse = plain_attention(*(x.double() for x in real), dense_bias(mask, *real[:2]))
    # The weights and, from cuDNN, the result are each rounded to FP8, which costs up to 1/16 and typically 3%.
    assert out.dtype == BF16 and (out - exact).norm() < exact.norm() / 16
    torch.testing.assert_close(lse.double(), exact_lse, atol=0.02, rtol=0.01)


@pytest.fixture
def hopper(card):
    card(Device("cuda", 0, "H100", 90, 132, 91900))


@pytest.fixture
def flash3_dtypes(hopper, monkeypatch):
    """Those that the stand-in was called with."""
    if hasattr(torch.ops.flash_attn_3, "fwd"):
        pytest.skip("the real operator is registered")
    seen = []

    def forward(q, k, v, of_q=None, of_k=None, of_v=None, scale=None, left=-1, right=-1, splits=0):
        seen.append(q.dtype)
        real = []
        for x, descale in ((q, of_q), (k, of_k), (v, of_v)):
            descale = torch.ones(len(k), k.shape[2]) if descale is None else descale
            assert descale.shape == (len(k), k.shape[2]) and descale.dtype == torch.float32
            real.append(x.float() * descale.repeat_interleave(x.shape[2] // k.shape[2], 1)[:, None, :, None])
        out, lse = Kernel(*real, None, (left, right, True), scale).forward()
        return out.bfloat16(), lse

    monkeypatch.setattr(flash3, "_build_has_fp8", lambda *_: True)
    with torch.library._scoped_library("flash_attn_3", "FRAGMENT") as library:
        library.impl(library.define(SCHEMA.replace("\n", " ")), forward, "CPU")
        yield seen


@pytest.mark.parametrize("band", ["causal", "two-sided"])
@pytest.mark.parametrize(
    "shapes, dtype", [([], FP8), ([(2, 2), (), (1, 2)], FP8), ([(2, 4), (), ()], BF16), ([(), (), (2, 90, 2)], BF16)]
)
def test_flash3(flash3_dtypes, band, shapes, dtype):
    check("flash3", *inputs("cpu", *shapes), BANDS[band])
    assert flash3_dtypes == [dtype]


def test_flash3_gets_fp8_only_by_name_and_if_built_with_it(flash3_dtypes, monkeypatch):
    given, real = inputs("cpu")
    monkeypatch.setenv("FUSEDOPS_DISABLE", "hopper")
    fusedops.memory_efficient_attention(*given)
    monkeypatch.setattr(flash3, "_build_has_fp8", lambda *_: False)
    check("flash3", given, real, None)
    assert flash3_dtypes == [BF16, BF16]


class Graph(frontend.Graph):
    """Takes its tensors in the order of `sdpa_fp8`."""

    def __init__(self, problem):
        node = types.SimpleNamespace(set_data_type=lambda _: None)
        self.graph = types.SimpleNamespace(sdpa_fp8=lambda *_, **options: vars(self).update(options) or [node] * 4)
        self.input = self.output = lambda *_, **__: node
        self.build = lambda: None

    def __call__(self, q, k, v, of_q, of_k, of_v, of_weights, to_weights, to_out, out, lse, most_weight, most_out):
        real = (x.float() * scale.item() for x, scale in ((q, of_q), (k, of_k), (v, of_v * of_weights * to_weights)))
        result, lse[:] = Kernel(*real, None, (-1, 0 if self.use_causal_mask else -1, False), self.attn_scale).forward()
        out.copy_((result * to_out).clamp(-448, 448))


@pytest.mark.parametrize("band", ["full", "causal"])
@pytest.mark.parametrize("shapes", [[], [(), (), (2, 2)]], ids=str)
def test_cudnn(hopper, monkeypatch, band, shapes):
    monkeypatch.setattr(frontend.packages, "optional", lambda _: types.SimpleNamespace(diagonal_alignment=None))
    monkeypatch.setattr(frontend, "Graph", Graph)
    check("cudnn", *inputs("cpu", *shapes), BANDS[band])


@pytest.mark.hopper
@pytest.mark.parametrize("backend", ["cudnn", "flash3"])
@pytest.mark.parametrize("band", ["full", "causal"])
def test_on_the_gpu(backend, band):
    given, real = inputs("cuda", (), (), (2, 2))
    call = lower(*given, None)
    if not planning.BACKENDS[backend].takes_quantized(planning.kind_of(call, Options(scoped=backend)).problem(call)):
        pytest.skip(f"{backend} is not installed with FP8")
    check(backend, given, real, BANDS[band])
