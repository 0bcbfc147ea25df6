"""The one place where the arguments of attention are checked, before any kernel runs."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor

from .call import HALF, Call, Options, Quantization
from .mask import PACKED, PAGED, PAGED_GAPPY, KeyLists, Sequences
from .modifiers import NO_MODIFIERS
from .quantization.formats import FP8, SCALE_TILE

_LAYOUTS = {3: "[batch, length, dim]", 4: "[batch, length, heads, dim]", 5: "[batch, length, groups, heads, dim]"}
_PACKED_LAYOUT = "[rows, heads, dim]"


def check_types(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")


def check_rank(rank: int, **tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.ndim != rank:
            raise ValueError(f"{name} must be {_LAYOUTS[4] if rank == 4 else _PACKED_LAYOUT}, got {list(x.shape)}")


def check_at_least(name: str, value: int, least: int) -> None:
    if not isinstance(value, (int, torch.SymInt)):
        try:
            operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an int, got {type(value).__name__}") from None
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_descale(name: str, given: Any, sequences: int, kv_heads: int) -> None:
    if not isinstance(given, Tensor) or not given.is_floating_point() or given.shape != (sequences, kv_heads):
        raise ValueError(f"{name} must be a floating-point tensor of shape {[sequences, kv_heads]}, got {given!r:.80}")


def check_call(call: Call, options: Options) -> None:
    check_kind(call, options)
    check_sizes(call)


def check_kind(call: Call, options: Options) -> None:
    """What holds for any batch size and lengths."""
    q, k, v = call.operands
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor; pack ragged sequences with BlockDiagonalMask")
    _check_heads(q, k, v, options.keys_apart)
    if not q.device == k.device == v.device:
        raise ValueError(f"query, key and value must be on one device, got {q.device}, {k.device} and {v.device}")
    if _is_cache(q, k, v):
        _check_cache(call)
    elif q.dtype == k.dtype == torch.int8 and call.quantization is not None:
        if not v.is_floating_point() or (v.dtype.itemsize == 1 and v.dtype != FP8):
            raise TypeError(f"with INT8 query and key, value must be float8_e4m3fn or a wider float, got {v.dtype}")
    elif k.dtype == v.dtype == FP8 and q.dtype in HALF:
        if q.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("query requires a gradient, but attention on an FP8 cache has no backward")
    elif not q.dtype == k.dtype == v.dtype:
        raise ValueError(
            "query, key and value must have one dtype, unless key and value are FP8 and query has 16 bits; "
            f"got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    elif not q.is_floating_point():
        raise TypeError(f"query, key and value must have a floating-point dtype, got {q.dtype}")
    if not 0 <= options.p <= 1:
        raise ValueError(f"p, the dropout probability, must lie between 0 and 1, got {options.p}")
    if options.scale is not None and not math.isfinite(options.scale):
        raise ValueError(f"scale must be finite, got {options.scale}")
    check_output_dtype(options.output_dtype)


def check_sizes(call: Call) -> None:
    """The rest."""
    q, k, v, _, _, _ = call
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not q_shape[0] == k_shape[0] == v_shape[0]:
        raise _wrong_shapes("the batch sizes differ", q, k, v)
    if k_shape[1] != v_shape[1]:
        raise _wrong_shapes("key and value have different lengths", q, k, v)
    if call.mask.seqs is not None:
        _check_sequences(call.mask.seqs, q, k)
    if call.mask.lists is not None:
        check_lists(call.mask.lists, q, k)
    if call.modifiers is not NO_MODIFIERS:
        call.modifiers.check(q, k, call.sequences)
    if call.quantization is not None:
        (_check_coefficients if _is_cache(q, k, v) else _check_scales)(call, call.quantization)


def _is_cache(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return k.dtype == v.dtype == torch.int32 and q.dtype in (torch.float16, torch.bfloat16)


def _check_cache(call: Call) -> None:
    q, k, v = call.operands
    dim = q.shape[-1]
    widths = [dim // 4] if call.quantization else [dim // 8 + groups for groups in (1, 2, 4, 8)]
    if dim % 8 or not dim or k.shape[-1] != v.shape[-1] or k.shape[-1] not in widths:
        raise ValueError(
            f"int32 key and value hold {'FP8' if call.quantization else 'int4'} codes, so for head size {dim}, a "
            f"multiple of 8, both need a last size among {widths}; got {k.shape[-1]} and {v.shape[-1]}"
        )
    if q.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("query requires a gradient, but attention on a quantised cache has no backward")


def _check_coefficients(call: Call, coefficients: Quantization) -> None:
    k = call.k
    for name, x in (("k_fp8_scale_shift", coefficients.k), ("v_fp8_scale_shift", coefficients.v)):
        if x is None or (x.shape[:-1], x.dtype, x.device) != (k.shape[:-1], torch.int32, k.device):
            raise ValueError(f"{name} must be int32 of shape {list(k.shape[:-1])} on {k.device}")


def _check_scales(call: Call, scales: Quantization) -> None:
    q, k, sequences = call.q, call.k, call.sequences
    if k.dtype not in (FP8, torch.int8):
        raise TypeError(f"a ScaledTensor must hold float8_e4m3fn or int8, got {k.dtype}")
    if scales.k_shift is not None and (k.dtype == FP8 or scales.k_shift.device != q.device):
        raise ValueError(f"key has a shift, which must be on {q.device} and belong to INT8 codes")
    for name, x, scale in zip(("query", "key", "value"), (q, k, k), scales[:3], strict=True):
        if scale is None:
            continue
        (count, rows, heads), own_heads = scale.shape, math.prod(x.shape[2:-1])
        tiles = (x.shape[1] + SCALE_TILE - 1) // SCALE_TILE if q.dtype == torch.int8 else 1
        whole = count in (1, sequences if rows == 1 else q.shape[0]) and rows in (1, x.shape[1], tiles)
        if not (whole and heads and own_heads % heads == 0 and (x is q or heads in (1, own_heads))):
            raise ValueError(
                f"the scale of {name} must be a scalar, [{sequences}, {own_heads}] or "
                f"[{q.shape[0]}, {x.shape[1]}, {own_heads}], got {list(scale.squeeze(1).shape)}"
            )
        if scale.device != q.device:
            raise ValueError(f"the scale of {name} is on {scale.device}, but query is on {q.device}")


def check_output_dtype(output_dtype: object) -> None:
    if output_dtype is not None and not (isinstance(output_dtype, torch.dtype) and output_dtype.is_floating_point):
        raise TypeError(f"output_dtype must be a floating-point torch.dtype, got {output_dtype!r}")


def _wrong_shapes(cause: str, q: Tensor, k: Tensor, v: Tensor) -> ValueError:
    return ValueError(f"{cause}: query is {list(q.shape)}, key is {list(k.shape)}, value is {list(v.shape)}")


def _check_heads(q: Tensor, k: Tensor, v: Tensor, keys_apart: bool) -> None:
    def fail(cause: str) -> ValueError:
        return _wrong_shapes(cause, q, k, v)

    if q.ndim not in _LAYOUTS or not q.ndim == k.ndim == v.ndim:
        raise fail(f"query, key and value must all have the same layout, one of {', '.join(_LAYOUTS.values())}")
    if q.shape[-1] != k.shape[-1] + (v.shape[-1] if keys_apart else 0) and not _is_cache(q, k, v):
        raise fail("query and key have different head sizes")
    if k.shape[2:-1] != v.shape[2:-1]:
        raise fail("key and value have different numbers of heads")
    if q.shape[2:-1] != k.shape[2:-1]:
        if q.ndim == 5:
            raise fail("in five dimensions, key and value need the groups and heads of query (use expand)")
        if k.shape[2] == 0 or q.shape[2] % k.shape[2] or q.shape[2] == 0:
            raise fail("the heads of query must be a multiple of those of key and value")


def _check_sequences(seqs: Sequences, q: Tensor, k: Tensor) -> None:
    packing, count = seqs.packing, seqs.size
    if q.shape[0] != 1:
        raise ValueError(f"attn_bias lays its sequences end to end, so the batch size must be 1, got {q.shape[0]}")
    if packing.q_rows != q.shape[1]:
        raise ValueError(f"attn_bias describes {packing.q_rows} queries, but query has length {q.shape[1]}")
    key_count = seqs.kv_start.numel() - 1 if seqs.kv_len is None else seqs.kv_len.numel()
    if key_count != count or seqs.kv_start.numel() < count:
        raise ValueError(f"attn_bias has {count} sequences of queries, but {key_count} of keys")
    if packing.layout in (PAGED, PAGED_GAPPY):
        assert seqs.page_table is not None
        if seqs.page_table.ndim != 2 or seqs.page_table.shape[0] < count:
            raise ValueError(
                f"attn_bias.block_tables needs a row for each of {count} sequences, got {list(seqs.page_table.shape)}"
            )
        if packing.page_size < 1 or k.shape[1] % packing.page_size:
            raise ValueError(
                f"key has length {k.shape[1]}, which is not a whole number of pages of {packing.page_size}"
            )
    elif packing.kv_rows != k.shape[1] if packing.layout == PACKED else packing.kv_rows > k.shape[1]:
        raise ValueError(f"attn_bias describes {packing.kv_rows} keys, but key has length {k.shape[1]}")


def check_lists(lists: KeyLists, q: Tensor, k: Tensor) -> None:
    indices = lists.indices
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be int32 or int64, got {indices.dtype}")
    if indices.ndim != 4 or indices.shape[:2] != q.shape[:2] or indices.shape[2] not in (1, k.shape[2]):
        start = f"{q.shape[0]}, {q.shape[1]}"
        raise ValueError(
            f"indices must be [{start}, count] or [{start}, {k.shape[2]}, count], got {list(indices.squeeze(2).shape)}"
        )
    if indices.device != q.device:
        raise ValueError(f"indices is on {indices.device}, but q is on {q.device}")
    for name, x in (("q", q), ("k", k)):
        if not x.is_floating_point() or x.dtype.itemsize == 1:
            raise TypeError(f"with indices, {name} must have a floating-point dtype of 16 bits or more, got {x.dtype}")


def check_backward(call: Call, options: Options, **tensors: Tensor) -> None:
    """`tensors` are the output's gradient, the output and the LSE, in that order and under the caller's names."""
    if not torch.compiler.is_dynamo_compiling():
        check_call(call, options)
    check_types(**tensors)
    q = call.q
    expected = (*q.shape[:-1], call.v.shape[-1])
    for name, tensor in list(tensors.items())[:2]:
        if tensor.shape != expected:
            raise ValueError(f"{name} must have shape {list(expected)}, got {list(tensor.shape)}")
    for name, tensor in tensors.items():
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device}, but query is on {q.device}")
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")
