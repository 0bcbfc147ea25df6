"""The three pairs of operators behind `scaled_dot_product_attention`, on `[batch, heads, length, dim]`.

Without dropout, either pass may meet PyTorch's other one, so the LSE follows PyTorch's conventions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._attention import routes
from ..._attention.call import Call, Options, Saved
from ..._attention.mask import CAUSAL, FULL, Band, Mask
from ..._attention.modifiers import NO_MODIFIERS, Modifiers
from ..._runtime.device_values import require
from . import calls, flash

_BOTTOM_RIGHT = Band(right=0, bottom_right=True)
_LSE_ROWS, _BIAS_COLUMNS = 32, 16
"""The memory-efficient operators pad the LSE, and the gradient of a bias, to multiples of these."""
_NOT_OUR_SEED = (
    "fusedops was activated between the two passes of attention with dropout, whose pattern it cannot repeat"
)

KeepSeed = Callable[[Tensor], None]


class _Request(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    band: Band
    scale: float | None

    @property
    def is_ours(self) -> bool:
        batch, heads, q_len, _ = self.query.shape
        return calls.is_ours(self.query, heads, batch, batch * q_len, self.key.shape[2], self.dropout)

    @property
    def _folds_heads(self) -> bool:
        """Our results have the heads after the length. With one head that is also these tensors' layout."""
        query, key, value = self[:3]
        is_contiguous = query.is_contiguous() and key.is_contiguous() and value.is_contiguous()
        return is_contiguous and self.bias is None and query.shape[:2] == key.shape[:2] == value.shape[:2]

    def _lower(self, *others: Tensor, bias_gradient: bool = False) -> tuple[Call, Options, list[Tensor]]:
        """`others` come back in the engine's layout."""
        if self._folds_heads:
            q, k, v, *rest = [x.flatten(0, 1).unsqueeze(2) for x in (*self[:3], *others)]
        else:
            q, k, v, *rest = [x.transpose(1, 2) for x in (*self[:3], *others)]
        modifiers = NO_MODIFIERS if self.bias is None else Modifiers(bias=self.bias)
        scoped = calls.scope_for(self.dropout)
        options = Options(
            self.dropout, self.scale, scoped=scoped, bias_gradient=bias_gradient, traced=True, refuses_tf32=True
        )
        return Call(q, k, v, Mask(self.band), modifiers), options, rest

    def _in_callers_layout(self, x: Tensor) -> Tensor:
        batch, heads = self.query.shape[:2]
        return x.squeeze(2).unflatten(0, (batch, heads)) if self._folds_heads else x.transpose(1, 2)

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the output, the LSE and two words of dropout state.

        PyTorch's own second word is an offset, and never negative. Ours is inverted, so that it always is.
        """
        call, options, _ = self._lower()
        out, lse, state, _ = routes.forward_alone(call, options)
        assert lse is not None
        lse = lse.flatten().view(self.query.shape[:3])
        if self.bias is not None:  # any finite LSE gives a row that is all hidden its weights of zero
            lse = lse.nan_to_num_(torch.nan, torch.inf, 0.0)
        elif self.band.has_empty_rows(self.query.shape[2], self.key.shape[2]):
            lse = flash.pytorchs_lse(lse)
        state = out.new_empty(2, dtype=torch.int64) if state is None or not self.dropout else ~state
        return self._in_callers_layout(out), lse, state

    def backward(
        self, d_out: Tensor, out: Tensor, lse: Tensor, state: Callable[[], Tensor], bias_gradient: bool = False
    ) -> tuple[list[Tensor], Tensor | None]:
        """Returns the gradients of query, key and value, and that of the bias."""
        call, options, (d_out, out) = self._lower(d_out, out, bias_gradient=bias_gradient)
        if self.band.has_empty_rows(self.query.shape[2], self.key.shape[2]):
            lse = flash.our_lse(lse)
        lse = lse.reshape(call.q.shape[0], call.q.shape[2], -1)
        seed = None
        if self.dropout:
            seed = ~state().to(out.device, non_blocking=True)
            require(seed[1] >= 0, _NOT_OUR_SEED)
        grads = routes.backward_alone(Saved(call, out, lse, d_out, None, seed), options)
        return [self._in_callers_layout(grad) for grad in grads[:3]], grads.bias


def _like_inputs(request: _Request, grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(map(calls.laid_out_like, grads, request[:3]))


def _with_heads_after_length(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _seed_and_offset(keep: KeepSeed, dropout: float, state: Tensor) -> tuple[Tensor, Tensor]:
    """Compiled code wants each on a boundary of 16 bytes."""
    if not dropout:
        return state.new_empty(()), state.new_empty(())
    seed, offset = state[0].clone(), state[1].clone()
    keep(seed)
    return seed, offset


def _cudnn(
    keep: KeepSeed,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    request = _Request(query, key, value, attn_bias, dropout_p, CAUSAL if is_causal else FULL, scale)
    if return_debug_mask or not request.is_ours:
        return None
    out, lse, state = request.forward()
    out, seeds = calls.laid_out_like(out, query), _seed_and_offset(keep, dropout_p, state)
    return out, lse.view(*lse.shape, 1), None, None, query.shape[2], key.shape[2], *seeds, None


def _cudnn_backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    attn_bias: Tensor | None,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> Any:
    request = _Request(query, key, value, attn_bias, dropout_p, CAUSAL if is_causal else FULL, scale)
    if not request.is_ours:
        return None
    grads, _ = request.backward(d_out, out, lse, lambda: torch.stack([seed, offset]))
    return _like_inputs(request, grads)


def _flash(
    keep: KeepSeed,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    request = _Request(query, key, value, None, dropout_p, _BOTTOM_RIGHT if is_causal else FULL, scale)
    if return_debug_mask or not request.is_ours:
        return None
    out, lse, state = request.forward()
    state = state.view(torch.uint64)
    if dropout_p:
        keep(state)
    out = calls.laid_out_like(out, query)
    return out, lse, None, None, query.shape[2], key.shape[2], state, state.new_empty(()), query.new_empty(0)


def _flash_backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
) -> Any:
    request = _Request(query, key, value, None, dropout_p, _BOTTOM_RIGHT if is_causal else FULL, scale)
    if not request.is_ours:
        return None
    grads, _ = request.backward(d_out, out, lse, lambda: state.view(torch.int64))
    return _like_inputs(request, grads)


def _efficient(
    keep: KeepSeed,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    request = _Request(query, key, value, attn_bias, dropout_p, CAUSAL if is_causal else FULL, scale)
    if not request.is_ours:
        return None
    out, lse, state = request.forward()
    if not compute_log_sumexp:
        lse = lse.new_empty(*lse.shape[:2], 0)
    elif padding := -lse.shape[2] % _LSE_ROWS:
        lse = F.pad(lse, (0, padding), value=torch.inf)
    return _with_heads_after_length(out), lse, *_seed_and_offset(keep, dropout_p, state)


def _efficient_backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    grad_input_mask: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    request = _Request(query, key, value, attn_bias, dropout_p, CAUSAL if is_causal else FULL, scale)
    if not request.is_ours:
        return None
    lse, learns_bias = lse[..., : query.shape[2]].contiguous(), attn_bias is not None and grad_input_mask[3]
    grads, d_bias = request.backward(d_out, out, lse, lambda: torch.stack([seed, offset]), learns_bias)
    if d_bias is not None:
        keys = d_bias.shape[-1]
        padding = -keys % _BIAS_COLUMNS
        d_bias = F.pad(d_bias, (0, padding))[..., :keys] if padding else d_bias.contiguous()
    return *map(_with_heads_after_length, grads), d_bias


def forward_operators(keep: KeepSeed) -> dict[str, Callable[..., Any]]:
    """`keep` is called with the seed of each call that has dropout."""
    kernels: dict[str, Callable[..., Any]] = {"cudnn": _cudnn, "flash": _flash, "efficient": _efficient}
    return {f"_scaled_dot_product_{name}_attention": functools.partial(run, keep) for name, run in kernels.items()}


BACKWARD: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
