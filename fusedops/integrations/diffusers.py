"""An attention processor for diffusers: `model.set_attn_processor(AttnProcessor())`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..fmha import _eight_bits, memory_efficient_attention

__all__ = ["AttnProcessor"]


class AttnProcessor:
    """For models whose default is `AttnProcessor2_0`. Others take the `xformers` backend, through `compat`.

    `eight_bits` is as for `fusedops.scaled_dot_product_attention`.
    """

    eight_bits = False

    def __init__(self, *, eight_bits: bool = False) -> None:
        self.eight_bits = eight_bits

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
        out = _eight_bits.attend(q, k, v, False, attn.scale) if self.eight_bits and attention_mask is None else None
        out = (memory_efficient_attention(q, k, v, attention_mask, scale=attn.scale) if out is None else out).flatten(2)
        for layer in attn.to_out:
            out = layer(out)
        out = out.mT.unflatten(2, x.shape[2:]) if x.ndim == 4 else out
        return (out + hidden_states if attn.residual_connection else out) / attn.rescale_output_factor
