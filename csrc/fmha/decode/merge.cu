// Merges the segments of each sequence that spans splits, in a fixed order. With few segments each warp takes a row.
// With more, a block takes one row at a time, and its warps share the segments. Polling for them would be no faster
// than waiting for the first kernel.
#include "fmha/decode/splits.cuh"

constexpr int WARPS = 4;
constexpr int FEW_SEGMENTS = 6;
constexpr int ROUNDS = ceil_div(VALUE_DIM, 4 * 32);  // a lane takes four columns in each

struct Merged {
  float top = -INFINITY;
  float total = 0;
  float4 x[ROUNDS] = {};

  template <int N>
  DEVICE void add(const float (&tops)[N], const float (&totals)[N], const float4 (&part)[N][ROUNDS]) {
    float raised = top;
    UNROLL
    for (int i = 0; i < N; ++i) raised = fmaxf(raised, tops[i]);
    const float base = raised == -INFINITY ? 0.f : raised;
    const float shrink = fast_exp2((top - base) * TO_BASE_2);
    top = raised;
    total *= shrink;
    UNROLL
    for (int r = 0; r < ROUNDS; ++r) x[r] = add_scaled({}, x[r], shrink);
    UNROLL
    for (int i = 0; i < N; ++i) {
      const float weight = fast_exp2((tops[i] - base) * TO_BASE_2);
      total += totals[i] * weight;
      UNROLL
      for (int r = 0; r < ROUNDS; ++r) x[r] = add_scaled(x[r], part[i][r], weight);
    }
  }

  // Adds the segments of one of `Sharers` warps. `row` is where the first split would have it, had it continued the
  // sequence.
  template <int AtOnce, int Sharers>
  DEVICE void gather(const Params& p, const float* row, int segments) {
    const u32 step = p.head_blocks.value * ROWS * PARTIAL_FLOATS;
    NO_UNROLL
    for (int first = threadIdx.x / 32 % Sharers; first < segments; first += Sharers * AtOnce) {
      float tops[AtOnce], totals[AtOnce];
      float4 part[AtOnce][ROUNDS];
      UNROLL
      for (int i = 0; i < AtOnce; ++i) {
        // No load is conditional, so that all are in flight at once.
        const int segment = min(first + Sharers * i, segments - 1);
        const float* from = row + max(2 * segment, 1) * step;
        const float2 both = __ldcg((const float2*)(from + VALUE_DIM));
        tops[i] = both.x;
        totals[i] = both.y;
        UNROLL
        for (int r = 0; r < ROUNDS; ++r) {
          part[i][r] = __ldcg((const float4*)from + min(32 * r + lane_index(), VALUE_DIM / 4 - 1));
        }
      }
      __syncwarp();
      UNROLL
      for (int i = 0; i < AtOnce; ++i) tops[i] = first + Sharers * i < segments ? tops[i] : -INFINITY;
      add(tops, totals, part);
    }
  }

  DEVICE void write(const Params& p, int batch, int row, int head) const {
    UNROLL
    for (int r = 0; r < ROUNDS; ++r) {
      const int column = 4 * (32 * r + lane_index());
      if (column < VALUE_DIM) write_result(p, batch, row, head, column, x[r], top, total);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) fusedops_fmha_decode_merge(const __grid_constant__ Params p) {
  __shared__ float4 sums[WARPS][ROUNDS][32];
  __shared__ float tops[WARPS], totals[WARPS];
  // The decoding kernel admits this one after its own wait, so the lengths can be read at once. But whatever they
  // are, this kernel must not end before that one.
  const bool is_last_block = blockIdx.x == gridDim.x - 1;
  if (blockIdx.x < p.check_blocks) {
    p.check.run(blockIdx.x, p.check_blocks, 32 * WARPS);
    if (is_last_block) await_previous_kernel();
    return;
  }
  const u32 block = blockIdx.x - p.check_blocks;
  const int job = block / p.merge_blocks;
  const int split = p.head_blocks.quotient(job);
  const int head_block = p.head_blocks.remainder(job);
  const int warp = threadIdx.x / 32;
  const int lane = lane_index();
  int segments = 0;
  int batch;
  int q_start;
  int q_len = 0;
  each_segment(p, split, [&](const Sequence& s, const Segment& segment) {
    if (segment.begin == 0 && segment.end < s.tiles) {
      segments = 2 + (s.tiles - segment.end - 1) / segment.split_size;
      batch = s.batch;
      q_start = s.q_start;
      q_len = s.q_len;
    }
  });
  if (is_last_block) await_previous_kernel();

  const bool by_warps = segments <= FEW_SEGMENTS;
  NO_UNROLL
  for (int row = block % p.merge_blocks + by_warps * warp * p.merge_blocks; row < ROWS;
       row += (by_warps ? WARPS : 1) * p.merge_blocks) {
    const Query query(p, head_block, row);
    if (query.token >= q_len) return;
    const float* from = partial_row(p, split, false, head_block, row);
    await_previous_kernel();
    Merged own, all;
    if (by_warps) {
      own.gather<FEW_SEGMENTS, 1>(p, from, segments);
      own.write(p, batch, q_start + query.token, query.head);
      continue;
    }
    own.gather<AT_ONCE, WARPS>(p, from, segments);
    __syncthreads();
    UNROLL
    for (int r = 0; r < ROUNDS; ++r) sums[warp][r][lane] = own.x[r];
    if (lane == 0) {
      tops[warp] = own.top;
      totals[warp] = own.total;
    }
    __syncthreads();
    if (warp) continue;
    float4 part[WARPS][ROUNDS];
    UNROLL
    for (int i = 0; i < WARPS; ++i) {
      UNROLL
      for (int r = 0; r < ROUNDS; ++r) part[i][r] = sums[i][r][lane];
    }
    all.add(tops, totals, part);
    all.write(p, batch, q_start + query.token, query.head);
  }
}
