"""What the kernels hand to their steps. Triton flattens these, so they cost nothing.

A local variable that is None cannot join a record, so such choices are made where the record is built.
"""

from typing import Any, NamedTuple


class Sequence(NamedTuple):
    number: Any
    batch: Any
    q_first: Any
    queries: Any
    kv_first: Any
    keys: Any
    shift: Any
    """Query `i` has its diagonal at key `i + shift`."""


class Visible(NamedTuple):
    """The columns that some row of a tile sees, and the tiles of columns that all of its rows see whole."""

    low: Any
    high: Any
    inner_begin: Any
    inner_end: Any


class Tiles(NamedTuple):
    """A program's tiles: the inner ones need no mask, and the `edges` others do."""

    begin: Any
    inner_begin: Any
    inner_end: Any
    edges: Any


class QueryTile(NamedTuple):
    head: Any
    kv_head: Any
    i: Any
    """A column of positions in the sequence."""
    row: Any
    """Counts over the batch and the heads, as the LSE does."""
    real: Any
    """Which rows exist."""
    visible: Visible


class Operand(NamedTuple):
    start: Any
    strides: Any


class Modifiers(NamedTuple):
    scale: Any
    softcap: Any
    slope: Any
    """That of the head at hand."""
    bias: Operand


class Dropout(NamedTuple):
    seeds: Any
    """This is None without dropout."""
    drop_below: Any
    keep_scale: Any


class Constants(NamedTuple):
    """Those of the kernel's that a step needs."""

    DIM: Any
    VALUE_DIM: Any
    BLOCK: Any
    """The rows of a streamed tile."""
    PAGE: Any
    SCALED: Any
    PRECISION: Any
