// Joins the parts of a row and finishes it. The attention kernels and the merge both do so, and must get the same bits.
// So every operation here names its rounding.
//
// The host defines VALUE_DIM, RESULT_IS_BF16, SINKS, SCORE for a score function, and BASE_E if the row maxima are
// natural logarithms (see fmha/modifiers.cuh).
#pragma once
#include "common/element.cuh"
#include "common/strided.cuh"
#include "fmha/jobs/table.cuh"

// A partial row is the sum of the weighted values, and then a sector that starts with its `Total`.
constexpr int PARTIAL_FLOATS = VALUE_DIM + 8;

DEVICE float* partial_row(const Table& table, int index) { return table.partials() + (i64)index * PARTIAL_FLOATS; }

struct Shares {
  float earlier, later;
  DEVICE float mix(float x, float y) const { return fmaf(x, earlier, __fmul_rn(y, later)); }
};

struct alignas(8) Total {
  float row_max, sum;

  // Takes in the next part, and returns how to mix their values.
  DEVICE Shares fold(Total later) {
    constexpr float TO_BASE_2 = BASE_E ? LOG2_E : 1;
    const float top = fmaxf(row_max, later.row_max);
    const float base = top == -INFINITY ? 0.f : top;
    const Shares shares{fast_exp2(__fmul_rn(row_max - base, TO_BASE_2)),
                        fast_exp2(__fmul_rn(later.row_max - base, TO_BASE_2))};
    *this = {top, shares.mix(sum, later.sum)};
    return shares;
  }
};

DEVICE Total total_of(const float* partial) {
  const float2 both = __ldcg((const float2*)(partial + VALUE_DIM));
  return {both.x, both.y};
}

struct Results {
  Strided out;
  float* lse;            // contiguous [batch, heads, q_rows], or null
  float* softmax_stats;  // with a score function: see `Outputs` in call.py
  const float* sinks;
  int batch, heads, q_rows;

  // Returns the factor that normalises a row. With `writes`, it also stores the row's statistics.
  DEVICE float finish(int entry, int row, int head, Total total, bool writes) const {
    const float log_row_sum = __log2f(total.sum);
    const bool is_empty = total.sum == 0;
    float log_sum = fmaf(log_row_sum, LN_2, __fmul_rn(total.row_max, BASE_E ? 1 : LN_2));
    float divisor = total.sum;
    if constexpr (SINKS) {
      const float sink = sinks[head];
      const float lead = __fmul_rn(sink - log_sum, LOG2_E);
      const float top = log_sum < sink ? sink : log_sum;
      divisor = fmaf(fast_exp2(lead), divisor, divisor);
      log_sum = is_empty ? sink : fmaf(__log2f(1 + fast_exp2(-fabsf(lead))), LN_2, top);
    }
    if (writes) {
      const i64 index = ((i64)entry * heads + head) * q_rows + row;
      if (lse) lse[index] = log_sum;
      if constexpr (SCORE) {
        softmax_stats[index] = is_empty ? 0.f : total.row_max;
        softmax_stats[(i64)batch * heads * q_rows + index] = is_empty ? 0.f : log_row_sum;
      }
    }
    return is_empty ? 0.f : __fdividef(1.f, divisor);
  }
};

DEVICE u32 pack_result(float low, float high, float factor) {
  return pack_as<RESULT_IS_BF16>(__fmul_rn(low, factor), __fmul_rn(high, factor));
}
