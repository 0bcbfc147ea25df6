"""An attention processor for diffusers: `model.set_attn_processor(AttnProcessor())`."""

from __future__ import annotations

import functools
import warnings
from typing import Any

from torch import Tensor

from ..fmha import _eight_bits, memory_efficient_attention
from ..fmha._sdpa import refuse_context_parallel

__all__ = ["AttnProcessor"]

_PLAIN_PROCESSORS = {
    *("AttnProcessor", "AttnProcessor2_0", "FusedAttnProcessor2_0", "XFormersAttnProcessor", "SlicedAttnProcessor"),
    *("AttnProcessorNPU", "XLAFlashAttnProcessor2_0"),
    # Replacing these is how diffusers' users remove an IP-Adapter.
    *("IPAdapterAttnProcessor", "IPAdapterAttnProcessor2_0", "IPAdapterXFormersAttnProcessor"),
}
"""diffusers' processors that ours may replace. Any other computes something else, such as Sana's linear attention."""


def _may_replace(processor: Any) -> bool:
    kind = type(processor)
    is_plain = kind.__module__.startswith("diffusers.") and kind.__name__ in _PLAIN_PROCESSORS
    return processor is None or is_plain or isinstance(processor, AttnProcessor)


@functools.cache
def _keep_other_processors() -> None:
    """A processor is never told which one it replaces, so this wraps the method that does the replacing."""
    from diffusers.models.attention_processor import Attention

    set_processor = Attention.set_processor

    @functools.wraps(set_processor)
    def wrapper(layer: Any, processor: Any, *arguments: Any, **options: Any) -> None:
        present = getattr(layer, "processor", None)
        if isinstance(processor, AttnProcessor) and not _may_replace(present):
            name = type(present).__name__
            warnings.warn(f"{name} does more than fusedops' AttnProcessor, so its layers keep it", stacklevel=1)
        else:
            set_processor(layer, processor, *arguments, **options)

    Attention.set_processor = wrapper


class AttnProcessor:
    """Replaces `AttnProcessor2_0`. A layer whose processor computes something else keeps that one.

    `eight_bits` is as for `fusedops.scaled_dot_product_attention`.
    """

    eight_bits = False

    def __new__(cls, *arguments: Any, eight_bits: bool = False, **options: Any) -> AttnProcessor:
        """diffusers makes new processors of the same class without arguments, as when it loads an IP-Adapter."""
        _keep_other_processors()
        return super().__new__(_EightBitAttnProcessor if eight_bits and cls is AttnProcessor else cls)

    def __init__(self, *, eight_bits: bool = False) -> None:
        self.eight_bits = eight_bits or type(self).eight_bits

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        temb: Tensor | None = None,
    ) -> Tensor:
        if getattr(attn, "added_kv_proj_dim", None) is not None or not hasattr(attn, "spatial_norm"):
            raise NotImplementedError(
                f"this {type(attn).__name__} needs a processor of its own, not fusedops' AttnProcessor"
            )
        if isinstance(encoder_hidden_states, (tuple, list)):
            raise NotImplementedError(
                "fusedops' AttnProcessor has replaced the processors of an IP-Adapter; set it first, and then load the "
                "adapter, which keeps it wherever it adds nothing"
            )
        refuse_context_parallel("fusedops' AttnProcessor")
        x = hidden_states if attn.spatial_norm is None else attn.spatial_norm(hidden_states, temb)
        tokens = x.flatten(2).mT if x.ndim == 4 else x
        if attn.group_norm is not None:
            tokens = attn.group_norm(tokens.mT).mT
        context = tokens if encoder_hidden_states is None else encoder_hidden_states
        if encoder_hidden_states is not None and attn.norm_cross:
            context = attn.norm_encoder_hidden_states(context)

        q, k, v = (
            y.unflatten(2, (attn.heads, -1)) for y in (attn.to_q(tokens), attn.to_k(context), attn.to_v(context))
        )
        q, k = (y if norm is None else norm(y) for y, norm in ((q, attn.norm_q), (k, attn.norm_k)))
        if attention_mask is not None:
            attention_mask = attn.prepare_attention_mask(attention_mask, k.shape[1], len(k)).unflatten(0, (len(k), -1))
        results = _eight_bits.attend(q, k, v, False, attn.scale) if self.eight_bits and attention_mask is None else None
        out = results[0] if results else memory_efficient_attention(q, k, v, attention_mask, scale=attn.scale)
        out = out.flatten(2)
        for layer in attn.to_out:
            out = layer(out)
        out = out.mT.unflatten(2, x.shape[2:]) if x.ndim == 4 else out
        return (out + hidden_states if attn.residual_connection else out) / attn.rescale_output_factor


class _EightBitAttnProcessor(AttnProcessor):
    eight_bits = True
