"""Plans a step on a cache. One launch rotates, writes the new keys and describes the sequences. Attention follows."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import triton_support
from ..._runtime.device import Device, describe
from ..._runtime.dispatch import Fallback, Family, Runner
from ..._runtime.plan_cache import PlanCache
from ..._runtime.settings import scoped_names
from ..._runtime.torch_private import any_autocast_enabled
from ..._runtime.tracing import needs_operator, share_storage
from .. import validate
from ..check_sequences import check_plainly
from ..mask import GAPPY, PADDED, Packing, Sequences
from ..plans.planning import plan_for, settings_for
from ..quantization.formats import FP8
from . import pytorch
from .arguments import Attention, CacheCall, Lowered, check, step_of
from .direct import DirectStep, reads_indices_in_place
from .layout import as_rows, cache_rows, pitch_of, spaced_pages
from .step import CacheStep, Prepared

_LAYERS = Family("layers")
"""The launch before attention follows the overrides of the layers, as rotary embedding does."""
_PLANS: PlanCache[_Plan] = PlanCache()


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
    seqs = Sequences.over_pages(
        prepared.q_start, kv_start, prepared.kv_len, table, q.shape[1], max_q_len, slot_len, filled
    )
    return q, k, v, seqs._replace(packing=seqs.packing._replace(may_idle=True)) if step.describes_itself else seqs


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


def _attend_traced(given: CacheCall, attention: Attention, out: Tensor | None) -> tuple[Tensor, Any]:
    """Runs the step in plain operations and the registered operator, for a compiler or a dispatch mode."""
    check(given, attention)
    step, max_q_len = step_of(given, attention, _pitch(given))
    prepared = step.allocate()
    if not torch.compiler.is_dynamo_compiling():
        rehearsal = _rehearsal(step, prepared, max_q_len, attention)
        validate.check_call(rehearsal.call, rehearsal.options)
    if step.k is not None and not step.q.is_cuda:
        _check_before_writing(step, prepared, max_q_len, attention)
    pytorch.append(step, prepared)
    return attention.lower(*_operands(step, prepared, max_q_len)).run(given.q, out)


def _plan_append(backend: str, *_: Any) -> Runner:
    if backend == "torch":
        return pytorch.append
    from . import triton

    return triton.Append()


def _append_dtypes(step: CacheStep, device: Device) -> tuple[torch.dtype, ...]:
    """Returns the dtypes that may keep Triton from the launch. It has FP8 only from sm89 on."""
    tensors = [step.q, step.k_cache, *(() if step.rotary is None else (step.rotary.cos, step.rotary.sin))]
    lacks_fp8 = step.k is not None and step.q.is_cuda and device.arch < 89
    return tuple(x.dtype for x in tensors if x.dtype != FP8 or lacks_fp8)


class _Plan(NamedTuple):
    append: Fallback
    pitch: int
    direct: DirectStep | None

    @classmethod
    def of(cls, given: CacheCall, attention: Attention) -> _Plan:
        """Attention is planned first, so that it raises before the cache is changed."""
        check(given, attention)
        step, max_q_len = step_of(given, attention, _pitch(given))
        prepared = step.allocate()
        rehearsal = _rehearsal(step, prepared, max_q_len, attention)
        call, device = rehearsal.call, describe(step.q.device)
        plan = plan_for(call, rehearsal.options)
        append = Fallback(
            triton_support.select(_LAYERS, device, _append_dtypes(step, device), scoped_names()), _plan_append
        )
        in_place = all(map(share_storage, call.operands, (prepared.q, step.k_cache, step.v_cache)))
        is_direct = (
            in_place and attention.is_plain and reads_indices_in_place(given, step) and not any_autocast_enabled()
        )
        return cls(append, step.pitch, DirectStep(given, step, call, plan, append) if is_direct else None)


def _signature(given: CacheCall, attention: Attention) -> tuple[Any, ...]:
    """Returns all that the checks, the step's launch and attention's plan depend on."""
    forms = [
        x is None
        or ((x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() & 15) if isinstance(x, Tensor) else type(x))
        for x in given
    ]
    values_in_keys = given.k_cache.data_ptr() == given.v_cache.data_ptr()  # as in latent attention
    environment = (given.q.device, scoped_names(), settings_for(given.q), _LAYERS.environment(), any_autocast_enabled())
    longest = given.max_seqlen_q if type(given.max_seqlen_q) is int else None
    return *forms, values_in_keys, longest, bool(given.rotary_interleaved), attention.key(), environment


def attend(given: CacheCall, attention: Attention, out: Tensor | None = None) -> tuple[Tensor, Any]:
    """The output, and the LSE if it is needed. Nothing here is differentiable, so it needs `no_grad`."""
    if given.k is None and given.cu_seqlens_k_new is not None:  # SGLang passes it all the same
        given = given._replace(cu_seqlens_k_new=None)
    if needs_operator(given.q, given.k_cache, given.v_cache):
        return _attend_traced(given, attention, out)
    key = _signature(given, attention)
    plan = _PLANS.get(key) or _PLANS.add(key, _Plan.of(given, attention))
    if plan.direct is not None and plan.direct.is_ready():
        return plan.direct.run(given, attention, out)
    step, max_q_len = step_of(given, attention, plan.pitch)
    prepared = step.allocate()
    if step.k is not None and not step.q.is_cuda:
        _check_before_writing(step, prepared, max_q_len, attention)
    plan.append.run(step, prepared)
    return attention.lower(*_operands(step, prepared, max_q_len)).run(given.q, out)
