"""A call without its tensors: everything that choosing and planning a kernel may depend on."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._runtime.device import Device
from .functions import records
from .latent import APART
from .mask import FULL, PACKED, PADDED, Band, ListsSignature, Packing
from .modifiers import Bias, ModifiersSignature
from .strides import Operand, Strides, broadcast_strides


class Scale(NamedTuple):
    """The shape of a contiguous scale. Each size is full or 1, but a query's heads may be those of the keys."""

    sequences: int
    rows: int
    heads: int

    @property
    def by_row(self) -> bool:
        return self.rows > 1

    @property
    def strides(self) -> Strides:
        return broadcast_strides(self, (self.rows * self.heads, self.heads, 1))

    def row_strides(self, problem: Problem, rows: int) -> Strides:
        """Returns the strides of a scale that has been through `scales_by_row`."""
        return (Scale(1, rows, self.heads) if problem.packing is not None and self.sequences > 1 else self).strides


class Int8(NamedTuple):
    """What else there is to know of a call whose q and k are INT8."""

    out_dtype: torch.dtype
    fp8_values: bool
    """The weights may then be rounded to FP8 too."""
    centred: bool


class Problem(NamedTuple):
    device: Device
    dtype: torch.dtype
    batch: int
    q_len: int
    """Rows of q: one sequence of a dense batch, or all of a packed one."""
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    operands: tuple[Operand, ...]
    scale: float
    band: Band = FULL
    packing: Packing | None = None
    sequences: int = 0
    """How many a packed batch has."""
    lists: ListsSignature | None = None
    modifiers: ModifiersSignature = ModifiersSignature()
    dropout: float = 0.0
    dropout_shard: int = 0
    needs_lse: bool = False
    deterministic: bool = False
    traced: bool = False
    gradient_per_head: bool = False
    """K and V came expanded, so dk and dv have `heads` heads and not `kv_heads`."""
    lse_gradient: bool = False
    shared_gradients: bool = False
    """q, k and v are views of one tensor, so one buffer for their gradients can save a copy."""
    trimmed: tuple[int, int] = (0, 0)
    """Keys that an adapter cut off before and after these. ALiBi and dropout count them."""
    table_width: int = 0
    """The pages of a sequence in a page table."""
    allow_tf32: bool = False
    scales: tuple[Scale, ...] | None = None
    fp8_pairs: bool = False
    """Each element of q and k is two FP8 numbers."""
    fp8_cache: bool = False
    """K and V are FP8, and `dtype` is that of 16-bit queries."""
    int8: Int8 | None = None
    latent: int = 0
    """`JOINED` or `APART`, for a call of latent attention."""
    values_in_keys: bool = False
    cache_groups: int = 0
    """If K and V are codes in int32 words: how many coefficients a row has."""
    heads_first: bool = False
    """A kernel may lay out its output as `[batch, heads, length, dim]`, which saves the caller a copy."""
    forced: bool = False
    """An override names the backends. Only then do borrowed FP8 kernels run, which round the weights to FP8."""

    @property
    def bias(self) -> Bias | None:
        return self.modifiers.bias

    @property
    def functions(self) -> records.FunctionsSignature | None:
        return self.modifiers.functions

    def with_bias(self, bias: Bias) -> Problem:
        return self._replace(modifiers=self.modifiers._replace(bias=bias))

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        keys = (self.batch, self.kv_len, self.kv_heads)
        key_dim = self.head_dim - self.value_dim if self.latent == APART else self.head_dim
        return (self.batch, self.q_len, self.heads, self.head_dim), (*keys, key_dim), (*keys, self.value_dim)

    @property
    def max_q_len(self) -> int:
        return self.q_len if self.packing is None else self.packing.max_q_len

    @property
    def max_kv_len(self) -> int:
        return self.kv_len if self.packing is None else self.packing.max_kv_len

    @property
    def is_quantized(self) -> bool:
        return self.has_fp8_keys or self.dtype == torch.int8 or self.cache_groups > 0

    @property
    def has_fp8_keys(self) -> bool:
        return self.fp8_cache or self.dtype == torch.float8_e4m3fn

    @property
    def has_fp8_keys_by_head(self) -> bool:
        """Whether K and V are FP8, with at most a scale for each sequence and head."""
        return self.has_fp8_keys and not (self.scales and any(scale.by_row for scale in self.scales[1:]))

    @property
    def reads_fp8_cache(self) -> bool:
        """Whether such keys lie in a cache, or meet 16-bit queries."""
        return self.has_fp8_keys_by_head and (self.uses_cache or self.fp8_cache)

    @property
    def key_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_cache else self.dtype

    @property
    def page_size(self) -> int:
        """It is 0 without pages."""
        return 0 if self.packing is None else self.packing.page_size

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.q_len, self.kv_len, self.heads, self.lists and self.lists.places)

    @property
    def may_have_empty_rows(self) -> bool:
        """Whether the lengths and the band, as opposed to a bias, may leave a query without keys."""
        if self.packing is None:
            return self.band.has_empty_rows(self.q_len, self.kv_len)
        return not self.packing.same_lengths

    @property
    def hides_packed_keys(self) -> bool:
        """Whether the band may hide some keys of a packed sequence from all its queries."""
        if self.packing is None or self.packing.same_lengths:
            return False
        return self.band.left is not None or (self.band.right is not None and not self.band.bottom_right)

    @property
    def bias_is_broadcast(self) -> bool:
        """Whether the gradient of the bias is a sum over some dimension."""
        return self.bias is not None and self.bias.shape != (self.batch, self.heads, self.q_len, self.kv_len)

    @property
    def uses_cache(self) -> bool:
        return self.packing is not None and self.packing.layout != PACKED

    @property
    def keys_may_overlap(self) -> bool:
        return self.packing is not None and self.packing.layout not in (PACKED, PADDED)

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    @property
    def out_dtype(self) -> torch.dtype:
        return default_output_dtype(self.dtype) if self.int8 is None else self.int8.out_dtype

    @property
    def out_strides(self) -> Strides:
        """The usual contiguous ones, unless the heads come first."""
        rows, heads, dim = self.q_len, self.heads, self.value_dim
        if self.heads_first:
            return heads * rows * dim, dim, rows * dim, 1
        return rows * heads * dim, heads * dim, dim, 1

    def with_contiguous_operands(self) -> Problem:
        return self._replace(operands=tuple(Operand.contiguous(shape) for shape in self.shapes))

    def __str__(self) -> str:
        q, k, v = (list(shape) for shape in self.shapes)
        parts = [f"{str(self.dtype).removeprefix('torch.')} q {q}, k {k}, v {v} on {self.device}"]
        if self.fp8_cache:
            parts.append("k and v in FP8")
        if self.packing is not None:
            parts.append(f"{self.sequences} {self.packing.layout} sequences")
        if self.band != FULL:
            parts.append(str(self.band))
        if self.lists is not None:
            parts.append(f"lists of {self.lists.keys} keys")
        parts += self.modifiers.phrases()
        if self.dropout:
            parts.append(f"dropout {self.dropout}")
        return ", ".join(parts)


def default_output_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype.itemsize == 1 else dtype
