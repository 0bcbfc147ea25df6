"""`cudnn` through `nvidia-cudnn-frontend`, for bottom-right masks, causal windows and head sizes above 128.

A graph is built once for each plan.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...._runtime.device import Device
from ...._runtime.launch import current_stream
from ...._runtime.selection import KernelUnavailable
from ... import _adapters as adapters
from ..._adapters import compact
from ..._capabilities import HALF, Backend, Capabilities, Feature
from ..._mask import Mask
from ..._problem import Backward, Forward, Grads, Operand, Outputs, Problem, Saved, Strides
from . import cudnn, packages

_lock = threading.Lock()
"""A handle has one stream at a time."""


def _missing(device: Device) -> str | None:
    if isinstance(found := packages.optional("cudnn"), str):
        return f"nvidia-cudnn-frontend {found}"
    return None if hasattr(found, "diagonal_alignment") else "nvidia-cudnn-frontend is older than 1.10"


@functools.cache
def _handle(index: int) -> Any:
    with torch.cuda.device(index):
        return packages.module("cudnn").create_handle()


class Graph:
    """Tensors are `[batch, length, heads, dim]`, and are passed to a call in the order in which they were declared."""

    def __init__(self, problem: Problem) -> None:
        self.api, self._index, self._tensors = packages.module("cudnn"), problem.device.ordinal, list[Any]()
        types = self.api.data_type
        self.graph = self.api.pygraph(
            io_data_type=types.HALF if problem.dtype == torch.float16 else types.BFLOAT16,
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=_handle(self._index),
        )

    def input(self, shape: Sequence[int], strides: Strides | None = None, **options: Any) -> Any:
        strides = strides or Operand.contiguous(tuple(shape)).strides
        self._tensors.append(self.graph.tensor(dim=_heads_first(shape), stride=_heads_first(strides), **options))
        return self._tensors[-1]

    def output(self, tensor: Any, shape: Sequence[int], strides: Strides | None = None) -> Any:
        strides = strides or Operand.contiguous(tuple(shape)).strides
        self._tensors.append(tensor.set_output(True).set_dim(_heads_first(shape)).set_stride(_heads_first(strides)))
        return tensor

    def build(self) -> None:
        with _lock, torch.cuda.device(self._index):
            self.graph.build([self.api.heur_mode.A, self.api.heur_mode.FALLBACK])
        self._workspace_bytes = self.graph.get_workspace_size()

    def __call__(self, *tensors: Tensor) -> None:
        workspace = tensors[0].new_empty(self._workspace_bytes, dtype=torch.uint8)
        addresses = {name: x.data_ptr() for name, x in zip(self._tensors, tensors, strict=True)}
        with _lock, torch.cuda.device(self._index):
            self.api.set_stream(_handle(self._index), current_stream(self._index))
            self.graph.execute(addresses, workspace.data_ptr(), handle=_handle(self._index))


def _heads_first(sizes: Sequence[int]) -> list[int]:
    return [sizes[0], sizes[2], sizes[1], sizes[3]]


def _layouts(problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...], Strides]:
    """The shape of the output, and the shape and strides of the LSE."""
    rows = (problem.batch, problem.q_len, problem.heads)
    return (*rows, problem.value_dim), (*rows, 1), (problem.heads * problem.q_len, 1, problem.q_len, 1)


def _start(problem: Problem) -> tuple[Graph, list[Any], dict[str, Any]]:
    graph, (left, right, bottom_right) = Graph(problem), problem.band
    inputs = [
        graph.input(shape, operand.strides) for shape, operand in zip(problem.shapes, problem.operands, strict=True)
    ]
    alignment = graph.api.diagonal_alignment
    options = {
        "attn_scale": problem.scale,
        "diagonal_alignment": alignment.BOTTOM_RIGHT if bottom_right else alignment.TOP_LEFT,
        "diagonal_band_left_bound": None if left is None else left + 1,
        "diagonal_band_right_bound": right,
    }
    return graph, inputs, options


def _declining(plan: Any) -> Any:
    """What cuDNN can build depends on its version and the card, and shows only in the attempt."""

    def attempt(problem: Problem) -> Any:
        try:
            return plan(problem)
        except Exception as error:
            raise KernelUnavailable(f"cuDNN could not build the graph ({type(error).__name__}: {error})") from error

    return attempt


@_declining
def _plan_forward(problem: Problem) -> Forward:
    (graph, inputs, options), (out_shape, *lse_layout) = _start(problem), _layouts(problem)
    results = graph.graph.sdpa(*inputs, generate_stats=True, **options)
    graph.output(results[0], out_shape)
    graph.output(results[1], *lse_layout).set_data_type(torch.float32)
    graph.build()

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Outputs:
        out, lse = q.new_empty(out_shape), q.new_empty(problem.batch, problem.heads, problem.q_len, dtype=torch.float32)
        graph(q, k, v, out, lse)
        return out, lse, ()

    return run


@_declining
def _plan_backward(problem: Problem) -> Backward:
    (graph, inputs, options), (out_shape, *lse_layout) = _start(problem), _layouts(problem)
    inputs += [graph.input(out_shape), graph.input(out_shape), graph.input(*lse_layout, data_type=torch.float32)]
    for gradient, shape in zip(graph.graph.sdpa_backward(*inputs, **options), problem.shapes, strict=True):
        graph.output(gradient, shape)
    graph.build()

    def run(saved: Saved) -> Grads:
        grads = [x.new_empty(x.shape) for x in saved[:3]]
        graph(*saved[:3], compact(saved.out), compact(saved.d_out), compact(saved.lse), *grads)
        return Grads(*grads)

    return run


def _band_fits(problem: Problem) -> str | None:
    left, right, _ = problem.band
    if right or (left is not None and right is None) or problem.may_have_empty_rows:
        return "takes only causal windows, and no row without keys"
    return None


def _head_sizes_fit(problem: Problem) -> str | None:
    sizes = (problem.head_dim, problem.value_dim)
    if max(sizes) > 128 and (problem.device.arch != 90 or sizes not in ((192, 128), (256, 256))):
        return "takes head sizes above 128 only on sm90, and only 192/128 and 256"
    return None


_FEATURES = frozenset({Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW, Feature.VALUE_DIM})
_RULES = (_band_fits, _head_sizes_fit)

BACKEND = Backend(
    "cudnn",
    Capabilities(_FEATURES, HALF, 256, (*cudnn.BACKEND.forward.rules, *_RULES)),
    Capabilities(_FEATURES, HALF, 256, (*cudnn.BACKEND.backward.rules, *_RULES)),
    functools.partial(adapters.adapted_forward, cudnn.STEPS, _plan_forward),
    functools.partial(
        adapters.adapted_backward,
        (*cudnn.STEPS, adapters.RepeatForGradientPerHead, adapters.LSEGradient),
        _plan_backward,
    ),
    cudnn.BACKEND.archs,
    _missing,
)
