"""`ScaledTensor`: 8-bit codes that keep their scale through views and copies, and hand it to attention.

A scale is `[batch, length, heads]`, each full or 1, where `heads` cuts all later dimensions into equal runs. For a view
it is first given the tensor's own rank, so that the same operator applies to it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import torch_private
from ..call import Call, Quantization
from ..strides import without_expansion
from .formats import canonical_scale, times_scale, without_tiles


def in_full_rank(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """The scale in a form that broadcasts to `shape`."""
    scale = without_tiles(canonical_scale(scale), shape[1] if len(shape) > 1 else 1)
    batch, length, heads = scale.shape
    if len(shape) < 3:
        return scale.reshape((batch, length)[: len(shape)])
    covered = next(rank for rank in range(2, len(shape) + 1) if math.prod(shape[2:rank]) % heads == 0)
    repeats = math.prod(shape[2:covered]) // heads
    if repeats > 1:
        scale = scale.repeat_interleave(repeats, 2)
    return scale.reshape(batch, length, *shape[2:covered], *[1] * (len(shape) - covered))


def from_full_rank(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `in_full_rank`. It also drops what was only expanded."""
    scale = without_expansion(scale)
    if scale.ndim < 3:
        return scale.reshape(*scale.shape, *[1] * (3 - scale.ndim))
    covered = max((dim + 1 for dim in range(2, scale.ndim) if scale.shape[dim] != 1), default=2)
    scale = scale.reshape(scale.shape[:covered]).expand(-1, -1, *shape[2:covered])
    return scale.reshape(*scale.shape[:2], math.prod(shape[2:covered]))


def reshaped(scale: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Only the dimensions that change are written out."""

    def agreeing(a: Sequence[int], b: Sequence[int]) -> int:
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))

    start = agreeing(old, new)
    kept_at_end = agreeing(old[start:][::-1], new[start:][::-1])
    old_end, new_end = len(old) - kept_at_end, len(new) - kept_at_end
    before, after = scale.shape[:start], scale.shape[old_end:]
    if scale.shape[start:old_end].numel() == 1:
        return scale.reshape((*before, *[1] * (new_end - start), *after))
    return scale.expand(*before, *old[start:old_end], *after).reshape((*before, *new[start:new_end], *after))


def selected(scale: Tensor, dim: int, index: Tensor) -> Tensor:
    return scale if scale.shape[dim] == 1 else scale.index_select(dim, index)


def indexed(scale: Tensor, shape: Sequence[int], indices: Sequence[Tensor | None]) -> Tensor:
    """Returns the scale of `x[indices]`, where None stands for a whole dimension."""
    sizes: list[int] = []
    for index in indices:
        count = index.ndim if index is not None and index.dtype == torch.bool else 1
        sizes += [-1] if index is None else shape[len(sizes) : len(sizes) + count]
    return torch.ops.aten.index(scale.expand(*sizes, *scale.shape[len(sizes) :]), indices)


aten = torch.ops.aten
Dequantizer = Callable[[Tensor, Tensor], Tensor]


class ScaledTensor(Tensor):
    """FP8 or INT8 data, and a float32 `scale` that multiplies it back to real values.

    `scale` is a scalar, `[batch or sequences, heads]`, or `[batch, length, heads]`, where INT8 and its values may have
    tiles of 128 rows for the length. Centred keys also have a `shift` to add, which broadcasts to them. Views and
    copies keep both. Any other operator raises: call `dequantize` or `unpack` first.
    """

    _codes: Tensor
    scale: Tensor
    shift: Tensor | None
    dequant_func: Dequantizer
    original_dtype: torch.dtype

    __torch_function__ = torch_private.no_torch_function

    @staticmethod
    def __new__(
        cls: Any,
        data: Tensor,
        scale: Tensor,
        dequant_func: Dequantizer,
        original_dtype: torch.dtype,
        require_grad: bool = False,
        shift: Tensor | None = None,
    ) -> ScaledTensor:
        codes = data._codes if isinstance(data, ScaledTensor) else data.detach() if data.requires_grad else data
        self = torch_private.make_wrapper_subclass(
            cls,
            codes.shape,
            codes.stride(),
            codes.storage_offset(),
            dtype=codes.dtype,
            device=codes.device,
            requires_grad=require_grad,
        )
        self._codes = codes
        self.scale = scale
        self.shift = shift
        self.dequant_func = dequant_func
        self.original_dtype = original_dtype
        return self

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__()

    def unpack(self) -> tuple[Tensor, Tensor]:
        """The codes, as an ordinary tensor on the same memory, and the scale."""
        return self._codes, self.scale

    def dequantize(self) -> Tensor:
        real = self.dequant_func(self._codes.float(), self.scale)
        return (real if self.shift is None else real + self.shift).to(self.original_dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ScaledTensor(shape={self.shape}, scale={self.scale.shape}, original_dtype={self.original_dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        x, *rest = args or (None,)
        kwargs = kwargs or {}
        if func in _COMPOSITE:  # inference mode has no autograd above to take them apart
            return torch_private.decomposition(func)(*args, **kwargs)
        if not isinstance(x, ScaledTensor) or func not in _RULES:
            raise _would_lose_scale(func)
        # A view of an ordinary tensor needs a version counter, even in inference mode.
        with torch.inference_mode(x.is_inference() if func.is_view else torch.is_inference_mode_enabled()):
            results = _RULES[func](func, x, *rest, **kwargs)
            if x.shift is not None and results is not x:
                _pass_shift_on(func, x, x.shift, results, rest, kwargs)
            return results

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Dequantizer, torch.dtype]]:
        return ["_codes", "scale", *["shift"] * (self.shift is not None)], (self.dequant_func, self.original_dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> ScaledTensor:
        return ScaledTensor(inner["_codes"], inner["scale"], *context, shift=inner.get("shift"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A call of a public name, so that it does not depend on this module."""
        shift = () if self.shift is None else (self.shift,)
        if self.dequant_func is dequantized:
            return pack_fp8_tensorwise_per_head, (self._codes, self.scale, self.original_dtype, *shift)
        return ScaledTensor, (self._codes, self.scale, self.dequant_func, self.original_dtype, False, *shift)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def dequantized(x: Tensor, scale: Tensor) -> Tensor:
    """The usual `dequant_func`."""
    return times_scale(x._codes if isinstance(x, ScaledTensor) else x, scale)


def pack_fp8_tensorwise_per_head(
    x: Tensor, scale: Tensor | float, original_dtype: torch.dtype, shift: Tensor | None = None
) -> ScaledTensor:
    """Attaches a scale to 8-bit data. For grouped heads, that of the query may have an entry for each key head."""
    return ScaledTensor(
        x, torch.as_tensor(scale, dtype=torch.float32, device=x.device), dequantized, original_dtype, shift=shift
    )


ScaledTensor.__module__ = pack_fp8_tensorwise_per_head.__module__ = "fusedops.fmha.common"
torch.serialization.add_safe_globals([pack_fp8_tensorwise_per_head])


def _would_lose_scale(operator: object) -> NotImplementedError:
    return NotImplementedError(
        f"{operator} would lose the scale of a ScaledTensor; use .dequantize(), or .unpack() for its codes and scale"
    )


def _goes_by_sequence(x: ScaledTensor) -> bool:
    """Then only a mask can tell which rows an entry of the scale belongs to."""
    return x.scale.ndim > 1 and x.scale.shape[0] not in (1, x.shape[0])


def _full_rank_scale(operator: object, x: ScaledTensor) -> Tensor:
    if _goes_by_sequence(x):
        raise _would_lose_scale(f"with a scale for each packed sequence, {operator}")
    return in_full_rank(x.scale, x.shape)


def _with_full_rank_scale(x: ScaledTensor, codes: Tensor, scale: Tensor) -> ScaledTensor:
    if x.scale.numel() == 1:
        return ScaledTensor(codes, x.scale, x.dequant_func, x.original_dtype)
    return ScaledTensor(codes, from_full_rank(scale, codes.shape), dequantized, x.original_dtype)


def _alias(func: Any, x: ScaledTensor) -> Tensor:
    return ScaledTensor(func(x._codes), x.scale, x.dequant_func, x.original_dtype)


def _copy(func: Any, x: ScaledTensor, **options: Any) -> Tensor:
    codes = func(x._codes, **options)
    return ScaledTensor(codes, x.scale.to(codes.device, copy=True), x.dequant_func, x.original_dtype)


def _view(func: Any, x: ScaledTensor, *arguments: Any, **options: Any) -> Any:
    codes = func(x._codes, *arguments, **options)
    scales = func(_full_rank_scale(func, x).expand(x.shape), *arguments, **options)
    if isinstance(codes, Tensor):
        return _with_full_rank_scale(x, codes, scales)
    return [_with_full_rank_scale(x, *pair) for pair in zip(codes, scales, strict=True)]


def _slice(func: Any, x: ScaledTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    if not _goes_by_sequence(x) or (dim % x.ndim == 1 and (start or step != 1)):
        return _view(func, x, dim, start, end, step)
    codes, scale = func(x._codes, dim, start, end, step), x.scale
    if dim % x.ndim > 1:
        shape = (len(scale), 1, *x.shape[2:])
        scale = func(in_full_rank(scale, shape).expand(shape), dim, start, end, step)
        scale = from_full_rank(scale, codes.shape)
    return ScaledTensor(codes, scale, dequantized, x.original_dtype)


def _reshape(func: Any, x: ScaledTensor, shape: Sequence[int]) -> Tensor:
    codes = func(x._codes, shape)
    if codes.shape == x.shape:
        return ScaledTensor(codes, x.scale, x.dequant_func, x.original_dtype)
    return _with_full_rank_scale(x, codes, reshaped(_full_rank_scale(func, x), x.shape, codes.shape))


def _index_select(func: Any, x: ScaledTensor, dim: int, index: Tensor) -> Tensor:
    scale = selected(_full_rank_scale(func, x), dim, index)
    return _with_full_rank_scale(x, func(x._codes, dim, index), scale)


def _index(func: Any, x: ScaledTensor, indices: Sequence[Tensor | None]) -> Tensor:
    scale = indexed(_full_rank_scale(func, x), x.shape, indices)
    return _with_full_rank_scale(x, func(x._codes, indices), scale)


def _same_shift(x: ScaledTensor, other: ScaledTensor) -> bool:
    if x.shift is None or other.shift is None or x.shift is other.shift:
        return x.shift is other.shift
    return bool((x.shift == other.shift.to(x.device)).all())


def _pass_shift_on(func: Any, x: ScaledTensor, shift: Tensor, results: Any, rest: Any, options: Any) -> None:
    """It has the rank of its tensor, so what a rule does to a scale of that rank applies to it."""
    rule, results = _RULES[func], [results] if isinstance(results, Tensor) else results
    if rule is _alias:
        shifts = shift
    elif rule is _copy:
        shifts = shift.to(results[0].device, copy=True)
    elif rule is _reshape:
        shifts = reshaped(shift, x.shape, results[0].shape)
    elif rule is _index_select:
        shifts = selected(shift, *rest)
    elif rule is _index:
        shifts = indexed(shift, x.shape, *rest)
    else:
        shifts = func(shift.expand(x.shape), *rest, **options)
    for result, own in zip(results, [shifts] if isinstance(shifts, Tensor) else shifts, strict=True):
        result.shift = without_expansion(own)


def _write(func: Any, x: ScaledTensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Takes bare codes, or a `ScaledTensor` with the same scale."""
    if source.dtype != x.dtype:
        raise _would_lose_scale(f"copying {source.dtype} into {x.dtype}")
    if isinstance(source, ScaledTensor):
        own, theirs = _full_rank_scale(func, x), _full_rank_scale(func, source)
        if source.scale is not x.scale and (own != theirs.to(own.device)).any():
            raise _would_lose_scale("copying between different scales")
        if not _same_shift(x, source):
            raise _would_lose_scale("copying between different shifts, which `centre=False` avoids,")
        source = source._codes
    func(x._codes, source, non_blocking)
    return x


_VIEWS = (
    *(aten.select.int, aten.transpose.int, aten.permute.default, aten.t.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int),
)
_COMPOSITE = (
    *(aten.reshape.default, aten.contiguous.default, aten.narrow.default, aten.chunk.default, aten.mT.default),
    *(aten.flatten.using_ints, aten.unflatten.int, aten.movedim.int),
    *(aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other),
)
_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.detach.default, aten.alias.default), _alias),
    **dict.fromkeys((aten.clone.default, torch_private.to_copy), _copy),
    **dict.fromkeys((aten.view.default, torch_private.unsafe_view), _reshape),
    **dict.fromkeys(_VIEWS, _view),
    aten.slice.Tensor: _slice,
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.copy_.default: _write,
}


def _codes_and_scale(name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scale = x.unpack() if isinstance(x, ScaledTensor) else (x, torch.ones((), device=x.device))
    if not isinstance(scale, Tensor) or not scale.is_floating_point() or scale.ndim > 3:
        raise TypeError(f"the scale of {name} must be a floating-point tensor of at most 3 dimensions")
    if x.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"{name} requires a gradient, but attention on a ScaledTensor has no backward")
    return codes, canonical_scale(scale.detach()).float().contiguous()


def _shift_of_keys(call: Call) -> Tensor | None:
    """`[batch or 1, 1, heads, dim]`."""
    for name, x in (("query", call.q), ("value", call.v)):
        if isinstance(x, ScaledTensor) and x.shift is not None:
            raise ValueError(f"{name} has a shift, which only key may have")
    k = call.k
    if not isinstance(k, ScaledTensor) or k.shift is None or k.ndim < 3:
        return None
    if k.shift.ndim != k.ndim or k.shift.shape[1] != 1:
        raise ValueError(f"the shift of key must be the same in all its rows, got {list(k.shift.shape)}")
    return k.shift.detach().float().expand(-1, 1, *k.shape[2:]).reshape(k.shift.shape[0], 1, -1, k.shape[-1])


def unwrap(call: Call) -> Call:
    """Moves the scales of the operands into the call's `quantization`."""
    has_real_queries = not isinstance(call.q, ScaledTensor) and call.q.dtype.itemsize > 1
    q, q_scale = (call.q, None) if has_real_queries else _codes_and_scale("query", call.q)
    k, k_scale = _codes_and_scale("key", call.k)
    v, v_scale = _codes_and_scale("value", call.v)
    is_real = q.dtype == torch.int8 and not isinstance(call.v, ScaledTensor) and v.dtype.itemsize > 1
    scales = Quantization(q_scale, k_scale, None if is_real else v_scale, _shift_of_keys(call))
    return Call(q, k, v, call.mask, call.modifiers, scales)
