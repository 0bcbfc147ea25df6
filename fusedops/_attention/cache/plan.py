"""Plans a step on a cache. One launch rotates, writes the new keys and describes the sequences. Attention follows."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._runtime import triton_support
from ..._runtime.device import describe
from ..._runtime.device_values import require
from ..._runtime.dispatch import Fallback, Family, Runner
from ..._runtime.plan_cache import PlanCache, form
from ..._runtime.settings import scoped_names
from ..._runtime.torch_private import any_autocast_enabled
from ..._runtime.tracing import needs_operator, share_storage
from .. import validate
from ..call import Call, Options
from ..check_sequences import check_plainly
from ..mask import GAPPY, PADDED, Band, Mask, Packing, Sequences
from ..modifiers import Modifiers
from ..offsets import as_indices, check_integers, check_offsets, longest_bound
from ..plans.planning import Plan, plan_for, settings_for
from ..validate import check_at_least, check_rank
from . import pytorch
from .layout import as_rows, cache_rows, in_layout, pitch_of, spaced_pages
from .step import NO_SUCH_SLOT, CacheStep, Prepared, Rotary

_LAYERS = Family("layers")
"""The launch before attention follows the overrides of the layers, as rotary embedding does."""
_PLANS: PlanCache[_Plan] = PlanCache()


class Lowered(Protocol):
    """A call of attention, as an interface has built it."""

    @property
    def call(self) -> Call: ...

    @property
    def options(self) -> Options: ...

    def run(self, q: Tensor) -> tuple[Tensor, Any]:
        """The output in the layout of the caller's `q`, and the LSE if it is needed."""


class Attention(Protocol):
    """What an interface says of the attention that follows the writes."""

    @property
    def band(self) -> Band: ...

    @property
    def modifiers(self) -> Modifiers: ...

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
        if (new.shape, new.dtype, new.device) != (shape, cache.dtype, cache.device):
            raise ValueError(
                f"{name} must be {cache.dtype} of shape {list(shape)} on {cache.device}, "
                f"got {new.dtype} of shape {list(new.shape)} on {new.device}"
            )
        if any(size > 1 and stride == 0 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
            raise ValueError(f"{name}_cache is expanded, so {name} cannot be written to it")


def _check(given: CacheCall, attention: Attention) -> None:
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
    if given.rotary_cos is not None or given.rotary_sin is not None:
        if given.k is None:
            raise ValueError("rotary_cos and rotary_sin need the new keys k and v")
        Rotary(given.rotary_cos, given.rotary_sin, False).check(("rotary_cos", "rotary_sin"), q)
    attention.check(q, v_cache)


def _common_length(given: CacheCall, page_table: Tensor | None) -> Any:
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


def _step(given: CacheCall, attention: Attention, pitch: int) -> tuple[CacheStep, int]:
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
    lengths = as_indices(lengths, device) if isinstance(lengths, Tensor) else _common_length(given, table)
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
    )
    return step, max_q_len


def _operands(step: CacheStep, prepared: Prepared, max_q_len: int) -> tuple[Tensor, Tensor, Tensor, Sequences]:
    """Returns q, k, v and the sequences as the engine takes them."""
    q, k, v = as_rows(prepared.q), cache_rows(step.k_cache, step.pitch), cache_rows(step.v_cache, step.pitch)
    slot_len, filled = step.k_cache.shape[1], step.q_start is None
    if step.page_table is None:
        layout = PADDED if step.slots is None else GAPPY
        packing = Packing(layout, q.shape[1], k.shape[1], max_q_len, slot_len, filled=filled)
        return q, k, v, Sequences(packing, prepared.q_start, prepared.kv_start, prepared.kv_len)
    kv_start = None if step.left_padding is None else prepared.kv_start
    table = spaced_pages(step.page_table, slot_len, step.pitch)
    sizes = (q.shape[1], max_q_len, slot_len, filled)
    return q, k, v, Sequences.over_pages(prepared.q_start, kv_start, prepared.kv_len, table, *sizes)


def _pitch(given: CacheCall) -> int:
    return pitch_of(given.k_cache, given.v_cache, paged=given.page_table is not None)


def _rehearsal(step: CacheStep, prepared: Prepared, max_q_len: int, attention: Attention) -> Lowered:
    """The call that attention will get, before anything is written to the cache."""
    pytorch.describe(step, prepared)
    return attention.lower(*_operands(step, prepared, max_q_len))


def _check_before_writing(step: CacheStep, prepared: Prepared, max_q_len: int, attention: Attention) -> None:
    """A program outlives an error on any device but a GPU, so there attention's check must come before the writes."""
    call = _rehearsal(step, prepared, max_q_len, attention).call
    assert call.mask.seqs is not None
    check_plainly(call.mask.seqs, call.mask.band, call.k.shape[1])


def _attend_traced(given: CacheCall, attention: Attention) -> tuple[Tensor, Any]:
    """Runs the step in plain operations and the registered operator, for a compiler or a dispatch mode."""
    _check(given, attention)
    step, max_q_len = _step(given, attention, _pitch(given))
    prepared = step.allocate()
    if not torch.compiler.is_dynamo_compiling():
        rehearsal = _rehearsal(step, prepared, max_q_len, attention)
        validate.check_call(rehearsal.call, rehearsal.options)
    if step.k is not None and not step.q.is_cuda:
        _check_before_writing(step, prepared, max_q_len, attention)
    pytorch.append(step, prepared)
    return attention.lower(*_operands(step, prepared, max_q_len)).run(given.q)


def _plan_append(backend: str, *_: Any) -> Runner:
    if backend == "torch":
        return pytorch.append
    from . import triton

    return triton.Append()


class _Plan(NamedTuple):
    append: Fallback
    pitch: int
    attention: Plan
    packing: Packing | None
    """This is set if attention reads the caller's own tensors, so that a warm step needs no views of them."""

    @classmethod
    def of(cls, given: CacheCall, attention: Attention) -> _Plan:
        """Attention is planned first, so that it raises before the cache is changed."""
        _check(given, attention)
        step, max_q_len = _step(given, attention, _pitch(given))
        prepared = step.allocate()
        rehearsal = _rehearsal(step, prepared, max_q_len, attention)
        plan = plan_for(rehearsal.call, rehearsal.options)
        dtypes = (
            (step.q.dtype,) if step.rotary is None else (step.q.dtype, step.rotary.cos.dtype, step.rotary.sin.dtype)
        )
        append = Fallback(triton_support.select(_LAYERS, describe(step.q.device), dtypes, scoped_names()), _plan_append)
        in_place = all(map(share_storage, rehearsal.call.operands, (prepared.q, step.k_cache, step.v_cache)))
        spaced = step.page_table is not None and step.pitch != step.k_cache.shape[1]
        seqs = rehearsal.call.mask.seqs
        is_direct = in_place and attention.is_plain and not spaced
        return cls(append, step.pitch, plan, seqs.packing if is_direct and seqs is not None else None)


def _signature(given: CacheCall, attention: Attention) -> tuple[Any, ...]:
    """Returns all that the checks, the step's launch and attention's plan depend on."""
    forms = [x is None or (form(x) if isinstance(x, Tensor) else type(x)) for x in given]
    values_in_keys = given.k_cache.data_ptr() == given.v_cache.data_ptr()  # as in latent attention
    environment = (scoped_names(), settings_for(given.q), _LAYERS.environment(), any_autocast_enabled())
    return *forms, values_in_keys, bool(given.rotary_interleaved), attention.key(), environment


def attend(given: CacheCall, attention: Attention) -> tuple[Tensor, Any]:
    """The output, and the LSE if it is needed. Nothing here is differentiable, so it needs `no_grad`."""
    if given.k is None and given.cu_seqlens_k_new is not None:  # SGLang passes it all the same
        given = given._replace(cu_seqlens_k_new=None)
    if needs_operator(given.q, given.k_cache, given.v_cache):
        return _attend_traced(given, attention)
    key = _signature(given, attention)
    plan = _PLANS.get(key) or _PLANS.add(key, _Plan.of(given, attention))
    step, max_q_len = _step(given, attention, plan.pitch)
    prepared = step.allocate()
    if step.k is not None and not step.q.is_cuda:
        _check_before_writing(step, prepared, max_q_len, attention)
    plan.append.run(step, prepared)
    forward, packing = plan.attention.forward, plan.packing
    # A bound on packed queries is not part of the signature, and neither is the dtype of autocast.
    if not forward.takes_any_view or packing is None or packing.max_q_len != max_q_len or any_autocast_enabled():
        return attention.lower(*_operands(step, prepared, max_q_len)).run(given.q)
    seqs = Sequences(packing, prepared.q_start, prepared.kv_start, prepared.kv_len, step.page_table)
    call = Call(prepared.q, step.k_cache, step.v_cache, Mask(attention.band, seqs), attention.modifiers)
    out, lse, _, _ = forward.run(call)
    return in_layout(given.q, out, lse)
