"""The kernels of plain attention and decoding at a head size, for compiling ahead of time."""

from __future__ import annotations

import torch

from ...._runtime.compiler import Variant
from ...latent import ROTARY_DIM, VALUE_DIM
from . import decode, jobs, latent, modifiers, schedule
from .backward import in_halves
from .backward import passes as backward_passes
from .backward import plan as backward
from .backward import tiles as backward_tiles
from .backward.splits import INTO_PARTS, INTO_SUMS, UNSPLIT
from .forward import plan as forward
from .forward import tiles
from .halves import MOST_COLUMNS, Halves
from .ragged import plan as ragged
from .ragged.tiles import tiles_for

LATENT_SIZES = (VALUE_DIM + ROTARY_DIM, VALUE_DIM)


def _around_jobs(dtype: torch.dtype, value_dim: int, shape: jobs.JobShape) -> list[Variant]:
    """Returns the planners and the merges."""
    planners = [jobs.plan_variant(shape, warps) for warps in jobs.PLAN_WARPS]
    return planners + [jobs.merge_variant(dtype, value_dim, modifiers.PLAIN, few_rows) for few_rows in (False, True)]


def _forward_tiles(head_dim: int, value_dim: int) -> list[tiles.ForwardTiles]:
    return [each for causal in (False, True) for each in tiles.forward_candidates(head_dim, value_dim, causal=causal)]


def _in_halves(dtype: torch.dtype, head_dim: int, value_dim: int) -> list[Variant]:
    columns = Halves.of(value_dim).columns
    candidates = _forward_tiles(head_dim, columns)
    found = [forward.variant(dtype, each._replace(in_halves=columns < value_dim)) for each in candidates]
    steps = in_halves.steps_for(head_dim, value_dim)
    return found + [backward_passes.variant(dtype, step.tiles, UNSPLIT, False, in_chunks=True) for step in steps]


def _in_one_piece(dtype: torch.dtype, head_dim: int, value_dim: int) -> list[Variant]:
    found = [backward.finish_variant(dtype, head_dim, value_dim)]
    found += [forward.variant(dtype, each) for each in _forward_tiles(head_dim, value_dim)]
    found += [
        each for page in (0, 16) for each in decode.variants(dtype, head_dim, value_dim, 1, page, modifiers.PLAIN)
    ]
    for each in tiles_for(head_dim, value_dim).alternatives():
        found += [
            ragged.variant(dtype, each._replace(paged=paged, planning=planning))
            for planning in jobs.Planning
            for paged in (False, True)
            if not (paged and planning is jobs.Planning.EVEN)
        ]
        found += _around_jobs(dtype, value_dim, each.job_shape)
    for split_mode, deterministic in [(UNSPLIT, False), (INTO_SUMS, False), (UNSPLIT, True), (INTO_PARTS, True)]:
        passes = backward_tiles.possible_passes(head_dim, value_dim, deterministic=deterministic)
        found += [
            backward_passes.variant(dtype, each, split_mode, deterministic)
            for each in passes
            if each.over_keys or split_mode != INTO_PARTS
        ]
    return found


def variants(dtype: torch.dtype, head_dim: int, value_dim: int) -> list[Variant]:
    if (head_dim, value_dim) == LATENT_SIZES:
        kernels = [
            latent.variant(dtype, paged, latent.job_shape(planning=planning))
            for paged in (False, True)
            for planning in (jobs.Planning.ON_DEVICE, jobs.Planning.EVEN)
        ]
        return kernels + _around_jobs(dtype, value_dim, latent.job_shape())
    own = _in_halves if max(head_dim, value_dim) > MOST_COLUMNS else _in_one_piece
    found = [schedule.TABLE, backward.prepare_variant(dtype, value_dim), *own(dtype, head_dim, value_dim)]
    return list(dict.fromkeys(found))
