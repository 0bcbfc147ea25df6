"""Continuous batching, which is what `generate_batch` runs.

transformers gives CUDA graphs, asynchronous batches and block tables only to an implementation whose name has "flash"
and a version in it. So while a batching manager runs, the model has a second name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...flash_attn_interface import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._lowering import refusal
from ._names import FLASH_NAME, NAME

_REFUSED = ("indices", "block_indices", "position_bias", "sinks", "cache")


def switching_names(switch: Callable[..., None]) -> Callable[..., None]:
    """For the manager's `switch_to_cb_friendly_attn`. The manager switches back when it stops."""

    @functools.wraps(switch)
    def wrapper(manager: Any, model: Any, *arguments: Any, **options: Any) -> None:
        if model.config._attn_implementation == NAME:
            model.config._attn_implementation = FLASH_NAME
            manager._original_attn_impl = NAME
        elif model.config._attn_implementation != FLASH_NAME:
            switch(manager, model, *arguments, **options)

    return wrapper


IMPORTERS = {
    "lazy_import_paged_flash_attention": (flash_attn_varlen_func, flash_attn_with_kvcache),
    "lazy_import_flash_attention": ((flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache), ()),
}
"""The manager uses block tables if one of these finds a function for them. Each release of transformers has one."""


def finding_our_functions(importer: Callable[..., Any]) -> Callable[..., Any]:
    """The importer itself would look on the hub."""

    @functools.wraps(importer)
    def wrapper(name: str, *arguments: Any, **options: Any) -> Any:
        return IMPORTERS[importer.__name__] if name == FLASH_NAME else importer(name, *arguments, **options)

    return wrapper


def _update_cache(module: Any, key: Tensor, value: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """In transformers 5.17 this is left to attention. Later, the model has done it before it calls us."""
    cache, layer = options.pop("cache"), module.layer_idx
    group, place = cache.layer_index_to_group_indices[layer]
    options["max_length_q"], options["max_length_k"] = options["max_seqlen_q"], options["max_seqlen_k"]
    if isinstance(options["cu_seq_lens_k"], dict):
        kind = "sliding_attention" if cache.sliding_windows[layer] > 1 else "full_attention"
        options["cu_seq_lens_k"], options["max_length_k"] = (
            options["cu_seq_lens_k"][kind],
            options["max_length_k"][kind],
        )
    if options.get("block_table") is None:
        key, value = cache.update(key, value, layer, options["read_index"], options["write_index"])
        return key[None].transpose(1, 2), value[None].transpose(1, 2)
    options["block_table"] = options["block_table"][group]
    options["k_cache"] = cache.key_cache[place].unflatten(0, (-1, cache.block_size))
    options["v_cache"] = cache.value_cache[place].unflatten(0, (-1, cache.block_size))
    return key, value


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The inputs are `[1, heads, tokens, size]`. A step in which every request decodes comes with a block table."""
    if "max_seqlen_q" in options:
        key, value = _update_cache(module, key, value, options)
    for name in _REFUSED:
        if options.get(name) is not None:
            raise refusal(module, f"honour {name} in continuous batching")

    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    window = sliding_window or getattr(module, "sliding_window", None)
    settings: dict[str, Any] = {
        "softmax_scale": scaling,
        "causal": True,
        "window_size": (window - 1, 0) if window else (-1, -1),
        "softcap": softcap or 0.0,
        "sinks": s_aux,
    }
    key_offsets = options["cu_seq_lens_k"]
    if options.get("block_table") is None:
        longest = (options["max_length_q"], options["max_length_k"])
        return flash_attn_varlen_func(q, k, v, options["cu_seq_lens_q"], key_offsets, *longest, **settings)[None], None
    # A request that only pads the batch has no keys, so its length is -1 and it is idle.
    lengths = key_offsets[: len(q) + 1].diff() - 1
    caches, table = (options["k_cache"], options["v_cache"]), options["block_table"]
    out = flash_attn_with_kvcache(
        q[:, None], *caches, k[:, None], v[:, None], cache_seqlens=lengths, page_table=table, **settings
    )
    return out.transpose(0, 1), None
