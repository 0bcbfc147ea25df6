"""Frozen 2:4 layers against dense ones, at the few tokens of a decoding step."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedops

from .results import Row
from .sparse24 import SHAPES, check_error
from .timing import Call, device_us, host_us

_TOKENS = (1, 8, 64)


class ModelSizes(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    cached_tokens: int


LLAMA_8B = ModelSizes(layers=32, width=4096, hidden=14336, heads=32, key_heads=8, cached_tokens=1024)


class Block(nn.Module):
    """A Llama block on one new token a sequence, without the rotary embedding. It overwrites the cache's last row."""

    cache: Tensor

    def __init__(self, sizes: ModelSizes, batch: int) -> None:
        super().__init__()
        self.sizes = sizes
        head_size = sizes.width // sizes.heads
        self.norm = nn.RMSNorm(sizes.width)
        self.qkv = nn.Linear(sizes.width, (sizes.heads + 2 * sizes.key_heads) * head_size, bias=False)
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)
        self.gate_and_up = nn.Linear(sizes.width, 2 * sizes.hidden, bias=False)
        self.down = nn.Linear(sizes.hidden, sizes.width, bias=False)
        self.register_buffer("cache", torch.randn(batch, 2 * sizes.key_heads, sizes.cached_tokens, head_size))

    def forward(self, x: Tensor) -> Tensor:
        projected = self.qkv(self.norm(x)).view(len(x), -1, 1, self.cache.shape[-1])
        query = projected[:, : self.sizes.heads]
        self.cache[:, :, -1:] = projected[:, self.sizes.heads :]
        key, value = self.cache.chunk(2, 1)
        x = x + self.out(fusedops.scaled_dot_product_attention(query, key, value, enable_gqa=True).flatten(1))
        gate, up = self.gate_and_up(self.norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def contenders(model: nn.Module, x: Tensor, fp8: bool = False) -> dict[str, Call]:
    """Both have the same pruned weights, and are checked against each other."""
    frozen = fusedops.sparse24.freeze(fusedops.sparsify_linears(model), fp8=fp8)
    dense = fusedops.sparse24.bake(copy.deepcopy(frozen))
    check_error("the frozen model", frozen(x), dense(x), epsilons=16 if fp8 else 8)
    return {"auto": functools.partial(frozen, x), "dense": functools.partial(dense, x)}


def decoding_step(sizes: ModelSizes, batch: int, device: str, dtype: torch.dtype, fp8: bool = False) -> dict[str, Call]:
    with torch.device(device):
        model = nn.Sequential(*(Block(sizes, batch).to(dtype) for _ in range(sizes.layers)))
        x = torch.randn(batch, sizes.width, dtype=dtype)
    return contenders(model, x, fp8)


def _product(tokens: int, width: int, hidden: int) -> dict[str, Call]:
    layer = nn.Linear(width, hidden, False, "cuda", torch.bfloat16)
    return contenders(layer, torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16))


def _in_graphs(calls: dict[str, Call]) -> dict[str, float]:
    replays: dict[str, Call] = {}
    for name, call in calls.items():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        replays[name] = graph.replay
    return device_us(replays)


@torch.no_grad()
def rows() -> Iterator[Row]:
    for width, hidden in dict.fromkeys(shape[1:] for shape in SHAPES):
        for tokens in _TOKENS:
            yield Row("product", f"{tokens}x{width}x{hidden} bf16", _in_graphs(_product(tokens, width, hidden)))
    for fp8, batch in itertools.product((False, True), _TOKENS):
        step = _in_graphs(decoding_step(LLAMA_8B, batch, "cuda", torch.bfloat16, fp8))
        yield Row("step", f"the blocks of Llama 8B, batch {batch}{', FP8' * fp8}", step)
    yield Row("host", "1x256x256 bf16", host_us(_product(1, 256, 256)))
