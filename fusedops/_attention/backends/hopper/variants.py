"""The kernels of plain attention and decoding at a head size, for compiling ahead of time."""

from __future__ import annotations

import torch

from ...._runtime.compiler import Variant
from . import decode, jobs, modifiers, schedule
from .backward import passes as backward_passes
from .backward import plan as backward
from .backward import tiles as backward_tiles
from .backward.splits import INTO_PARTS, INTO_SUMS, UNSPLIT
from .forward import plan as forward
from .forward import tiles
from .ragged import plan as ragged
from .ragged.tiles import tiles_for


def variants(dtype: torch.dtype, head_dim: int, value_dim: int) -> list[Variant]:
    found = [schedule.TABLE, backward.prepare_variant(dtype, value_dim)]
    found += [backward.finish_variant(dtype, dim) for dim in (head_dim, value_dim)]
    found += [forward.variant(dtype, each) for each in tiles.forward_candidates(head_dim, value_dim)]
    found += [
        each for page in (0, 16) for each in decode.variants(dtype, head_dim, value_dim, 1, page, modifiers.PLAIN)
    ]
    ragged_tiles = tiles_for(head_dim, value_dim)
    for each in (ragged_tiles, ragged_tiles.for_prompts()):
        found += [ragged.variant(dtype, each._replace(paged=paged)) for paged in (False, True)]
        found += [jobs.plan_variant(each.job_shape, warps) for warps in jobs.PLAN_WARPS]
    found += [jobs.merge_variant(dtype, value_dim, modifiers.PLAIN, few_rows) for few_rows in (False, True)]
    for split_mode, deterministic in [(UNSPLIT, False), (INTO_SUMS, False), (UNSPLIT, True), (INTO_PARTS, True)]:
        passes = backward_tiles.possible_passes(head_dim, value_dim, deterministic=deterministic)
        found += [
            backward_passes.variant(dtype, each, split_mode, deterministic)
            for each in passes
            if each.over_keys or split_mode != INTO_PARTS
        ]
    return list(dict.fromkeys(found))
