"""The route of `create_block_mask`: straight to its kernel, or through a registered operator when it is traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.tracing import needs_operator
from ..functions.blocks import lists_of
from ..functions.records import EMPTY_BLOCK, FULL_BLOCK, PARTIAL_BLOCK, Blocks, Function, Functions, ScoreShape
from ..plans import block_masks
from ..plans.block_masks import new_grid
from . import report_opaque
from .operators import LIBRARY

__all__ = ["classify", "lists", "new_grid"]

_NAME = "fusedops::_classify_blocks"


def _run(
    text: str,
    tensors: Sequence[Tensor],
    integers: Sequence[int],
    reals: Sequence[float],
    sizes: ScoreShape,
    block_size: Sequence[int],
    device: torch.device,
    scoped: str,
) -> Tensor:
    mask = Function(text, tuple(tensors), tuple(integers), tuple(reals))
    batch, heads, q_len, kv_len = sizes
    return block_masks.classify(mask, (batch, heads, q_len, kv_len), Blocks.of(block_size, ()), device, scoped)


def _shapes(*arguments: Any) -> Tensor:
    *_, sizes, block_size, device, _ = arguments
    return new_grid(sizes, Blocks(*block_size), device)


LIBRARY.define(
    f"{_NAME}(str text, Tensor[] tensors, SymInt[] integers, float[] reals, SymInt[] sizes, SymInt[] block_size, "
    "Device device, str scoped) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
LIBRARY.impl(_NAME, _run, "CompositeExplicitAutograd")
torch.library.register_fake(_NAME, _shapes, lib=LIBRARY)


def _lists(grid: Tensor, separate_full_blocks: bool) -> list[Tensor]:
    classes = [grid == PARTIAL_BLOCK, grid == FULL_BLOCK] if separate_full_blocks else [grid != EMPTY_BLOCK]
    return [x for each in classes for x in lists_of(each)]


def _list_shapes(grid: Tensor, separate_full_blocks: bool) -> list[Tensor]:
    shapes = (grid.shape[:-1], grid.shape) * (1 + separate_full_blocks)
    return [grid.new_empty(shape, dtype=torch.int32) for shape in shapes]


# A compiler would take far longer over its own kernels for the sorting than they could ever save.
LIBRARY.define("_block_lists(Tensor grid, bool separate_full_blocks) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
LIBRARY.impl("_block_lists", _lists, "CompositeExplicitAutograd")
torch.library.register_fake("fusedops::_block_lists", _list_shapes, lib=LIBRARY)


def lists(grid: Tensor, separate_full_blocks: bool) -> list[Any]:
    """Returns the counts and the indices of each row's partial blocks, and then those of its full ones or None."""
    run = torch.ops.fusedops._block_lists if needs_operator(grid) else _lists
    return [*run(grid, separate_full_blocks), None, None][:4]


def classify(mask: Function, sizes: ScoreShape, blocks: Blocks, device: torch.device, scoped: str) -> Tensor:
    """The class of each block, as uint8 `[batch, heads, rows, columns]`."""
    report_opaque(Functions(mask=mask), scoped)
    if not mask.text or not (needs_operator(*mask.tensors) or device.type == "meta"):
        return block_masks.classify(mask, sizes, blocks, device, scoped)
    function = (mask.text, [x.detach() for x in mask.tensors], list(mask.integers), list(mask.reals))
    return torch.ops.fusedops._classify_blocks(*function, sizes, [blocks.q_size, blocks.kv_size], device, scoped)
