"""The forms of the backward pass, and the tile shapes that each one launches.

`python -m benchmarks.tune` measures candidates for the tables. `docs/kernels.md` explains the forms.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from ....._runtime.compiler import Constants
from ....._runtime.device import HOPPER
from ....problem import Problem
from .. import tuning
from ..modifiers import PLAIN, Flags
from ..tile_basics import BOOKKEEPING_BYTES, for_size, named_constants, registers, row_bytes, slab_for

NO_DQ, DQ_SUMMED, DQ_IN_PLACE = range(3)
RECOMPUTED, STORED, LOADED, WEIGHTS_STORED, WEIGHTS_REPLACED = range(5)
_SELECTOR_BYTES, _WHOLE_SELECTORS_BYTES, _SHORTER_QUEUE_BYTES = 256, 128 + 2048, 512


class Form(enum.Enum):
    """The forms differ in how they make dQ. All of the kernel's constants follow from one, with the sizes and flags."""

    SHORT = enum.auto()
    """A job has all the keys of a head, so it writes dQ itself."""
    LONG = enum.auto()
    """A job has one tile of keys, and adds its part of dQ to float32 sums."""
    TWO_PASS = enum.auto()
    """One pass over keys makes dK and dV, and one over queries makes dQ. It serves head sizes up to 128."""
    WIDE = enum.auto()
    """Above head size 128 the registers hold fewer gradients, so two or three passes each compute the scores."""
    STORED = enum.auto()
    """Above head size 128, the pass that makes dV stores dS, from which dK and dQ are one product each."""


class BackwardTiles(NamedTuple):
    """The constants of one launch. `csrc/fmha/backward/config.cuh` defines each under its name in capitals."""

    head_dim: int
    value_dim: int
    slab: int
    groups: int = 2
    stream_rows: int = 64
    fixed_stages: int = 1
    fused_dq: int = NO_DQ
    fixed_in_registers: int = 0
    parts: int = 1
    ping_pong: bool = False
    over_keys: bool = True
    dk_or_dq: bool = True
    dv: bool = True
    flags: Flags = PLAIN
    register_steps: int = 0
    skips: bool = False
    scores: int = RECOMPUTED
    statistics_in_product: bool = False
    selectors_in_registers: int = 2
    publish_ds_first: bool = False
    convert_dq_early: bool = True

    def constants(self) -> Constants:
        """The stream gets as many stages as fit. Two or three do equally well, and prefetching to L2 gains nothing."""
        first, second = row_bytes(self.head_dim, self.slab), row_bytes(self.value_dim, self.slab)
        fixed = first + second * (self.dk_or_dq or self.scores == STORED)
        if self.scores == LOADED:  # a square of dS for each group takes the place of the second operand
            fixed, second = 0, 128 * self.groups
        bookkeeping = BOOKKEEPING_BYTES - _SHORTER_QUEUE_BYTES * (self.fused_dq == DQ_SUMMED or self.flags.listed)
        bookkeeping += _SELECTOR_BYTES * (self.selectors_in_registers < 2)
        used = self.fixed_stages * self.groups * 64 * fixed + bookkeeping
        if self.fused_dq:
            used += 2 * self.stream_rows * self.groups * 128
            used += 2 * 256 * self.head_dim if self.fused_dq == DQ_SUMMED else 2 * self.stream_rows * second
        statistics = 16 if self.statistics_in_product else 12 if self.flags.bias or self.flags.score is not None else 8
        statistics += 16 * (self.flags.listed and self.scores == STORED)
        step = (self.stream_rows, 64 * self.groups)
        stage = self.stream_rows * (first + second + statistics)
        stage += self.flags.bias_bytes(*(step if self.over_keys else step[::-1]))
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

    def may_overlap(self, earlier: BackwardTiles) -> bool:
        """Whether this pass reads nothing of the one before it. Under a tile mask, other kernels lie between them."""
        return self.scores == earlier.scores and not self.flags.tiled

    def _least_bytes_after_statistics(self) -> int:
        """compute-sanitizer needs this spare memory: see `csrc/fmha/backward/statistics_in_product.cuh`."""
        if not self.statistics_in_product:
            return 0
        return max(16 * self.stream_rows, _WHOLE_SELECTORS_BYTES * (self.selectors_in_registers < 2))

    def _producer_registers(self) -> int:
        """Returns the least with which it does not spill."""
        if self.fused_dq or self.flags.per_score or self.flags.tiled or self.flags.listed or self.scores == LOADED:
            return 32
        has_one_key_gradient = self.over_keys and self.dk_or_dq != self.dv
        return 32 if has_one_key_gradient and (self.slab == 32 or self.head_dim <= 128) else 24


_LONG_BACKWARD: dict[int, dict[str, Any]] = {
    40: {"stream_rows": 128, "publish_ds_first": True, "convert_dq_early": False},
    64: {
        "groups": 3,
        "fixed_stages": 2,
        "skips": True,
        "selectors_in_registers": 0,
        "register_steps": 1,
        "convert_dq_early": False,
    },
    96: {"fixed_in_registers": 1, "convert_dq_early": False},
    128: {"publish_ds_first": True, "skips": True},
}
_LONG_WITH_MODIFIERS: dict[int, dict[str, Any]] = {
    40: {"fixed_in_registers": 2},
    64: {"fixed_in_registers": 2, "fixed_stages": 2},
    128: {},
}
"""These serve a bias, or several modifiers. One alone leaves the registers for faster shapes."""
_LONG_WITH_SOFTCAP_OR_ALIBI: dict[int, dict[str, Any]] = {
    40: {"fixed_in_registers": 2},
    64: {"groups": 3, "fixed_stages": 2, "skips": True},
    80: {"fixed_in_registers": 1},
    96: {},
    128: {"publish_ds_first": True},
}
_LONG_WITH_DROPOUT = _LONG_WITH_SOFTCAP_OR_ALIBI | {64: _LONG_WITH_MODIFIERS[64]}
"""It gains nothing from a third group."""
_SHORT_BACKWARD: dict[int, dict[str, Any]] = {
    64: {"fixed_stages": 2, "fixed_in_registers": 2},
    80: {"fixed_stages": 2, "fixed_in_registers": 1},
    96: {"fixed_stages": 2},
    128: {"ping_pong": True},
}
_WIDE_BACKWARD: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {
    192: ({"stream_rows": 64, "fixed_stages": 2, "ping_pong": True}, {"stream_rows": 80, "ping_pong": True}),
    256: ({"stream_rows": 80, "ping_pong": True}, {"stream_rows": 48}),
}
"""The first of a pair is for the pass that makes dV, and the second for those that make dK and dQ."""
MOST_COLUMNS_TOGETHER = 320
"""One pass has the registers for this many columns of dK and dV."""


def _plain_wide_passes(base: BackwardTiles) -> tuple[BackwardTiles, ...]:
    """Up to size 192 and without modifiers, the first fixed operand stays in registers."""
    in_registers = base._replace(fixed_in_registers=1, ping_pong=True)
    queries = in_registers._replace(over_keys=False, dv=False)
    if base.head_dim + base.value_dim <= MOST_COLUMNS_TOGETHER:
        return base._replace(stream_rows=48, ping_pong=True), queries
    return in_registers._replace(dk_or_dq=False, stream_rows=96), in_registers._replace(dv=False), queries


def _wide_passes(base: BackwardTiles) -> tuple[BackwardTiles, ...]:
    widest = max(base.head_dim, base.value_dim)
    if base.flags.has_functions:  # these stream one tile of the mask at a time
        apart = base._replace(ping_pong=True)
        keys = (apart if widest <= 192 else base._replace(groups=1))._replace(dv=False)
        return apart._replace(dk_or_dq=False), keys, keys._replace(over_keys=False)
    if widest <= 192 and not base.flags.per_score:
        return _plain_wide_passes(base)
    values, others = for_size(_WIDE_BACKWARD, widest)
    if base.flags.bias:  # its tiles come in slabs of 64 columns, and take shared memory
        values = others = {"ping_pong": True} if widest <= 192 else {"groups": 1}
    elif not base.flags.per_score:
        steps = base.head_dim // 16
        values, others = values | {"register_steps": min(steps, 8)}, others | {"register_steps": min(steps, 6)}
    keys = base._replace(dv=False, **others)
    return base._replace(dk_or_dq=False, **values), keys, keys._replace(over_keys=False)


_STORING_ROWS_AND_REGISTER_STEPS = {128: (64, 12), 192: (64, 8), 256: (48, 6)}
"""It goes by the size of V, whose gradient takes the registers."""


def _stored_passes(base: BackwardTiles) -> tuple[BackwardTiles, ...]:
    """These make five products: three for dV and dS, and one each for dK and dQ."""
    head_dim, value_dim, flags = base.head_dim, base.value_dim, base.flags
    rows, register_steps = for_size(_STORING_ROWS_AND_REGISTER_STEPS, value_dim)
    storing = base._replace(
        stream_rows=rows if head_dim <= 192 else 48,
        ping_pong=True,
        dk_or_dq=False,
        register_steps=0 if flags.per_score else min(register_steps, head_dim // 16),
        scores=STORED,
    )
    keys = base._replace(dv=False, scores=LOADED, flags=PLAIN)
    return storing, keys, keys._replace(over_keys=False, flags=Flags(listed=flags.listed))


def storing_weights(head_dim: int, columns: int, widest: int, scores: int) -> BackwardTiles:
    """A pass of `in_halves.py` that sums over `head_dim`, and makes so many columns of a gradient.

    Both such passes must visit the same tiles, so those go by the wider of the call's head sizes.
    """
    rows, register_steps = (32, 14) if widest > 384 else (48, 8)
    base = BackwardTiles(head_dim, columns, slab_for(head_dim, columns), stream_rows=rows, scores=scores)
    return base._replace(ping_pong=True, dk_or_dq=False, register_steps=min(register_steps, head_dim // 16))


def loading_scores(columns: int, over_keys: bool) -> BackwardTiles:
    return BackwardTiles(columns, columns, slab_for(columns, columns), over_keys=over_keys, dv=False, scores=LOADED)


def _long_pass(base: BackwardTiles, deterministic: bool) -> BackwardTiles:
    widest, flags = max(base.head_dim, base.value_dim), base.flags
    summing = base._replace(fused_dq=DQ_SUMMED)
    if flags.has_functions:  # these stream one tile of the mask at a time
        if flags.per_score:
            return summing
        return summing._replace(skips=True, statistics_in_product=True)._replace(
            **for_size(_LONG_BACKWARD, max(widest, 64))
        )
    if not flags.per_score:
        tiles = summing._replace(statistics_in_product=True, **for_size(_LONG_BACKWARD, widest))
    elif widest <= 40 and not (flags.softcap or flags.bias):
        tiles = summing._replace(stream_rows=128, ping_pong=True)
    elif flags.bias or flags.softcap + flags.alibi + flags.dropout > 1:
        tiles = summing._replace(**for_size(_LONG_WITH_MODIFIERS, widest))
    else:
        table = _LONG_WITH_DROPOUT if flags.dropout else _LONG_WITH_SOFTCAP_OR_ALIBI
        tiles = summing._replace(**for_size(table, widest))
    would_spill = deterministic and widest > 96
    return tiles._replace(publish_ds_first=False) if would_spill else tiles


def _short_pass(base: BackwardTiles) -> BackwardTiles:
    widest = max(base.head_dim, base.value_dim)
    tiles = base._replace(fused_dq=DQ_IN_PLACE, **for_size(_SHORT_BACKWARD, widest))
    return tiles._replace(fixed_in_registers=2 * (widest <= 64), ping_pong=False) if base.flags.per_score else tiles


def passes_of(
    form: Form, head_dim: int, value_dim: int, flags: Flags = PLAIN, deterministic: bool = False
) -> tuple[BackwardTiles, ...]:
    """Returns the launches of a form, in order."""
    base = BackwardTiles(head_dim, value_dim, slab_for(head_dim, value_dim), flags=flags)
    with_dq = base._replace(parts=2 if head_dim > 96 else 1)
    match form:
        case Form.SHORT:
            return (_short_pass(with_dq),)
        case Form.LONG:
            return (_long_pass(with_dq, deterministic),)
        case Form.TWO_PASS:
            over_keys = base._replace(ping_pong=True)
            return over_keys, over_keys._replace(over_keys=False, dv=False)
        case Form.WIDE:
            return _wide_passes(base)
        case Form.STORED:
            return _stored_passes(base)


def possible_forms(head_dim: int, value_dim: int, flags: Flags = PLAIN, deterministic: bool = False) -> list[Form]:
    """The first serves any lengths. The second, if there is one, is faster at some."""
    widest = max(head_dim, value_dim)
    has_tiles_of_its_own = flags.bias or flags.has_functions
    if flags.listed:
        return [Form.STORED]
    if widest > 128:
        return [Form.WIDE] if has_tiles_of_its_own else [Form.WIDE, Form.STORED]
    if flags.tiled and deterministic:  # under a tile mask, jobs could not add to dQ in a fixed order
        return [Form.TWO_PASS]
    if flags.bias and widest > 96:  # the bias takes the shared memory that making dQ on the way would
        return [Form.TWO_PASS]
    return [Form.LONG] if has_tiles_of_its_own else [Form.LONG, Form.SHORT]


def possible_passes(
    head_dim: int, value_dim: int, flags: Flags = PLAIN, deterministic: bool = False
) -> list[BackwardTiles]:
    forms = possible_forms(head_dim, value_dim, flags, deterministic)
    return [tiles for form in forms for tiles in passes_of(form, head_dim, value_dim, flags, deterministic)]


def suits_the_short_form(problem: Problem) -> bool:
    heads = (problem.sequences or problem.batch) * problem.kv_heads
    has_many_heads = heads >= tuning.MANY_HEADS_WAVES * problem.device.multiprocessors
    if problem.max_kv_len > (tuning.MOST_SHORT_KEYS_OF_MANY_HEADS if has_many_heads else tuning.MOST_SHORT_KEYS):
        return False
    dq_waits_in_memory = problem.packing is not None and problem.max_kv_len > 128
    return not dq_waits_in_memory or problem.max_q_len <= tuning.MOST_SHORT_PACKED_QUERIES
