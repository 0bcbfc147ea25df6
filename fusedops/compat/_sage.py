"""Makes `import sageattention` resolve to our 8-bit kernels. Where 8 bits do not apply or pay, a call runs in 16."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._attention import routes, validate
from .._attention.mask import CAUSAL, FULL, Mask
from .._attention.modifiers import NO_MODIFIERS, Modifiers
from .._attention.offsets import packed_sequences
from ..fmha import _eight_bits
from ._stand_ins import Distribution, add_distribution, add_module

_DISTRIBUTION = Distribution("sageattention", "2.2.0", ("sageattention",))
PACKAGES = _DISTRIBUTION.modules


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str,
    causal: bool,
    scale: float | None,
    return_lse: bool,
    mask: Tensor | None,
    eight_bits: bool,
) -> Any:
    validate.check_rank(4, q=q, k=k, v=v)
    if layout not in ("HND", "NHD"):
        raise ValueError(f'tensor_layout must be "HND" or "NHD", got {layout!r}')
    if layout == "HND":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    results = _eight_bits.attend(q, k, v, causal, scale, return_lse) if eight_bits and mask is None else None
    if results is None:
        modifiers = NO_MODIFIERS if mask is None else Modifiers(bias=mask)
        call = routes.make_call(q, k, v, Mask(CAUSAL if causal else FULL), modifiers)
        results = routes.attend(call, routes.make_options(call, scale=scale, needs_lse=return_lse))
    out = results[0].transpose(1, 2) if layout == "HND" else results[0]
    return (out, results[1]) if return_lse else out


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **hints: Any,
) -> Any:
    """Attention with INT8 scores and an FP8 second product. The LSE is `[batch, heads, length]`."""
    return _attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, eight_bits=True)


def _cuda_variant(eight_bits: bool) -> Any:
    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        tensor_layout: str = "HND",
        is_causal: bool = False,
        qk_quant_gran: str = "per_thread",
        sm_scale: float | None = None,
        pv_accum_dtype: str = "fp32",
        smooth_k: bool = True,
        *,
        return_lse: bool = False,
        attn_mask: Tensor | None = None,
        **hints: Any,
    ) -> Any:
        return _attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, eight_bits)

    return attend


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **hints: Any,
) -> Any:
    return _attend(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask, eight_bits=False)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **hints: Any,
) -> Tensor:
    """Attention on sequences packed into `[rows, heads, dim]`."""
    validate.check_rank(3, q=q, k=k, v=v)
    seqs = packed_sequences(cu_seqlens_q, cu_seqlens_k, len(q), len(k), max_seqlen_q, max_seqlen_k, q.device)
    call = routes.make_call(q, k, v, Mask(CAUSAL if is_causal else FULL, seqs))
    return routes.attend(call, routes.make_options(call, scale=sm_scale), routes.ROWS)[0][0]


def install() -> None:
    # With a 16-bit second product, INT8 scores would not win back their quantising.
    functions = {
        "sageattn": sageattn,
        "sageattn_varlen": sageattn_varlen,
        "sageattn_qk_int8_pv_fp8_cuda": _cuda_variant(eight_bits=True),
        "sageattn_qk_int8_pv_fp8_cuda_sm90": _cuda_variant(eight_bits=True),
        "sageattn_qk_int8_pv_fp16_cuda": _cuda_variant(eight_bits=False),
        "sageattn_qk_int8_pv_fp16_triton": sageattn_qk_int8_pv_fp16_triton,
    }
    add_module("sageattention", functions | {"__version__": _DISTRIBUTION.release})
    add_distribution(_DISTRIBUTION)
