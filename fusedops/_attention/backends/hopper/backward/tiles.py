"""The tile shapes of the backward pass, and the tables that pick them."""

from __future__ import annotations

from typing import Any, NamedTuple

from ....._runtime.compiler import Constants
from ....._runtime.device import HOPPER
from ....problem import Problem
from ..modifiers import PLAIN, Flags
from ..tile_basics import BOOKKEEPING_BYTES, for_size, named_constants, registers, row_bytes, slab_for

NO_DQ, DQ_SUMMED, DQ_IN_PLACE = range(3)
RECOMPUTED, STORED, LOADED = range(3)
_SELECTOR_BYTES, _WHOLE_SELECTORS_BYTES, _SHORTER_QUEUE_BYTES = 256, 128 + 2048, 448


class BackwardTiles(NamedTuple):
    head_dim: int
    value_dim: int
    slab: int
    groups: int = 2
    """Math warpgroups, of 64 fixed rows each."""
    stream_rows: int = 64
    fixed_stages: int = 1
    fused_dq: int = NO_DQ
    fixed_in_registers: int = 0
    """How many of the two fixed operands."""
    parts: int = 1
    """How many groups share 64 rows of dQ, by columns."""
    ping_pong: bool = False
    over_keys: bool = True
    gradient1: bool = True
    gradient2: bool = True
    flags: Flags = PLAIN
    held_steps: int = 0
    """Without `fixed_in_registers`: how many steps of 16 columns of the first fixed operand are."""
    skips: bool = False
    """A group leaves out the products of a tile that it does not see."""
    scores: int = RECOMPUTED
    folded: bool = False
    """Whether the products subtract the statistics: see `csrc/fmha/backward/folded.cuh`."""
    held_selectors: int = 2
    """How many of the two operands that this takes are in registers."""
    shares_first: bool = False
    """A group shares its dS before it issues the products that read it."""
    rounds_early: bool = True
    """Finished sums of dQ are rounded within the kernel, unless the helpers have no time to count them."""

    def constants(self) -> Constants:
        """The stream gets as many stages as fit. Two or three do equally well, and prefetching to L2 gains nothing."""
        first, second = row_bytes(self.head_dim, self.slab), row_bytes(self.value_dim, self.slab)
        fixed = first + second * (self.gradient1 or self.scores == STORED)
        if self.scores == LOADED:  # a square of dS for each group takes the place of the second operand
            fixed, second = 0, 128 * self.groups
        bookkeeping = BOOKKEEPING_BYTES - _SHORTER_QUEUE_BYTES * (self.fused_dq == DQ_SUMMED)
        bookkeeping += _SELECTOR_BYTES * (self.held_selectors < 2)
        used = self.fixed_stages * self.groups * 64 * fixed + bookkeeping
        if self.fused_dq:
            used += 2 * self.stream_rows * self.groups * 128
            used += 2 * 256 * self.head_dim if self.fused_dq == DQ_SUMMED else 2 * self.stream_rows * second
        statistics = 16 if self.folded else 12 if self.flags.bias or self.flags.score is not None else 8
        stage = self.stream_rows * (first + second + statistics + 128 * self.groups * self.flags.bias)
        cells = 16 * self.groups * self.flags.tiled
        stage += cells
        stages = min((HOPPER.shared_bytes - used) // stage, 4)
        if stages < 2:
            raise ValueError(f"{self} does not fit in shared memory")
        used += stages * stage
        used += max(self._least_bytes_after_statistics() - bookkeeping - stages * cells, 0)
        out_bytes = self.stream_rows * second * (self.fused_dq == DQ_IN_PLACE)
        more_out = 2 if used + 2 * out_bytes <= HOPPER.shared_bytes else 0
        sizes = (("STREAM_STAGES", stages), ("OUT_STAGES", 2 + more_out), ("SHARED_BYTES", used + more_out * out_bytes))
        return named_constants(self) + sizes + registers(self.groups, self._producer_registers())

    def _least_bytes_after_statistics(self) -> int:
        """For the sake of compute-sanitizer: see `csrc/fmha/backward/folded.cuh`."""
        if not self.folded:
            return 0
        return max(16 * self.stream_rows, _WHOLE_SELECTORS_BYTES * (self.held_selectors < 2))

    def _producer_registers(self) -> int:
        """The least with which it does not spill."""
        if self.fused_dq or self.flags.per_score or self.flags.tiled or self.scores == LOADED:
            return 32
        has_one_key_gradient = self.over_keys and self.gradient1 != self.gradient2
        return 32 if has_one_key_gradient and (self.slab == 32 or self.head_dim <= 128) else 24


_LONG_BACKWARD: dict[int, dict[str, Any]] = {
    40: {"stream_rows": 128, "shares_first": True, "rounds_early": False},
    64: {"groups": 3, "fixed_stages": 2, "skips": True, "held_selectors": 0, "held_steps": 1, "rounds_early": False},
    96: {"fixed_in_registers": 1, "rounds_early": False},
    128: {"shares_first": True, "skips": True},
}
_LONG_WITH_MODIFIERS: dict[int, dict[str, Any]] = {
    40: {"fixed_in_registers": 2},
    64: {"fixed_in_registers": 2, "fixed_stages": 2},
    128: {},
}
"""With a bias, or with several modifiers. One alone leaves the registers for faster shapes."""
_LONG_WITH_SOFTCAP_OR_ALIBI: dict[int, dict[str, Any]] = {
    40: {"fixed_in_registers": 2},
    64: {"groups": 3, "fixed_stages": 2, "skips": True},
    80: {"fixed_in_registers": 1},
    96: {},
    128: {"shares_first": True},
}
_LONG_WITH_DROPOUT = _LONG_WITH_SOFTCAP_OR_ALIBI | {64: _LONG_WITH_MODIFIERS[64]}
"""It gains nothing from a third group."""
_SHORT_BACKWARD: dict[int, dict[str, Any]] = {
    64: {"fixed_stages": 2, "fixed_in_registers": 2},
    80: {"fixed_stages": 2, "fixed_in_registers": 1},
    96: {"fixed_stages": 2},
    128: {"ping_pong": True},
}
_MOST_WAITING_ROWS = 1024
_WIDE_BACKWARD: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {
    192: ({"stream_rows": 64, "fixed_stages": 2, "ping_pong": True}, {"stream_rows": 80, "ping_pong": True}),
    256: ({"stream_rows": 80, "ping_pong": True}, {"stream_rows": 48}),
}
"""For the pass that makes dV, and for those that make dK and dQ."""
MOST_COLUMNS_TOGETHER = 320
"""Of dK and dV, for which one pass has the registers."""


def _plain_wide_passes(base: BackwardTiles) -> tuple[BackwardTiles, ...]:
    """Up to size 192 and without modifiers, the first fixed operand stays in registers."""
    held = base._replace(fixed_in_registers=1, ping_pong=True)
    queries = held._replace(over_keys=False, gradient2=False)
    if base.head_dim + base.value_dim <= MOST_COLUMNS_TOGETHER:
        return base._replace(stream_rows=48, ping_pong=True), queries
    return held._replace(gradient1=False, stream_rows=96), held._replace(gradient2=False), queries


def _wide_passes(base: BackwardTiles) -> tuple[BackwardTiles, ...]:
    widest = max(base.head_dim, base.value_dim)
    if widest <= 192 and not base.flags.per_score:
        return _plain_wide_passes(base)
    values, others = for_size(_WIDE_BACKWARD, widest)
    if base.flags.bias:  # its tiles come in slabs of 64 columns, and take shared memory
        values = others = {"ping_pong": True} if widest <= 192 else {"groups": 1}
    elif not base.flags.per_score:
        steps = base.head_dim // 16
        values, others = values | {"held_steps": min(steps, 8)}, others | {"held_steps": min(steps, 6)}
    keys = base._replace(gradient2=False, **others)
    return base._replace(gradient1=False, **values), keys, keys._replace(over_keys=False)


_STORING_ROWS_AND_HELD_STEPS = {128: (64, 12), 192: (64, 8), 256: (48, 6)}
"""By the size of V, whose gradient takes the registers."""


def passes_with_stored_scores(head_dim: int, value_dim: int, flags: Flags = PLAIN) -> tuple[BackwardTiles, ...]:
    """Five products: three for dV and dS, and one each for dK and dQ."""
    base = BackwardTiles(head_dim, value_dim, slab_for(head_dim, value_dim))
    rows, held_steps = for_size(_STORING_ROWS_AND_HELD_STEPS, value_dim)
    storing = base._replace(
        stream_rows=rows if head_dim <= 192 else 48,
        ping_pong=True,
        gradient1=False,
        flags=flags,
        held_steps=0 if flags.per_score else min(held_steps, head_dim // 16),
        scores=STORED,
    )
    keys = base._replace(gradient2=False, scores=LOADED)
    return storing, keys, keys._replace(over_keys=False)


def _passes_with_functions(base: BackwardTiles, deterministic: bool) -> tuple[BackwardTiles, ...]:
    """These stream one tile of the mask at a time. Under a tile mask, jobs could not add to dQ in a fixed order."""
    widest, flags = max(base.head_dim, base.value_dim), base.flags
    apart = base._replace(ping_pong=True)
    if widest > 128:
        keys = (apart if widest <= 192 else base._replace(groups=1))._replace(gradient2=False)
        return apart._replace(gradient1=False), keys, keys._replace(over_keys=False)
    if deterministic and flags.tiled:
        return apart, apart._replace(over_keys=False, gradient2=False)
    fused = base._replace(fused_dq=DQ_SUMMED, parts=2 if base.head_dim > 96 else 1)
    if flags.per_score:
        return (fused,)
    return (fused._replace(skips=True, folded=True)._replace(**for_size(_LONG_BACKWARD, max(widest, 64))),)


def _long_pass(base: BackwardTiles) -> BackwardTiles:
    widest, flags = max(base.head_dim, base.value_dim), base.flags
    summing = base._replace(fused_dq=DQ_SUMMED)
    if not flags.per_score:
        return summing._replace(folded=True, **for_size(_LONG_BACKWARD, widest))
    if widest <= 40 and not (flags.softcap or flags.bias):
        return summing._replace(stream_rows=128, ping_pong=True)
    if flags.bias or flags.softcap + flags.alibi + flags.dropout > 1:
        return summing._replace(**for_size(_LONG_WITH_MODIFIERS, widest))
    return summing._replace(**for_size(_LONG_WITH_DROPOUT if flags.dropout else _LONG_WITH_SOFTCAP_OR_ALIBI, widest))


def backward_passes(
    head_dim: int, value_dim: int, short: bool, flags: Flags = PLAIN, deterministic: bool = False
) -> tuple[BackwardTiles, ...]:
    base = BackwardTiles(head_dim, value_dim, slab_for(head_dim, value_dim), flags=flags)
    if flags.has_functions:
        return _passes_with_functions(base, deterministic)
    widest, short = max(head_dim, value_dim), short and not flags.bias
    if widest > 128:
        return _wide_passes(base)
    if flags.bias and widest > 96:  # the bias takes the shared memory that making dQ on the way would
        base = base._replace(ping_pong=True)
        return base, base._replace(over_keys=False, gradient2=False)
    if short:
        fused = base._replace(fused_dq=DQ_IN_PLACE, **for_size(_SHORT_BACKWARD, widest))
        if flags.per_score:
            fused = fused._replace(fixed_in_registers=2 * (widest <= 64), ping_pong=False)
    else:
        fused = _long_pass(base)
        if deterministic and widest > 96:  # it would spill
            fused = fused._replace(shares_first=False)
    return (fused._replace(parts=2) if head_dim > 96 else fused,)


def passes_for(problem: Problem) -> tuple[BackwardTiles, ...]:
    # A whole head is a coarse job.
    many_heads = (problem.sequences or problem.batch) * problem.kv_heads >= 3 * problem.device.multiprocessors
    short = problem.max_kv_len <= (384 if many_heads else 256)
    if problem.packing is not None and problem.max_kv_len > 128:  # every block keeps room for the longest one's dQ
        short = short and problem.max_q_len <= _MOST_WAITING_ROWS
    return backward_passes(problem.head_dim, problem.value_dim, short, Flags.of(problem, True), problem.deterministic)
