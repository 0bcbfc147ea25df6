"""Takes a large boolean bias as a tile mask, so that the kernels skip the tiles that it hides."""

from __future__ import annotations

import torch
from torch import Tensor

from ....._runtime.arithmetic import ceil_div
from ....adapters import Adapter
from ....call import Call
from ....functions import partial_count
from ....functions.records import Blocks, Functions
from ....functions.tracing import trace
from ....mask import FULL
from ....problem import Problem
from .. import tuning


def _gains(problem: Problem) -> bool:
    bias = problem.bias
    if bias is None or bias.dtype != torch.bool or problem.dropout or problem.is_quantized:
        return False
    if not problem.modifiers.has_only("bias", "softcap", "sinks"):
        return False
    # One that is the same for all queries is small, and its bits must not be large.
    masks = (problem.batch if bias.strides[0] else 1) * (problem.heads if bias.strides[1] else 1)
    bits = masks * problem.q_len * problem.kv_len
    fits = all(bias.strides[2:]) or ceil_div(bits, 8) <= partial_count.CHEAP_BYTES
    return (
        fits
        and problem.q_len >= tuning.LEAST_QUERIES_FOR_TILES
        and problem.q_len * problem.kv_len >= tuning.LEAST_SCORES_FOR_TILES
    )


class BooleanBias(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if not _gains(problem):
            return
        assert problem.bias is not None
        bias, band, shift = problem.bias, problem.band, problem.band.shift(problem.q_len, problem.kv_len)
        sizes = (problem.batch, problem.heads, problem.q_len, problem.kv_len)
        like = torch.empty_strided(sizes, bias.strides, dtype=torch.bool, device="meta")

        def mask_mod(*places: Tensor) -> Tensor:
            _, _, query, key = places
            visible = like[tuple(place if stride else 0 for place, stride in zip(places, bias.strides, strict=True))]
            return visible if band.right is None else visible & (key <= query + (shift + band.right))

        self._sizes = sizes
        self._functions = Functions(None, trace(mask_mod, torch.bool, like.device), Blocks()).lowered(sizes)
        modifiers = problem.modifiers._replace(bias=None, functions=self._functions.signature)
        self.inner = problem._replace(band=FULL, modifiers=modifiers)

    def inputs(self, call: Call) -> Call:
        bias, mask = call.modifiers.bias, self._functions.mask
        assert bias is not None and mask is not None
        functions = self._functions._replace(mask=mask._replace(tensors=(bias.expand(self._sizes),)))
        return call._replace(modifiers=call.modifiers._replace(bias=None, functions=functions))
