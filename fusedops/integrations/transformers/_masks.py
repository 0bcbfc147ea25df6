"""The masks that a transformers model gets under "fusedops".

To the model each is the additive tensor that "eager" would give it, since many compute with it themselves.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._attention.mask import Mask
from ..._runtime import torch_private
from ..._runtime.tracing import can_read
from . import _block_masks, _compiled_masks, _documents
from ._names import NAME
from ._patterns import Pattern, Spans, intervals, pattern_of, recognize, structure_of

_ELEMENTS_AT_ONCE = 1 << 26


class StructuredMask(Tensor):
    """An additive `[batch, 1, queries, keys]` that is only written out if a model computes with it."""

    structure: Mask | None
    dense: Callable[[], Tensor]
    block_mask: Any = None
    """`flex_attention` takes this where there is no structure."""
    separated: Callable[[Tensor], Tensor | None] | None = None
    """Given `position_ids`, this returns a mask that also separates their documents, or None if this one does."""
    by_key_head: Callable[[int], Mask] | None = None
    """In a step of decoding, this gives the structure in which each of so many key heads is a sequence."""

    __torch_function__ = torch_private.no_torch_function

    @staticmethod
    def __new__(
        cls: Any, shape: Any, dtype: torch.dtype, device: Any, structure: Mask | None, dense: Callable[[], Tensor]
    ) -> Any:
        self = torch_private.make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.structure, self.dense = structure, dense
        return self

    def __init__(self, *arguments: Any) -> None:
        super().__init__()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # as activation checkpointing does
            mask = args[0]
            detached = cls(mask.shape, mask.dtype, mask.device, mask.structure, mask.dense)
            detached.block_mask, detached.separated = mask.block_mask, mask.separated
            return detached
        if isinstance(args[0], cls) and (torch_private.writes_to_arguments(func) or func.is_view):
            args[0].structure = args[0].block_mask = args[0].separated = None  # what follows may write to it
        with torch.overrides.enable_reentrant_dispatch():  # transformers may write a mask out under vmap
            args, kwargs = torch_private.pytree.tree_map_only(cls, lambda mask: mask.dense(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _written_out(batch: int, q_length: int, kv_length: int, q_offset: Any, **options: Any) -> Any:
    from transformers.masking_utils import eager_mask

    additive = eager_mask(batch, q_length, kv_length, q_offset, **options)
    if additive is not None and q_length > 1:  # unlike a mask that the user gives, it may still be cut into documents
        additive.has_no_past = q_offset == 0
    return additive


def _static_prefill(batch: int, q_length: int, kv_length: int, q_offset: int, options: dict[str, Any]) -> Tensor | None:
    """A prompt is usually not compiled, and then `as_structured` finds its structure again."""
    structured = mask(batch, q_length, kv_length, q_offset, **options)
    if not isinstance(structured, StructuredMask):
        return structured
    with torch.inference_mode(False):  # so that the tensor counts its edits
        additive = _written_out(batch, q_length, kv_length, q_offset, **options)
    if additive is not None:
        additive.written_from = structured, torch_private.version(additive)
    return additive


def as_structured(given: Tensor | None) -> Tensor | None:
    """The `StructuredMask` that a plain one was written from, unless it has been edited since."""
    if given is None or torch.compiler.is_compiling() or not hasattr(given, "written_from"):
        return given
    structured, version = given.written_from
    return structured if version == torch_private.version(given) else given


def _for_compiled_code(
    batch: int, q_length: int, kv_length: int, q_offset: Any, options: dict[str, Any], device: torch.device
) -> Tensor | None:
    """A plain tensor, marked with what is known of its structure."""
    from transformers.masking_utils import causal_mask_function

    causal = options.get("mask_function", causal_mask_function) is causal_mask_function
    padding = options.get("attention_mask")
    one_step = q_length == 1 and can_read(device) and q_offset.numel() == 1 and options.get("kv_offset", 0) == 0
    if causal and one_step and (padding is None or padding.shape[:-1] == (batch,)):
        dtype = options.get("dtype", torch.float32)
        return _compiled_masks.causal_step(batch, kv_length, q_offset.to(device), padding, dtype)
    if q_length > 1 and can_read(device) and q_offset.numel() == 1:
        return _static_prefill(batch, q_length, kv_length, int(q_offset), options)
    additive = _written_out(batch, q_length, kv_length, q_offset, **options)
    unbroken = causal and padding is None
    if unbroken or can_read(device):
        _compiled_masks.mark_runs(additive, may_have_holes=not unbroken)
    if torch.compiler.is_dynamo_compiling() and not isinstance(q_offset, Tensor) and not q_offset:
        _compiled_masks.mark_documents(additive, options)
    return additive


def mask(batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, **options: Any) -> Tensor | None:
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

    device = torch.device(options.get("device", "cpu"))
    function = options.get("mask_function", causal_mask_function)
    # A static cache, whose offset is a tensor, is meant for compiled code.
    if not can_read(device) or isinstance(q_offset, Tensor):
        return _for_compiled_code(batch_size, q_length, kv_length, q_offset, options, device)

    kv_offset = options.get("kv_offset", 0)
    whole = options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    pattern = pattern_of(function) if isinstance(kv_offset, int) else None
    structure = spans = None
    if not batch_size * q_length * kv_length:
        return _written_out(batch_size, q_length, kv_length, q_offset, **options)
    if pattern is not None and (spans := Spans.of(options.get("attention_mask"), batch_size, kv_offset, kv_length)):
        if function is bidirectional_mask_function and options.get("allow_is_bidirectional_skip") and spans.are_full:
            return None
        structure = structure_of(pattern, spans, q_length, q_offset, kv_offset, device)
    else:  # only the mask itself can tell
        rows = max(_ELEMENTS_AT_ONCE // (batch_size * kv_length), 1)
        runs = intervals(
            sdpa_mask(batch_size, min(rows, q_length - first), kv_length, q_offset + first, **whole)[:, 0]
            for first in range(0, q_length, rows)
        )
        structure = runs and recognize(*runs, kv_length, device)
    dense = functools.cache(lambda: _written_out(batch_size, q_length, kv_length, q_offset, **whole))
    block_mask = None if structure else _block_masks.block_mask(batch_size, q_length, kv_length, q_offset, options)
    if structure is None and block_mask is None:
        return dense()
    shape = (batch_size, 1, q_length, kv_length)
    result = StructuredMask(shape, options.get("dtype", torch.float32), device, structure, dense)
    result.block_mask = block_mask
    if q_offset == 0 and kv_offset == 0 and 1 < q_length <= kv_length and not (pattern and pattern.has_documents):
        result.separated = _Separator(shape, pattern, whole)
    if pattern is not None and spans is not None and structure and structure.seqs is not None and q_length == 1:
        result.by_key_head = _by_key_head(pattern, spans, q_offset - kv_offset, device)
    return result


class _Separator:
    """Makes a mask again with its documents separated. Every layer asks, so it remembers its last answer."""

    def __init__(self, shape: tuple[int, ...], pattern: Pattern | None, options: dict[str, Any]) -> None:
        self._shape = shape
        self._has_chunks = pattern is not None and bool(pattern.groups)
        self._options = options
        self._last: tuple[Tensor, Tensor | None] | None = None

    def __call__(self, position_ids: Tensor) -> Tensor | None:
        if self._last is None or self._last[0] is not position_ids:
            self._last = position_ids, self._separate(position_ids)
        return self._last[1]

    def _separate(self, position_ids: Tensor) -> Tensor | None:
        from transformers import masking_utils

        batch, _, q_length, kv_length = self._shape
        if not _documents.fits(position_ids, batch, q_length):
            return None
        padding = masking_utils.prepare_padding_mask(self._options.get("attention_mask"), kv_length, 0)
        starts = _documents.read_starts(position_ids, None if padding is None else padding[:, :q_length].bool())
        if starts is None:
            return None
        numbers = _documents.numbered(starts, batch, kv_length).to(self._options.get("device", "cpu"))
        function = self._options.get("mask_function", masking_utils.causal_mask_function)
        if self._has_chunks:
            function = _documents.each_from_the_start(function, numbers)
        function = masking_utils.and_masks(function, masking_utils.packed_sequence_mask_function(numbers))
        return mask(batch, q_length, kv_length, 0, **self._options | {"mask_function": function})


def _by_key_head(pattern: Pattern, spans: Spans, diagonal: int, device: torch.device) -> Callable[[int], Mask] | None:
    """The call has one query, which stands on key `diagonal`."""
    if pattern.groups or pattern.positions:
        return None
    left, right, _ = pattern.band
    starts = spans.starts if left is None else [min(max(start, diagonal - left), spans.keys) for start in spans.starts]
    ends = spans.ends if right is None else [min(end, diagonal + right + 1) for end in spans.ends]
    seen = Spans(starts, list(map(max, starts, ends)), spans.keys)
    return functools.cache(lambda heads: Mask(seqs=seen.sequences(1, device, copies=heads)))


def noting_static_caches(preprocess: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the step that finds a mask's sizes, so that the offset into any static cache is a tensor.

    The mask interface is not told of the cache, so no public hook can do this.
    """
    config_name, embeddings_name, _, cache_name = list(inspect.signature(preprocess).parameters)[:4]

    @functools.wraps(preprocess)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        found = preprocess(*arguments, **options)
        config = arguments[0] if arguments else options[config_name]
        if config._attn_implementation != NAME:
            return found
        cache = arguments[3] if len(arguments) > 3 else options.get(cache_name)
        device = (arguments[1] if len(arguments) > 1 else options[embeddings_name]).device
        *leading, q_offset, kv_offset = found
        if getattr(cache, "is_compileable", False) and isinstance(q_offset, int) and can_read(device):
            return *leading, torch.full((), q_offset, device=device), kv_offset
        return found

    return wrapper
