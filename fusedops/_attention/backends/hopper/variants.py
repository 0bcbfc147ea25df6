"""The kernels of plain attention and decoding at a head size, for compiling ahead of time."""

from __future__ import annotations

import torch

from ...._runtime.compiler import Variant
from . import modifiers, schedule
from .backward import passes as backward_passes
from .backward import plan as backward
from .backward import tiles as backward_tiles
from .backward.splits import INTO_PARTS, INTO_SUMS, UNSHARED
from .decode import plan as decode
from .forward import plan as forward
from .forward import tiles


def variants(dtype: torch.dtype, head_dim: int, value_dim: int) -> list[Variant]:
    found = [schedule.TABLE, backward.prepare_variant(dtype, value_dim)]
    found += [backward.finish_variant(dtype, dim) for dim in (head_dim, value_dim)]
    found += [forward.variant(dtype, each) for each in tiles.forward_candidates(head_dim, value_dim)]
    found += [
        each for page in (0, 16) for each in decode.variants(dtype, head_dim, value_dim, 1, page, modifiers.PLAIN)
    ]
    for sharing, deterministic in [(UNSHARED, False), (INTO_SUMS, False), (UNSHARED, True), (INTO_PARTS, True)]:
        passes = [
            each
            for short in (False, True)
            for each in backward_tiles.backward_passes(head_dim, value_dim, short, deterministic=deterministic)
        ]
        if max(head_dim, value_dim) > 128:
            passes += backward_tiles.passes_with_stored_scores(head_dim, value_dim)
        found += [backward_passes.variant(dtype, each, sharing, deterministic) for each in passes]
    return list(dict.fromkeys(found))
