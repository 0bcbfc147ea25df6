"""Attention on a cache: one step writes the new keys and describes the sequences, and the engine does the rest."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention import validate
from .._attention.mask import FULL, GAPPY, PADDED, Packing, Sequences
from .._attention.offsets import as_indices, check_integers
from .._attention.planning import ATTENTION, plan_for
from .._runtime.dispatch import Served
from .._runtime.plan_cache import form
from .._runtime.settings import scoped_names
from .._runtime.tracing import needs_operator
from ..fmha.attn_bias._base import check_at_least
from ..layers import _backends
from ..layers._backends import rotary_pytorch
from ..layers._rotary import CacheStep, Prepared, Rotary
from . import _calls
from ._sequences import Side, as_rows, cache_rows, check_rank, paged, pitch_of, spaced_pages
from ._settings import Settings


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
    elif given.cu_seqlens_k_new is not None:
        raise ValueError("cu_seqlens_k_new describes k and v, which are missing")
    if given.rotary_cos is not None or given.rotary_sin is not None:
        if given.k is None:
            raise ValueError("rotary_cos and rotary_sin need the new keys k and v")
        Rotary(given.rotary_cos, given.rotary_sin, False).check(("rotary_cos", "rotary_sin"), q)
    if settings.qv is not None:
        _calls.check_qv(settings.qv, q, v_cache)


def _four_dimensional(x: Any) -> Any:
    return x if x is None or x.ndim == 4 else x.unsqueeze(0)


def _step(given: CacheArguments, settings: Settings) -> tuple[CacheStep, int]:
    """And the most queries of a sequence."""
    q, k_cache, v_cache = given[:3]
    device = q.device

    def indices(x: Any) -> Any:
        return as_indices(x, device) if isinstance(x, Tensor) else x

    q_start, max_q_len = None, q.shape[1]
    if given.cu_seqlens_q is not None:
        q_start, _, max_q_len, _ = Side.of("q", q, given.cu_seqlens_q, given.max_seqlen_q)
    slots, table, capacity = indices(given.cache_batch_idx), indices(given.page_table), k_cache.shape[1]
    if table is not None:
        slots, table = None, table if slots is None else table.index_select(0, slots)
        capacity *= table.shape[1]
    lengths = capacity if given.cache_seqlens is None else given.cache_seqlens
    if not isinstance(lengths, Tensor):
        check_at_least("cache_seqlens", lengths, 0)
        lengths = lengths if isinstance(lengths, (int, torch.SymInt)) else int(lengths)
        end = lengths + (given.k.shape[1] if given.k is not None and given.k.ndim == 4 else 0)
        if end > capacity:
            raise ValueError(f"cache_seqlens and the new keys come to {end}, but the cache has room for {capacity}")
    step = CacheStep(
        q=_four_dimensional(q),
        k_cache=k_cache,
        v_cache=v_cache,
        k=_four_dimensional(given.k),
        v=_four_dimensional(given.v),
        lengths=indices(lengths),
        slots=slots,
        left_padding=indices(given.cache_leftpad),
        page_table=table,
        q_start=q_start,
        new_start=indices(given.cu_seqlens_k_new),
        rotary=None
        if given.rotary_cos is None
        else Rotary(given.rotary_cos, given.rotary_sin, given.rotary_interleaved),
        positions=indices(given.rotary_seqlens),
        queries_advance=settings.band != FULL or settings.chunk > 0,
        pitch=pitch_of(k_cache, v_cache, paged=table is not None),
    )
    return step, max_q_len


def _lower(step: CacheStep, prepared: Prepared, max_q_len: int, settings: Settings) -> _calls.Lowered:
    q, k, v = as_rows(prepared.q), cache_rows(step.k_cache, step.pitch), cache_rows(step.v_cache, step.pitch)
    slot_len = step.k_cache.shape[1]
    if step.page_table is None:
        layout = PADDED if step.slots is None else GAPPY
        packing = Packing(layout, q.shape[1], k.shape[1], max_q_len, slot_len, filled=step.q_start is None)
        seqs = Sequences(packing, prepared.q_start, prepared.kv_start, prepared.kv_len)
    else:
        kv_start = None if step.left_padding is None else prepared.kv_start
        table = spaced_pages(step.page_table, slot_len, step.pitch)
        queries = Side(prepared.q_start, q.shape[1], max_q_len)
        seqs = paged(queries, kv_start, prepared.kv_len, table, slot_len, filled=step.q_start is None)
    return _calls.lower(q, k, v, seqs, settings)


def _signature(given: CacheArguments, settings: Settings) -> tuple[Any, ...]:
    """All that the checks and the step's launch depend on."""
    band, scale, modifiers, needs_lse, _, _, chunk, qv, descales = settings
    tensors = (*given, *modifiers, qv, *descales)
    forms = [form(x) if isinstance(x, Tensor) else type(x) for x in tensors]
    numbers = (band, scale, modifiers.numbers, needs_lse, chunk, bool(given.rotary_interleaved))
    return "cache", *forms, numbers, scoped_names(), ATTENTION.environment(), _backends.LAYERS.environment()


def _plan_append(given: CacheArguments, settings: Settings) -> Served:
    """Attention is planned first, on lengths not yet written, so that it raises before the cache is changed."""
    _check(given, settings)
    step, max_q_len = _step(given, settings)
    rehearsal = _lower(step, step.allocate(), max_q_len, settings)
    plan_for(rehearsal.call, rehearsal.options)
    rotated = () if step.rotary is None else step.rotary[:2]
    return _backends.plan("append", (step.q, *rotated))


def _attend(given: CacheArguments, settings: Settings) -> tuple[Tensor, Any]:
    append: Served | None = None
    if needs_operator(*given[:3]):
        _check(given, settings)
    elif (append := ATTENTION.plans.get(key := _signature(given, settings))) is None:
        append = ATTENTION.plans.add(key, _plan_append(given, settings))
    step, max_q_len = _step(given, settings)
    prepared = step.allocate()
    if append is not None:
        append.run(step, prepared)
    else:
        if not torch.compiler.is_dynamo_compiling():
            rehearsal = _lower(step, prepared, max_q_len, settings)
            validate.check_call(rehearsal.call, rehearsal.options)
        rotary_pytorch.append(step, prepared)
    return _lower(step, prepared, max_q_len, settings).run(given.q)


class _NoBackward(torch.autograd.Function):
    """So that a gradient is refused, and not silently left out."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError("flash_attn_with_kvcache has no backward; use flash_attn_func or its varlen form")


def attend(given: CacheArguments, settings: Settings) -> tuple[Tensor, Any]:
    """The output, and the LSE if it is needed."""
    if not torch.is_grad_enabled():
        return _attend(given, settings)
    with torch.no_grad():
        out, lse = _attend(given, settings)
    learned = [x for x in (*given[:5], settings.qv) if x is not None and x.requires_grad]
    if not learned:
        return out, lse
    if torch.compiler.is_compiling():
        raise NotImplementedError("flash_attn_with_kvcache has no backward, so compile it under torch.no_grad()")
    return _NoBackward.apply(out, *learned), lse
