"""The 8-bit forward pass beside cuDNN's FP8 and our bf16: time, and error against float64.

cuDNN is reached through `nvidia-cudnn-frontend`, which refuses a process that has loaded xFormers' CUDA 12 runtime.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fusedops

from .cases import SUITES, Case
from .results import Row
from .timing import Call, device_us

_FP8 = torch.float8_e4m3fn
_CAPTURED = {"GPT-2": "gpt2_heads.pt", "BERT": "bert_heads.pt"}
_FASTEST = functools.partial(fusedops.quantize_int8, fp8_product=True)


def _cudnn(tensors: Sequence[Tensor], causal: bool, largest_output: float) -> tuple[Callable[[], Tensor], float]:
    """A call on inputs with one scale each, and the scale of its FP8 output."""
    import cudnn

    sizes = [float(x.abs().max()) / 448 for x in tensors]
    data = [(x.float() / size).to(_FP8).transpose(1, 2) for x, size in zip(tensors, sizes, strict=True)]
    out = torch.empty_like(data[0])
    factors = [
        torch.full((1, 1, 1, 1), x, device="cuda") for x in (*sizes, 1 / 448, 448.0, 448 / largest_output, 0.0, 0.0)
    ]
    graph = cudnn.pygraph("fp8", cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT, cudnn.data_type.FLOAT)
    inputs = [graph.tensor(dim=x.shape, stride=x.stride(), data_type=x.dtype) for x in (*data, *factors[:6])]
    result, _, *maxima = graph.sdpa_fp8(
        *inputs, generate_stats=False, attn_scale=out.shape[3] ** -0.5, use_causal_mask=causal
    )
    for name, x in zip((result, *maxima), (out, *factors[6:]), strict=True):
        name.set_output(True).set_dim(x.shape).set_stride(x.stride()).set_data_type(x.dtype)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device="cuda")
    buffers = dict(zip((*inputs, *maxima, result), (*data, *factors, out), strict=True))

    def run() -> Tensor:
        graph.execute(buffers, workspace)
        return out.transpose(1, 2)

    return run, largest_output / 448


def _error(got: Tensor, expected: Tensor) -> float:
    return float((got.to(expected.dtype) - expected).norm() / expected.norm())


def attend(tensors: Sequence[Tensor], mask: Any = None) -> Tensor:
    q, k, v = tensors
    with fusedops.backend("hopper"):
        return fusedops.memory_efficient_attention_forward(q, k, v, mask)


def _check(name: str, got: Any, expected: Tensor, case: Case, bound: float = 0.1) -> None:
    if not (error := _error(got, expected)) < bound:
        raise AssertionError(f"{name} is wrong on {case}: relative error {error:.2g}")


def times() -> Iterator[Row]:
    """On inputs that are already quantised. Ours is INT8 with an FP8 second product."""
    for case in SUITES["long"][:18]:
        tensors, mask = case.tensors()[:3], case.mask(fusedops.fmha.attn_bias)
        expected = attend(tensors, mask).float()
        calls: dict[str, Call] = {
            "hopper": functools.partial(attend, _FASTEST(*tensors), mask),
            "our INT8": functools.partial(attend, fusedops.quantize_int8(*tensors), mask),
            "our FP8": functools.partial(attend, fusedops.quantize_fp8(*tensors), mask),
            "our bf16": functools.partial(attend, tensors, mask),
        }
        for name, call in calls.items():
            _check(name, call(), expected, case)
        theirs, size = _cudnn(tensors, case.causal, float(expected.abs().max()) * 1.1)
        _check("cuDNN", theirs().float() * size, expected, case)
        yield Row("forward", str(case).replace(" bf16", ""), device_us(calls | {"cuDNN": theirs}), case.flops)


def keyword_row(direction: str, case: Case, spread: float = 1) -> Row:
    q, k, v = (x.transpose(1, 2) for x in case.tensors()[:3])
    sdpa = functools.partial(
        fusedops.scaled_dot_product_attention, q * spread, k * spread, v, is_causal=case.causal, enable_gqa=True
    )
    calls: dict[str, Call] = {"hopper": functools.partial(sdpa, eight_bits=True), "16 bits": sdpa}
    _check("eight_bits", calls["hopper"](), sdpa().float(), case, 0.2)
    return Row(direction, f"{case}{', sharp' * (spread > 1)}", device_us(calls), case.flops)


OTHER_SHAPES = [
    Case(1, 40960, 24, 128),
    Case(2, 4608, 24, 128),
    Case(2, 17776, 30, 64),
    Case(1, 7001, 32, 128, causal=True, kv_heads=8, dtype=torch.float16),
]


def keyword_rows() -> Iterator[Row]:
    """`eight_bits=True`, which quantises in each call, and the quantising alone."""
    for case in SUITES["long"][:18]:
        yield keyword_row("unmasked" if case.length >= 4096 and not case.causal else "other", case)
    for case in OTHER_SHAPES:
        yield keyword_row("other", case)
    yield keyword_row("other", Case(2, 8192, 16, 128), spread=3)
    yield from quantising_rows()


def quantising_rows() -> Iterator[Row]:
    """The yardstick copies as many bytes as the fastest mode must read and write."""
    for dim in (64, 128, 256):
        case = Case(4, 4096, 2048 // dim, dim)
        tensors = case.tensors()[:3]
        source = torch.empty(9 * tensors[0].numel() // 2, dtype=torch.uint8, device="cuda")
        calls: dict[str, Call] = {
            "hopper": functools.partial(_FASTEST, *tensors),
            "our INT8": functools.partial(fusedops.quantize_int8, *tensors),
            "our FP8": functools.partial(fusedops.quantize_fp8, *tensors),
            "copy": source.clone,
        }
        yield Row("quantising", str(case), device_us(calls))


def _inputs(kind: str, keys: int) -> list[Tensor]:
    if kind in _CAPTURED:
        heads = torch.load(Path(__file__).parent.parent / "tests/data" / _CAPTURED[kind])
        q, k, v = heads[None].to("cuda", torch.bfloat16).unbind(2)
        chosen = torch.arange(keys, device="cuda") % k.shape[1]
        return [q.contiguous(), k[:, chosen], v[:, chosen]]
    tensors = [torch.randn(1, length, 4, 128, device="cuda") for length in (512, keys, keys)]
    if kind == "outliers":
        tensors = [x + 10 * torch.randn_like(x) * (torch.rand_like(x) < 1e-3) for x in tensors]
    if kind == "offset keys":
        tensors[1] += 4 * torch.randn(1, 1, 4, 128, device="cuda")
    return [x.bfloat16() for x in tensors]


def errors() -> Iterator[Row]:
    """In parts per thousand of the result's norm, and not microseconds."""
    torch.manual_seed(0)
    for kind in ("normal", "offset keys", "outliers", *_CAPTURED):
        for keys in (1024, 131072):
            q, k, v = tensors = _inputs(kind, keys)
            exact = fusedops.memory_efficient_attention_forward(q.double(), k.double(), v.double())
            theirs, size = _cudnn(tensors, False, float(exact.abs().max()) * 1.1)
            results = {
                "hopper": attend(_FASTEST(*tensors)),
                "our INT8": attend(fusedops.quantize_int8(*tensors)),
                "our FP8": attend(fusedops.quantize_fp8(*tensors)),
                "cuDNN": theirs().float() * size,
            }
            yield Row("error", f"{kind}, {keys} keys", {name: 1e3 * _error(x, exact) for name, x in results.items()})
