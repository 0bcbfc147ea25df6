"""INT8 on the forward kernel. Q and K pass for 16-bit tensors of half the head size, and V is 16-bit or FP8."""

from __future__ import annotations

from ....._runtime.driver import MapLayout
from ....adapters import Adapter
from ....call import Call
from ....problem import Problem
from ....quantization.formats import SCALE_TILE, Format, allocate, tile_strides
from ....strides import Operand


def _is_readable(operand: Operand, itemsize: int) -> bool:
    *outer, last = operand.strides
    return operand.aligned and last == 1 and not any(stride * itemsize % 16 for stride in outer)


def _has_tile_layout(problem: Problem) -> bool:
    """Whether K and V are as `quantize_int8` leaves them for an FP8 product."""
    assert problem.scales is not None
    _, of_k, of_v = problem.scales
    for operand, shape, transposed in zip(problem.operands[1:], problem.shapes[1:], (False, True), strict=True):
        pairs = zip(shape, operand.strides, tile_strides(shape, transposed), strict=True)
        if not operand.aligned or any(size > 1 and stride != wanted for size, stride, wanted in pairs):
            return False
    blocks_fit = problem.batch * problem.kv_heads * (problem.kv_len + SCALE_TILE) < 1 << 34
    by_tile = of_k == of_v and of_k.rows in (1, -(-problem.kv_len // SCALE_TILE))
    return by_tile and blocks_fit and problem.packing is None


def takes(problem: Problem) -> bool:
    """Whether the kernel takes these inputs as they are. Others are dequantised first."""
    if problem.int8 is None or problem.scales is None or problem.int8.centred:
        return False
    plain = problem.modifiers.has_only("sinks") and not (problem.dropout or problem.table_width)
    sizes = problem.head_dim == problem.value_dim and problem.head_dim in (64, 128, 256) and problem.max_q_len > 16
    q, k, v = problem.operands
    if not (plain and sizes and problem.out_dtype.itemsize == 2 and _is_readable(q, 1)):
        return False
    if problem.scales[0].rows not in (1, problem.q_len):
        return False
    if problem.int8.fp8_values:
        return _has_tile_layout(problem)
    return len(problem.scales) == 2 and not problem.scales[1].by_row and _is_readable(k, 1) and _is_readable(v, 2)


class InPairs(Adapter):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        if problem.int8 is None:
            return
        q, k = (Operand((*(stride // 2 for stride in each.strides[:3]), 1)) for each in problem.operands[:2])
        v = Operand.contiguous(problem.shapes[2]) if problem.int8.fp8_values else problem.operands[2]
        self._key_bytes = problem.batch * tile_strides(problem.shapes[1], False)[0] * problem.int8.fp8_values
        self.inner = problem._replace(dtype=problem.out_dtype, head_dim=problem.head_dim // 2, operands=(q, k, v))

    def inputs(self, call: Call) -> Call:
        """The kernel reads K's padding, which a copy with the same strides may lack."""
        k = call.k
        if k.untyped_storage().nbytes() - k.storage_offset() >= self._key_bytes:
            return call
        return call.with_operands(call.q, allocate(k, Format.INTEGER | Format.BY_TILE).codes.copy_(k), call.v)


def padded_keys(problem: Problem) -> int:
    return -(-problem.kv_len // SCALE_TILE) * SCALE_TILE


def tile_maps(problem: Problem, seen: int, slab: int) -> dict[str, MapLayout]:
    """Returns the tensor maps of K and V for an FP8 product.

    A thread gets the scores of columns 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16, and must supply the weights of keys
    4t to 4t + 3. So K's map brings its rows in that order. It runs over all heads at once, in blocks of 16 rows.
    """
    row_bytes, rows, dim = 2 * problem.head_dim, padded_keys(problem), problem.value_dim
    blocks = problem.batch * problem.kv_heads * rows // 16
    key_strides = (row_bytes, 4 * row_bytes, 2 * row_bytes, 16 * row_bytes)
    value_strides = (rows, dim * rows, problem.kv_heads * dim * rows, 0)
    return {
        "k": MapLayout((problem.head_dim, 2, 4, 2, blocks), key_strides, (slab, 2, 4, 2, SCALE_TILE // 16)),
        "v": MapLayout((seen, dim, problem.kv_heads, problem.batch, 1), value_strides, (SCALE_TILE, dim, 1, 1, 1), 1),
    }
