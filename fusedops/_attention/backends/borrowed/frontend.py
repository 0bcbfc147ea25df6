"""Builds and runs graphs of `nvidia-cudnn-frontend`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...._runtime.device import Device
from ...._runtime.dispatch import KernelUnavailable
from ...._runtime.torch_private import current_stream
from ...problem import Problem
from ...strides import Operand, Strides
from . import packages

_TYPES = {torch.float16: "HALF", torch.bfloat16: "BFLOAT16", torch.float8_e4m3fn: "FP8_E4M3"}
_lock = threading.Lock()
"""A handle has one stream at a time."""


def missing(device: Device) -> str | None:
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
            io_data_type=getattr(types, _TYPES[problem.dtype]),
            intermediate_data_type=types.FLOAT,
            compute_data_type=types.FLOAT,
            handle=_handle(self._index),
        )

    def input(self, shape: Sequence[int], strides: Strides | None = None, **options: Any) -> Any:
        strides = strides or Operand.contiguous(tuple(shape)).strides
        self._tensors.append(self.graph.tensor(dim=_heads_first(shape), stride=_heads_first(strides), **options))
        return self._tensors[-1]

    def operands(self, problem: Problem) -> list[Any]:
        return [self.input(shape, each.strides) for shape, each in zip(problem.shapes, problem.operands, strict=True)]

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


def layouts(problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...], Strides]:
    """The shape of the output, and the shape and strides of the LSE."""
    rows = (problem.batch, problem.q_len, problem.heads)
    return (*rows, problem.value_dim), (*rows, 1), (problem.heads * problem.q_len, 1, problem.q_len, 1)


def declining(plan: Any) -> Any:
    """What cuDNN can build depends on its version and the card, and shows only in the attempt."""

    def attempt(problem: Problem) -> Any:
        try:
            return plan(problem)
        except Exception as error:
            raise KernelUnavailable(f"cuDNN could not build the graph ({type(error).__name__}: {error})") from error

    return attempt
