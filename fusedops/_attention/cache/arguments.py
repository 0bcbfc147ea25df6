"""What an interface passes for a step on a cache, how that is checked, and how it becomes a `CacheStep`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._runtime.device_values import require
from ..call import Call, Options
from ..mask import Band, Sequences
from ..modifiers import Modifiers
from ..offsets import as_indices, check_integers, check_offsets, longest_bound
from ..quantization.formats import FP8
from ..validate import check_at_least, check_descale, check_rank
from .step import NO_SUCH_SLOT, CacheStep, Rotary

NO_DESCALES = (None, None)


class Lowered(Protocol):
    """A call of attention, as an interface has built it."""

    @property
    def call(self) -> Call: ...

    @property
    def options(self) -> Options: ...

    def run(self, q: Tensor, out: Tensor | None = None) -> tuple[Tensor, Any]:
        """The output in the layout of the caller's `q`, and the LSE if it is needed. The first is `out`, if given."""


class Attention(Protocol):
    """What an interface says of the attention that follows the writes."""

    @property
    def band(self) -> Band: ...

    @property
    def modifiers(self) -> Modifiers: ...

    @property
    def descales(self) -> tuple[Tensor | None, ...]:
        """Those of q, k and v, or nothing."""

    @property
    def has_order(self) -> bool:
        """Whether a query's place matters. If not, every query is rotated as its sequence's first."""

    @property
    def is_plain(self) -> bool:
        """Whether `lower` only puts the band and the modifiers beside its arguments."""

    def key(self) -> Hashable:
        """Returns all that `check` and `lower` depend on."""

    def check(self, q: Tensor, v_cache: Tensor) -> None: ...

    def lower(self, q: Tensor, k: Tensor, v: Tensor, seqs: Sequences) -> Lowered: ...


class CacheCall(NamedTuple):
    """The arguments of a step, not yet checked. They have FlashAttention's names, which the errors use too."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Any
    v: Any
    rotary_cos: Any
    rotary_sin: Any
    rotary_interleaved: bool
    cache_seqlens: Any
    cache_batch_idx: Any
    cache_leftpad: Any
    page_table: Any
    table_name: str
    cu_seqlens_q: Any = None
    cu_seqlens_k_new: Any = None
    max_seqlen_q: Any = None
    rotary_seqlens: Any = None


def _check_new_keys(given: CacheCall, sequences: int) -> None:
    packed = given.cu_seqlens_k_new is not None
    check_rank(3 if packed else 4, k=given.k, v=given.v)
    if given.cache_seqlens is None:
        raise ValueError("cache_seqlens is needed with k and v, to say where they go")
    if packed:
        check_integers("cu_seqlens_k_new", given.cu_seqlens_k_new, entries=sequences + 1)
    tokens = given.k.shape[:1] if packed else (sequences, given.k.shape[1])
    for name, new, cache in (("k", given.k, given.k_cache), ("v", given.v, given.v_cache)):
        shape = (*tokens, *cache.shape[2:])
        is_quantized_here = cache.dtype == FP8 and new.dtype in (torch.float16, torch.bfloat16, torch.float32)
        if (new.shape, new.device) != (shape, cache.device) or not (new.dtype == cache.dtype or is_quantized_here):
            raise ValueError(
                f"{name} must be {cache.dtype} of shape {list(shape)} on {cache.device}, "
                f"got {new.dtype} of shape {list(new.shape)} on {new.device}"
            )
        if any(size > 1 and stride == 0 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
            raise ValueError(f"{name}_cache is expanded, so {name} cannot be written to it")


def _descales(given: CacheCall, attention: Attention) -> tuple[Tensor | None, Tensor | None]:
    """New keys that are FP8 already are stored as they are."""
    if given.k is None or not attention.descales:
        return NO_DESCALES
    _, of_k, of_v = attention.descales
    return (
        None if given.k.dtype == given.k_cache.dtype else of_k,
        None if given.v.dtype == given.v_cache.dtype else of_v,
    )


def check(given: CacheCall, attention: Attention) -> None:
    """All but the values of tensors, and what the engine checks."""
    q, k_cache, v_cache = given[:3]
    check_rank(4 if given.cu_seqlens_q is None else 3, q=q)
    check_rank(4, k_cache=k_cache, v_cache=v_cache)
    if k_cache.shape[:3] != v_cache.shape[:3]:
        raise ValueError(
            f"k_cache and v_cache differ before their head size: {list(k_cache.shape)} and {list(v_cache.shape)}"
        )
    sequences = q.shape[0]
    if given.cu_seqlens_q is not None:
        check_offsets("cu_seqlens_q", given.cu_seqlens_q)
        sequences = given.cu_seqlens_q.shape[0] - 1
    for name in ("cache_seqlens", "cache_batch_idx", "cache_leftpad", "rotary_seqlens"):
        x = getattr(given, name)
        if x is not None and (name != "cache_seqlens" or isinstance(x, Tensor)):
            check_integers(name, x, entries=sequences)
    if given.page_table is not None:
        rows = sequences if given.cache_batch_idx is None else None
        check_integers(given.table_name, given.page_table, ndim=2, entries=rows)
    elif given.cache_batch_idx is None and k_cache.shape[0] < sequences:
        raise ValueError(f"k_cache holds {k_cache.shape[0]} sequences, but q has {sequences}")

    if given.k is not None or given.v is not None:
        _check_new_keys(given, sequences)
        for name, descale in zip(("k_descale", "v_descale"), _descales(given, attention), strict=True):
            if descale is not None:
                check_descale(name, descale, sequences, k_cache.shape[2])
                if descale.device != k_cache.device:
                    raise ValueError(f"{name} is on {descale.device}, but the cache is on {k_cache.device}")
    if given.rotary_cos is not None or given.rotary_sin is not None:
        if given.k is None:
            raise ValueError("rotary_cos and rotary_sin need the new keys k and v")
        Rotary(given.rotary_cos, given.rotary_sin, False).check(("rotary_cos", "rotary_sin"), q)
    attention.check(q, v_cache)


def common_length(given: CacheCall, page_table: Tensor | None) -> Any:
    """Checks and returns a `cache_seqlens` that is not a tensor."""
    capacity = given.k_cache.shape[1] * (1 if page_table is None else page_table.shape[1])
    length = capacity if given.cache_seqlens is None else given.cache_seqlens
    check_at_least("cache_seqlens", length, 0)
    end = length + (given.k.shape[1] if given.k is not None and given.k.ndim == 4 else 0)
    if end > capacity:
        raise ValueError(f"cache_seqlens and the new keys come to {end}, but the cache has room for {capacity}")
    return length if isinstance(length, (int, torch.SymInt)) else int(length)


def _rows_of(page_table: Tensor, slots: Tensor, lengths: Tensor | int) -> Tensor:
    """An idle sequence may have any slot."""
    exists = (slots >= 0) & (slots < page_table.shape[0])
    require((exists | (lengths < 0)).all(), NO_SUCH_SLOT)
    return page_table.index_select(0, slots.where(exists, 0))


def step_of(given: CacheCall, attention: Attention, pitch: int) -> tuple[CacheStep, int]:
    """Returns the step, and the most queries of a sequence."""
    q, k, v, device = given.q, given.k, given.v, given.q.device
    q_start, max_q_len = None, q.shape[1]
    if given.cu_seqlens_q is not None:
        q_start = as_indices(given.cu_seqlens_q, device)
        max_q_len = longest_bound("max_seqlen_q", given.max_seqlen_q, q.shape[0])
        q = q.unsqueeze(0)
    if given.cu_seqlens_k_new is not None:
        k, v = k.unsqueeze(0), v.unsqueeze(0)
    indices = (
        given.cache_batch_idx,
        given.page_table,
        given.cache_leftpad,
        given.cu_seqlens_k_new,
        given.rotary_seqlens,
    )
    slots, table, left_padding, new_start, positions = [None if x is None else as_indices(x, device) for x in indices]
    lengths = given.cache_seqlens
    lengths = as_indices(lengths, device) if isinstance(lengths, Tensor) else common_length(given, table)
    if table is not None and slots is not None:
        table, slots = _rows_of(table, slots, lengths), None
    step = CacheStep(
        q=q,
        k_cache=given.k_cache,
        v_cache=given.v_cache,
        k=k,
        v=v,
        lengths=lengths,
        slots=slots,
        left_padding=left_padding,
        page_table=table,
        q_start=q_start,
        new_start=new_start,
        rotary=None
        if given.rotary_cos is None
        else Rotary(given.rotary_cos, given.rotary_sin, given.rotary_interleaved),
        positions=positions,
        queries_advance=attention.has_order,
        pitch=pitch,
        descales=_descales(given, attention),
    )
    return step, max_q_len
