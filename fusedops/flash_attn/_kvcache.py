"""Attention on a cache: one step writes the new keys and describes the sequences, and the engine does the rest."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention import validate
from .._attention.cache import pytorch as cache_pytorch
from .._attention.cache.step import NO_SUCH_SLOT, CacheStep, Prepared, Rotary
from .._attention.call import Call
from .._attention.check_sequences import check_plainly
from .._attention.mask import FULL, GAPPY, PADDED, Mask, Packing, Sequences
from .._attention.modifiers import NO_MODIFIERS, as_number
from .._attention.offsets import as_indices, check_integers
from .._attention.plans import planning
from .._attention.plans.buckets import Resizable
from .._attention.plans.planning import ATTENTION, Plan, plan_for
from .._runtime.derivatives import without_derivative
from .._runtime.device_values import require
from .._runtime.dispatch import Served
from .._runtime.plan_cache import form
from .._runtime.settings import scoped_names
from .._runtime.torch_private import any_autocast_enabled
from .._runtime.tracing import needs_operator, share_storage
from ..fmha.attn_bias._base import check_at_least
from ..layers import _backends
from . import _calls
from ._calls import Settings
from ._sequences import Side, as_rows, cache_rows, check_rank, paged, pitch_of, spaced_pages


class CacheArguments(NamedTuple):
    """Under FlashAttention's names."""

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


def _check_new_keys(given: CacheArguments, sequences: int) -> None:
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


def _check(given: CacheArguments, settings: Settings) -> None:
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
        check_integers("cu_seqlens_q", given.cu_seqlens_q)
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
    if settings.qv is not None:
        _calls.check_qv(settings.qv, q, v_cache)


def _common_length(given: CacheArguments, page_table: Tensor | None) -> Any:
    """For a `cache_seqlens` that is not a tensor."""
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


def _step(given: CacheArguments, settings: Settings, pitch: int) -> tuple[CacheStep, int]:
    """And the most queries of a sequence."""
    q, k, v, device = given.q, given.k, given.v, given.q.device
    q_start, max_q_len = None, q.shape[1]
    if given.cu_seqlens_q is not None:
        q_start, _, max_q_len, _ = Side.of("q", q, given.cu_seqlens_q, given.max_seqlen_q)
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
        queries_advance=settings.band != FULL or settings.chunk > 0,
        pitch=pitch,
    )
    return step, max_q_len


def _operands(step: CacheStep, prepared: Prepared, max_q_len: int) -> tuple[Tensor, Tensor, Tensor, Sequences]:
    """As the engine takes them."""
    q, k, v = as_rows(prepared.q), cache_rows(step.k_cache, step.pitch), cache_rows(step.v_cache, step.pitch)
    slot_len, filled = step.k_cache.shape[1], step.q_start is None
    if step.page_table is None:
        layout = PADDED if step.slots is None else GAPPY
        packing = Packing(layout, q.shape[1], k.shape[1], max_q_len, slot_len, filled=filled)
        return q, k, v, Sequences(packing, prepared.q_start, prepared.kv_start, prepared.kv_len)
    kv_start = None if step.left_padding is None else prepared.kv_start
    table = spaced_pages(step.page_table, slot_len, step.pitch)
    queries = Side(prepared.q_start, q.shape[1], max_q_len)
    return q, k, v, paged(queries, kv_start, prepared.kv_len, table, slot_len, filled)


def _pitch(given: CacheArguments) -> int:
    return pitch_of(given.k_cache, given.v_cache, paged=given.page_table is not None)


def _rehearsal(step: CacheStep, prepared: Prepared, max_q_len: int, settings: Settings) -> _calls.Lowered:
    """The call that attention will get, before anything is written to the cache."""
    cache_pytorch.describe(step, prepared)
    return _calls.lower(*_operands(step, prepared, max_q_len), settings)


def _check_before_writing(step: CacheStep, prepared: Prepared, max_q_len: int, settings: Settings) -> None:
    """A program outlives an error on any device but a GPU, so there attention's check must come before the writes."""
    if step.k is not None and not step.q.is_cuda:
        call = _rehearsal(step, prepared, max_q_len, settings).call
        assert call.mask.seqs is not None
        check_plainly(call.mask.seqs, call.mask.band, call.k.shape[1])


def _attend_watched(given: CacheArguments, settings: Settings) -> tuple[Tensor, Any]:
    """In plain operations and the registered operator, for a compiler or a dispatch mode."""
    _check(given, settings)
    step, max_q_len = _step(given, settings, _pitch(given))
    prepared = step.allocate()
    if not torch.compiler.is_dynamo_compiling():
        rehearsal = _rehearsal(step, prepared, max_q_len, settings)
        validate.check_call(rehearsal.call, rehearsal.options)
    _check_before_writing(step, prepared, max_q_len, settings)
    cache_pytorch.append(step, prepared)
    return _calls.lower(*_operands(step, prepared, max_q_len), settings).run(given.q)


class _Plan(NamedTuple):
    append: Served
    pitch: int
    attention: Plan
    packing: Packing | None
    """If the step's results are all that attention needs of the call: then a warm one makes no views."""

    @classmethod
    def of(cls, given: CacheArguments, settings: Settings) -> _Plan:
        """Attention is planned first, so that it raises before the cache is changed."""
        _check(given, settings)
        step, max_q_len = _step(given, settings, _pitch(given))
        prepared = step.allocate()
        rehearsal = _rehearsal(step, prepared, max_q_len, settings)
        attention = plan_for(rehearsal.call, rehearsal.options)
        tables = () if step.rotary is None else (step.rotary.cos, step.rotary.sin)
        append = _backends.plan("append", (step.q, *tables))
        originals = (prepared.q, step.k_cache, step.v_cache)
        in_place = all(map(share_storage, rehearsal.call.operands, originals))
        spaced = step.page_table is not None and step.pitch != step.k_cache.shape[1]
        plain = in_place and not (settings.chunk or settings.descales or spaced)
        seqs = rehearsal.call.mask.seqs
        return cls(append, step.pitch, attention, seqs.packing if plain and seqs is not None else None)


def _signature(given: CacheArguments, settings: Settings) -> tuple[Any, ...]:
    """All that the checks and the step's launch depend on."""
    band, scale, modifiers, needs_lse, _, _, chunk, qv, descales = settings
    forms = [x is None or (form(x) if isinstance(x, Tensor) else type(x)) for x in (*given, qv, *descales)]
    numbers = (band, scale, modifiers is NO_MODIFIERS or modifiers.key(), needs_lse, chunk, given.rotary_interleaved)
    environment = (scoped_names(), planning.settings_for(given.q), _backends.LAYERS.environment())
    values_in_keys = given.k_cache.data_ptr() == given.v_cache.data_ptr()  # as in latent attention
    return "cache", *forms, values_in_keys, numbers, environment


def _attend(given: CacheArguments, settings: Settings) -> tuple[Tensor, Any]:
    if given.k is None and given.cu_seqlens_k_new is not None:  # SGLang passes it all the same
        given = given._replace(cu_seqlens_k_new=None)
    if settings.scale is not None and type(settings.scale) is not float:
        settings = settings._replace(scale=as_number("softmax_scale", settings.scale))
    if needs_operator(given.q, given.k_cache, given.v_cache):
        return _attend_watched(given, settings)
    key = _signature(given, settings)
    plan = ATTENTION.plans.get(key) or ATTENTION.plans.add(key, _Plan.of(given, settings))
    step, max_q_len = _step(given, settings, plan.pitch)
    prepared = step.allocate()
    _check_before_writing(step, prepared, max_q_len, settings)
    plan.append.run(step, prepared)
    attention, packing = plan.attention.forward.run, plan.packing
    # Autocast would change the dtypes, and a bound on packed queries is not part of the signature.
    if type(attention) is Resizable and packing and packing.max_q_len == max_q_len and not any_autocast_enabled():
        seqs = Sequences(packing, prepared.q_start, prepared.kv_start, prepared.kv_len, step.page_table)
        call = Call(prepared.q, step.k_cache, step.v_cache, Mask(settings.band, seqs), settings.modifiers)
        return _calls.in_layout(given.q, *attention(call)[:2])
    return _calls.lower(*_operands(step, prepared, max_q_len), settings).run(given.q)


def attend(given: CacheArguments, settings: Settings) -> tuple[Tensor, Any]:
    """The output, and the LSE if it is needed."""
    if not torch.is_grad_enabled():
        return _attend(given, settings)
    with torch.no_grad():
        out, lse = _attend(given, settings)
    message = "flash_attn_with_kvcache has no backward (flash_attn_func and its varlen form have one)"
    return without_derivative(message, out, *given[:5], settings.qv), lse
