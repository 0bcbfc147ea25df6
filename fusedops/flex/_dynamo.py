"""Takes a user's function through Dynamo. Importing this imports Dynamo.

Dynamo traces the function on scalar tensors to a graph of its own, whose inputs are all that it captures. When the
outer graph runs, or the next stage traces it, that graph comes back as an ordinary function, and takes the usual route.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention.functions import opaque
from .._attention.functions.records import Blocks, ScoreShape
from .._attention.routes import block_masks
from .._runtime.torch_private import side_effects_allowance, subgraph_operator
from . import _functions
from ._arguments import Mod, Request

torch.compiler.allow_in_graph(opaque.index)


def _as_function(graph: Any, *inputs: Any, stand_ins: list[Tensor]) -> tuple[Mod | None, ...]:
    """Dynamo believes that this gives the graph's results, of which the first is the function's."""

    def function(*scalars: Any) -> Any:
        given = dict(zip(map(id, stand_ins), scalars, strict=True))
        return graph(*(given.get(id(x), x) for x in inputs))[0]

    (output,) = graph.graph.find_nodes(op="output")
    return function, *[None] * (len(output.args[0]) - 1)


_capture = subgraph_operator("fusedops_capture", _as_function)
_with_side_effects = side_effects_allowance()


def _captured(function: Mod | None, dtype: torch.dtype, device: torch.device) -> Any:
    if function is None:
        return None

    def with_indexing(*scalars: Tensor) -> Any:
        with opaque.Indexing():
            return function(*[x.clone() for x in scalars])  # it may change them in place

    def on_scalars(*scalars: Tensor) -> Tensor:
        result = _with_side_effects(with_indexing, *scalars)  # entering a mode counts as one
        return result.clone() if isinstance(result, Tensor) else torch.full((), result, device=device)

    scalars = opaque.stand_ins(dtype, device)
    return _capture(on_scalars, *scalars, stand_ins=scalars)


def _is_stand_in(*functions: Any) -> bool:
    """Whether Dynamo is only asking for the shapes of the results."""
    return any(isinstance(function, Tensor) for function in functions)


def _stand_in_results(query: Tensor, value: Tensor, trains: bool) -> tuple[Tensor, ...]:
    batch, heads, length, _ = query.shape
    if _functions.heads_come_first(query):
        out = query.new_empty(batch, heads, length, value.shape[3])
    else:
        out = query.new_empty(batch, length, heads, value.shape[3]).transpose(1, 2)
    lse = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    return out.requires_grad_(trains).clone(), lse.requires_grad_(trains).clone(), lse.new_empty(2, *lse.shape)


@torch.compiler.allow_in_graph
def _attend(
    operands: list[Tensor],
    score_mod: Any,
    mask_mod: Any,
    lists: list[Tensor],
    block_size: list[int],
    scale: float | None,
    scoped: str,
) -> tuple[Tensor, ...]:
    query, key, value = operands
    if _is_stand_in(score_mod, mask_mod):
        learns = score_mod is not None and score_mod.requires_grad
        trains = torch.is_grad_enabled() and (learns or any(x.requires_grad for x in operands))
        return _stand_in_results(query, value, trains)
    blocks = Blocks.of(block_size, lists) if lists else None
    request = Request(query, key, value, score_mod, mask_mod, blocks, scale, scoped)
    out, lse, softmax_stats = _functions.attend(request)
    return out, lse, lse.new_empty(2, *lse.shape) if score_mod is None else softmax_stats


def attend(request: Request) -> Any:
    device, blocks = request.query.device, request.blocks
    return _attend(
        [request.query, request.key, request.value],
        _captured(request.score_mod, request.score_dtype, device),
        _captured(request.mask_mod, torch.bool, device),
        [] if blocks is None else blocks.tensors(),
        [] if blocks is None else [blocks.q_size, blocks.kv_size],
        request.scale,
        request.scoped,
    )


@torch.compiler.allow_in_graph
def _grid_from(
    mask_mod: Any, sizes: ScoreShape, block_size: tuple[int, int], device: torch.device, scoped: str
) -> Tensor:
    if _is_stand_in(mask_mod):
        return block_masks.new_grid(sizes, Blocks(*block_size), device)
    return _functions.grid_from(mask_mod, tuple(sizes), Blocks(*block_size), device, scoped)  # type: ignore[arg-type]


def grid_from(
    mask_mod: Mod, sizes: ScoreShape, block_size: tuple[int, int], device: torch.device, scoped: str
) -> Tensor:
    return _grid_from(_captured(mask_mod, torch.bool, device), sizes, block_size, device, scoped)
