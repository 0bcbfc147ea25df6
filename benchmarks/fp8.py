"""The FP8 forward pass beside cuDNN's: time, and error against float64.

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

from .cases import SUITES
from .results import Row
from .timing import Call, device_us

_FP8 = torch.float8_e4m3fn
_GPT2 = Path(__file__).parent.parent / "tests/fmha/gpt2_heads.pt"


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


def _quantize_and_attend(tensors: Sequence[Tensor], mask: Any = None, rotate: bool = True) -> Tensor:
    return fusedops.memory_efficient_attention_forward(*fusedops.quantize_fp8(*tensors, rotate=rotate), mask)


def times() -> Iterator[Row]:
    attention: Any = fusedops.memory_efficient_attention_forward
    for case in SUITES["long"][:18]:
        tensors, mask = case.tensors()[:3], case.mask(fusedops.fmha.attn_bias)
        expected = attention(*tensors, attn_bias=mask).float()
        theirs, size = _cudnn(tensors, case.causal, float(expected.abs().max()) * 1.1)
        calls: dict[str, Call] = {
            "hopper": functools.partial(attention, *fusedops.quantize_fp8(*tensors), mask),
            "cuDNN": theirs,
            "with quantising": functools.partial(_quantize_and_attend, tensors, mask),
            "our bf16": functools.partial(attention, *tensors, attn_bias=mask),
        }
        with fusedops.backend("hopper"):
            for name, call in calls.items():
                if (
                    not (error := _error(torch.as_tensor(call()).float() * (size if name == "cuDNN" else 1), expected))
                    < 0.1
                ):
                    raise AssertionError(f"{name} is wrong on {case}: relative error {error:.2g}")
            row = Row("forward", str(case).replace(" bf16", ""), device_us(calls), case.flops)
        yield row


def _inputs(kind: str, keys: int) -> list[Tensor]:
    if kind == "GPT-2":
        q, k, v = torch.load(_GPT2)[None].to("cuda", torch.bfloat16).unbind(2)
        chosen = torch.arange(keys, device="cuda") % k.shape[1]
        return [q.contiguous(), k[:, chosen], v[:, chosen]]
    tensors = [torch.randn(1, length, 4, 128, device="cuda") for length in (512, keys, keys)]
    if kind == "outliers":
        tensors = [x + 10 * torch.randn_like(x) * (torch.rand_like(x) < 1e-3) for x in tensors]
    return [x.bfloat16() for x in tensors]


def errors() -> Iterator[Row]:
    """In parts per thousand of the result's norm, and not microseconds."""
    torch.manual_seed(0)
    for kind in ("normal", "outliers", "GPT-2"):
        for keys in (1024, 131072):
            q, k, v = tensors = _inputs(kind, keys)
            exact = fusedops.memory_efficient_attention_forward(q.double(), k.double(), v.double())
            theirs, size = _cudnn(tensors, False, float(exact.abs().max()) * 1.1)
            with fusedops.backend("hopper"):
                ours, unrotated = (_quantize_and_attend(tensors, rotate=rotate) for rotate in (True, False))
            rounded = (ours.float() / size).clamp(-448, 448).to(_FP8).float() * size
            results = {
                "hopper": ours,
                "cuDNN": theirs().float() * size,
                "rounded to FP8": rounded,
                "unrotated": unrotated,
            }
            yield Row("error", f"{kind}, {keys} keys", {name: 1e3 * _error(x, exact) for name, x in results.items()})
