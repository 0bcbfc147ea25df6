// Over keys, a thread needs the statistics of 16 queries a step, and loading them costs more than a product.
// So the products subtract them, by summing over 16 more columns.
//
// On the right, a query has 16 bytes: see statistics.cuh. They serve as both halves of those columns. On the left,
// every key has 0.5 against one of the two statistics, and 0 against the other.
#pragma once
#include "common/cluster.cuh"
#include "common/product.cuh"
#include "fmha/backward/config.cuh"
#include "generated/wgmma_bf16.cuh"

enum Statistic { LSE, DELTA };
constexpr u32 TWO_HALVES = 0x3f003f00;  // in bfloat16

// Two columns of the left operand, by their place among four such pairs.
DEVICE u32 selector_pair(Statistic statistic, u32 place) { return place % 4 / 2 == statistic ? TWO_HALVES : 0; }

// Describes unswizzled rows of 16 bytes, in groups of eight that lie `group_stride` apart.
DEVICE u64 repeating_descriptor(u32 address, u32 group_stride) { return address >> 4 | (u64)(group_stride / 16) << 32; }

// compute-sanitizer does not know that the operands repeat, and stops the kernel unless each would fit at its full
// size.
constexpr int SELECTORS_AT = Shared::TILE_BYTES + STREAM_STAGES * STATISTICS_BYTES;
static_assert(!STATISTICS_IN_PRODUCT || SELECTORS_AT + STATISTICS_BYTES <= SHARED_BYTES);
static_assert(!Shared::SELECTORS_BYTES || SELECTORS_AT + SELECTOR_BYTES + 64 * 2 * OPERAND_ROW_BYTES <= SHARED_BYTES);

// Called by one warp, before the block's first barrier.
DEVICE void write_selectors(const Shared& shared) {
  if constexpr (Shared::SELECTORS_BYTES > 0) {
    const u32 own = shared.selectors + 4 * lane_index();
    store_shared(own + LSE * SELECTOR_BYTES, __uint_as_float(selector_pair(LSE, lane_index())));
    store_shared(own + DELTA * SELECTOR_BYTES, __uint_as_float(selector_pair(DELTA, lane_index())));
  }
}

// The left operand.
template <Statistic Which>
struct Selector {
  static constexpr bool IN_REGISTERS = STATISTICS_IN_PRODUCT && Which < SELECTORS_IN_REGISTERS;
  u32 registers[4];

  DEVICE Selector() {
    if constexpr (IN_REGISTERS) {
      UNROLL
      for (int i = 0; i < 4; ++i) registers[i] = selector_pair(Which, thread_here());
      pin(registers);
    }
  }

  // Adds a step to the product `d`, which has not been committed yet.
  template <int N>
  DEVICE void subtract_from(float (&d)[N], const Shared& shared) const {
    const u64 right = repeating_descriptor(shared.statistics(), 8 * OPERAND_ROW_BYTES);
    if constexpr (IN_REGISTERS) {
      wgmma_bf16(d, registers, right, true);
    } else if constexpr (STATISTICS_IN_PRODUCT) {
      wgmma_bf16(d, repeating_descriptor(shared.selectors + Which * SELECTOR_BYTES, 0), right, true);
    }
  }
};

__device__ int4 no_statistics[STREAM_ROWS];

// The loader's part. Rows past the end get zeros: their Q and dO are zeros too, so they add nothing.
DEVICE void load_statistics_operand(u32 to, const int4* from, int rows, u32 barrier) {
  const u32 bytes = min(rows, STREAM_ROWS) * OPERAND_ROW_BYTES;
  bulk_load(to, from, bytes, barrier);
  if (rows < STREAM_ROWS) bulk_load(to + bytes, no_statistics, STATISTICS_BYTES - bytes, barrier);
}
