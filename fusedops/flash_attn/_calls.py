"""Translates FlashAttention's arguments into a call of the engine, and its results back."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention import latent, routes, validate
from .._attention.cache import plan as cache
from .._attention.cache.arguments import CacheCall
from .._attention.cache.layout import as_rows, cache_rows, fill, in_layout, pitch_of
from .._attention.call import Call, Options, Quantization, Saved
from .._attention.check_sequences import check_lengths
from .._attention.mask import FULL, Band, Mask, Sequences
from .._attention.modifiers import NO_MODIFIERS, Modifiers, as_number
from .._attention.offsets import packed_sequences
from .._attention.quantization.formats import FP8
from .._attention.routes import ROWS, View
from .._attention.strides import without_expansion
from .._attention.validate import check_at_least, check_descale, check_rank
from .._runtime.derivatives import without_derivative
from .._runtime.plan_cache import form
from .._runtime.tracing import is_transformed
from ..fmha.attn_bias._base import window_bound
from ._sequences import Side, cut, packed, paged_by_offsets

_CAUSAL = Band(None, 0, True)


class Settings(NamedTuple):
    """Everything of a call but q, k, v and where their sequences lie."""

    band: Band
    scale: float | None
    modifiers: Modifiers
    needs_lse: bool
    dropout: float = 0.0
    deterministic: bool = False
    chunk: int = 0
    qv: Tensor | None = None
    descales: tuple[Tensor | None, ...] = ()
    """These belong to q, k and v."""

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.qv, *self.descales, *self.modifiers.tensors

    # The rest is what a step on a cache asks of them: see `cache.arguments.Attention`.

    @property
    def has_order(self) -> bool:
        return self.band != FULL or self.chunk > 0

    @property
    def is_plain(self) -> bool:
        return not (self.chunk or self.descales) and self.qv is None

    def key(self) -> Hashable:
        band, scale, modifiers, needs_lse, _, _, chunk, qv, descales = self
        tensors = () if qv is None and not descales else (qv, *descales)
        forms: list[Any] = [form(x) if isinstance(x, Tensor) else type(x) for x in tensors]
        scale = scale if scale is None or type(scale) is float else as_number("softmax_scale", scale)
        return band, scale, modifiers is NO_MODIFIERS or modifiers.key(), needs_lse, chunk, *forms

    def check(self, q: Tensor, v_cache: Tensor) -> None:
        if self.qv is not None:
            check_qv(self.qv, q, v_cache)

    def lower(self, q: Tensor, k: Tensor, v: Tensor, seqs: Sequences) -> Lowered:
        return lower(q, k, v, seqs, self)


def _bound(side: Any) -> int | None:
    if side is None:
        return None
    check_at_least("each side of window_size", side, -(1 << 63))
    return None if side < 0 else window_bound(side)


def band_of(causal: bool, window_size: Any) -> Band:
    if type(window_size) is not tuple and hasattr(window_size, "tolist"):  # a tensor or an array
        window_size = window_size.tolist()
    if window_size == (-1, -1):
        return _CAUSAL if causal else FULL
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r:.80}")
    left = _bound(window_size[0])
    right = 0 if causal else _bound(window_size[1])
    return FULL if left is None and right is None else Band(left, right, True)


def modifiers_of(softcap: Any, alibi_slopes: Tensor | None = None, sinks: Tensor | None = None) -> Modifiers:
    """A softcap of 0 is none."""
    if alibi_slopes is None and sinks is None and (softcap is None or (type(softcap) in (float, int) and not softcap)):
        return NO_MODIFIERS
    return Modifiers.from_keywords(softcap, alibi_slopes, sinks)


class Lowered(NamedTuple):
    call: Call
    options: Options
    view: View | None = None
    """If the call holds the caller's own q, k and v."""
    detached: tuple[Tensor, ...] = ()
    """The caller's FP8 tensors, which get no gradient."""

    @property
    def engine_call(self) -> Call:
        return self.call if self.view is None else self.view.inputs(self.call)

    @property
    def may_have_empty_rows(self) -> bool:
        """A query always sees its own key, if it has one."""
        band, seqs, _ = self.call.mask
        if seqs is None:
            return band.has_empty_rows(self.call.q.shape[1], self.call.k.shape[1])
        return not seqs.packing.same_lengths

    def run(self, q: Tensor, out: Tensor | None = None) -> tuple[Tensor, Any]:
        """The output in the layout of the caller's `q`, and the LSE if it is needed. The first is `out`, if given."""
        may_need_gradient = any(x.requires_grad for x in self.detached)
        result, lse, _ = routes.attend(self.call, self.options, self.view, None if may_need_gradient else out)
        if self.detached:
            result = without_derivative("attention on FP8 with descales has no backward", result, *self.detached)
        return self.in_layout(q, result, lse if self.options.needs_lse else None, out)

    def in_layout(self, q: Tensor, result: Tensor, lse: Tensor | None, out: Tensor | None = None) -> tuple[Tensor, Any]:
        return (fill(out, result), lse) if self.call.mask.seqs is None else in_layout(q, result, lse, out)


def check_out(name: str, out: Any, q: Any, v: Any) -> None:
    validate.check_types(q=q, v=v, **{name: out})
    shape = (*q.shape[:-1], *v.shape[-1:])
    if out.shape != shape or out.device != q.device or not out.is_floating_point():
        raise ValueError(
            f"{name} must be a floating-point tensor of shape {list(shape)} on {q.device}, "
            f"got {out.dtype} of shape {list(out.shape)} on {out.device}"
        )
    if any(size > 1 and stride == 0 for size, stride in zip(shape, out.stride(), strict=True)):
        raise ValueError(f"{name} is expanded, so the output cannot be written to it")


def _descale(name: str, given: Any, call: Call, pieces: int) -> Tensor:
    """`[sequences or 1, 1, key heads or 1]`."""
    if given is None:
        return torch.ones(1, 1, 1, device=call.q.device)
    check_descale(name, given, call.sequences // pieces, call.k.shape[2])
    given = without_expansion(given.detach())
    if len(given) > 1 and pieces > 1:
        given = given.repeat_interleave(pieces, 0)
    return given[:, None].float().contiguous()


def _quantized(call: Call, descales: tuple[Any, ...], pieces: int) -> Call:
    """Queries of 16 bits are real values, whatever their descale says."""
    of_q = _descale("q_descale", descales[0], call, pieces) if call.q.dtype == FP8 else None
    of_k, of_v = (
        _descale(name, x, call, pieces) for name, x in zip(("k_descale", "v_descale"), descales[1:], strict=True)
    )
    q, k, v = (x.detach() for x in call.operands)
    return Call(q, k, v, call.mask, call.modifiers, Quantization(of_q, of_k, of_v))


def _with_qv(q: Tensor, k: Tensor, v: Tensor, qv: Any) -> tuple[Tensor, Tensor, bool]:
    """`qv @ v.T` joins the scores as further channels of q and k. Latent attention keeps those of k apart, uncopied."""
    if k.dtype == FP8:
        raise NotImplementedError("qv cannot be used with FP8, whose q and v have separate scales")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k and v differ before their head size: {list(k.shape)} and {list(v.shape)}")
    joined = torch.cat([qv.reshape(*q.shape[:-1], v.shape[-1]), q], -1)
    trains = torch.is_grad_enabled() and (joined.requires_grad or k.requires_grad or v.requires_grad)
    if latent.has_latent_sizes(joined, v) and not (trains or is_transformed()):
        return joined, k, True
    return joined, torch.cat([v, k], -1), False


def check_qv(qv: Any, q: Tensor, v: Tensor) -> None:
    shape = (*q.shape[:-1], v.shape[-1])
    if not isinstance(qv, Tensor) or (qv.shape, qv.dtype, qv.device) != (shape, q.dtype, q.device):
        raise ValueError(f"qv must be a {q.dtype} tensor of shape {list(shape)} on {q.device}")


def lower(
    q: Tensor, k: Tensor, v: Tensor, seqs: Sequences | None, settings: Settings, q_used: Tensor | None = None
) -> Lowered:
    """The tensors are in the engine's layout."""
    band, scale, modifiers, needs_lse, dropout, deterministic, chunk, qv, descales = settings
    keys_apart = False
    if qv is not None:
        q, k, keys_apart = _with_qv(q, k, v, qv)
    pieces = 1
    if seqs is not None and (chunk or q_used is not None):
        check_lengths(seqs, k.shape[1])  # the pieces could hide a fault of the whole
        whole, seqs = seqs, cut(seqs, q_used, chunk)
        pieces = seqs.size // whole.size
    call = routes.make_call(q, k, v, Mask(band, seqs), modifiers)
    is_scaled = bool(descales) and k.dtype == FP8  # FlashAttention-3 reads them for no other dtype
    if is_scaled:
        call = _quantized(call, descales, pieces)
    options = routes.make_options(call, dropout, scale, needs_lse=needs_lse, deterministic=deterministic)
    options = options._replace(keys_apart=True) if keys_apart else options
    return Lowered(call, options, None, (q, k, v) if is_scaled else ())


def _needs_gradient(given: CacheCall, settings: Settings) -> bool:
    """Asking is quicker than entering `no_grad`."""
    more = () if settings.is_plain and settings.modifiers is NO_MODIFIERS else settings.tensors()
    for x in given[:7] + more:  # noqa: SIM110 (a generator would take twice as long)
        if x is not None and getattr(x, "requires_grad", False):
            return True
    return False


def step_on_cache(given: CacheCall, settings: Settings, out: Tensor | None = None) -> tuple[Tensor, Any]:
    """The output, and the LSE if it is needed."""
    if not (torch.is_grad_enabled() and _needs_gradient(given, settings)):
        return cache.attend(given, settings, out)
    with torch.no_grad():
        result, lse = cache.attend(given, settings)
    message = "flash_attn_with_kvcache has no backward (flash_attn_func and its varlen form have one)"
    return fill(out, without_derivative(message, result, *given[:5], settings.qv, settings.modifiers.sinks)), lse


def dense(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Lowered:
    if not (type(q) is type(k) is type(v) is Tensor and q.ndim == k.ndim == v.ndim == 4):
        check_rank(4, q=q, k=k, v=v)
    if settings.chunk and q.numel() and k.numel():
        return varlen(q, k, v, Lengths(None, None, None, None), settings)
    if settings.qv is not None:
        check_qv(settings.qv, q, v)
    return lower(q, k, v, None, settings)


class Lengths(NamedTuple):
    """A varlen call's arguments. A side without `cu_seqlens` is a dense batch."""

    cu_seqlens_q: Any
    cu_seqlens_k: Any
    max_seqlen_q: Any
    max_seqlen_k: Any
    seqused_q: Any = None
    seqused_k: Any = None
    leftpad_k: Any = None
    block_table: Any = None


def _has_only_offsets(q: Tensor, k: Tensor, v: Tensor, given: Lengths, settings: Settings) -> bool:
    cu_q, cu_k, _, _, used_q, used_k, left_padding, table = given
    if cu_q is None or cu_k is None or not (used_q is used_k is left_padding is table is settings.qv is None):
        return False
    if settings.chunk or settings.descales:
        return False
    return type(q) is type(k) is type(v) is Tensor and q.ndim == k.ndim == v.ndim == 3


def varlen(q: Tensor, k: Tensor, v: Tensor, given: Lengths, settings: Settings) -> Lowered:
    if _has_only_offsets(q, k, v, given, settings):  # the usual call, which needs no views
        cu_q, cu_k, max_q, max_k = given[:4]
        seqs = packed_sequences(cu_q, cu_k, q.shape[0], k.shape[0], max_q, max_k, q.device)
        band, scale, modifiers, needs_lse, dropout, deterministic = settings[:6]
        call = routes.make_call(q, k, v, Mask(band, seqs), modifiers)
        options = routes.make_options(call, dropout, scale, needs_lse=needs_lse, deterministic=deterministic)
        return Lowered(call, options, ROWS)
    is_paged = given.block_table is not None
    check_rank(4 if given.cu_seqlens_q is None else 3, q=q)
    check_rank(4 if given.cu_seqlens_k is None or is_paged else 3, k=k, v=v)
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k and v differ before their head size: {list(k.shape)} and {list(v.shape)}")
    if settings.qv is not None:
        check_qv(settings.qv, q, v)
    queries = Side.of("q", q, given.cu_seqlens_q, given.max_seqlen_q, given.seqused_q)
    if is_paged:
        pitch = pitch_of(k, v, paged=True)
        seqs = paged_by_offsets(
            queries, given.cu_seqlens_k, given.seqused_k, given.leftpad_k, given.block_table, k.shape[1], pitch
        )
        return lower(as_rows(q), cache_rows(k, pitch), cache_rows(v, pitch), seqs, settings, queries.used)
    keys = Side.of("k", k, given.cu_seqlens_k, given.max_seqlen_k, given.seqused_k)
    seqs = packed(queries, keys, given.leftpad_k)
    return lower(as_rows(q), as_rows(k), as_rows(v), seqs, settings, queries.used)


def forward_alone(lowered: Lowered, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE and `rng_state`."""
    out, lse, state, _ = routes.forward_alone(lowered.engine_call, lowered.options)
    if state is None or not lowered.options.p:
        state = out.new_zeros(2, dtype=torch.int64)
    return *lowered.in_layout(q, out, lse), state


def _in_engine_layout(lowered: Lowered, q: Tensor, dout: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    validate.check_types(dout=dout, out=out, softmax_lse=lse)
    shape = (q.shape[1], q.shape[0]) if q.ndim == 3 else (q.shape[0], q.shape[2], q.shape[1])
    if lse.shape != shape:
        raise ValueError(f"softmax_lse must have shape {list(shape)}, got {list(lse.shape)}")
    if lowered.call.mask.seqs is None:
        return dout, out, lse
    return as_rows(dout), as_rows(out), (lse if q.ndim == 3 else lse.transpose(0, 1).flatten(1)).unsqueeze(0)


def gradients(
    lowered: Lowered, q: Tensor, dout: Tensor, out: Tensor, softmax_lse: Tensor, rng_state: Any = None
) -> tuple[Tensor, ...]:
    """Those of q, k and v, in the engine's layout."""
    call, options = lowered.engine_call, lowered.options
    dout, out, lse = _in_engine_layout(lowered, q, dout, out, softmax_lse)
    validate.check_backward(call, options, dout=dout, out=out, softmax_lse=lse)
    if options.p and not (isinstance(rng_state, Tensor) and rng_state.dtype == torch.int64 and rng_state.numel() == 2):
        raise ValueError("rng_state must be the one that the forward pass returned, since dropout_p is not 0")
    lse = lse.to(torch.float64 if call.q.dtype == torch.float64 else torch.float32)
    if lowered.may_have_empty_rows:  # either infinity marks them
        lse = lse.nan_to_num(torch.nan, -torch.inf, -torch.inf)
    return routes.backward_alone(Saved(call, out, lse, dout, None, rng_state if options.p else None), options)[:3]


def backward_alone(
    lowered: Lowered,
    inputs: tuple[Tensor, Tensor, Tensor],
    buffers: tuple[Any, Any, Any],
    dout: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    rng_state: Any = None,
) -> None:
    """Fills those `buffers` that are not None with the gradients of `inputs`."""
    for name, buffer, x in zip(("dq", "dk", "dv"), buffers, inputs, strict=True):
        if buffer is not None and not (isinstance(buffer, Tensor) and buffer.shape == x.shape):
            raise ValueError(f"{name} must be a tensor of shape {list(x.shape)}, or None")
    grads = gradients(lowered, inputs[0], dout, out, softmax_lse, rng_state)
    for buffer, grad in zip(buffers, grads, strict=True):
        if buffer is not None:
            buffer.copy_(grad.reshape(buffer.shape))
