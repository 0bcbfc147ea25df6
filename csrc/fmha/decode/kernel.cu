// One segment at a time: tiles of K and V stream through shared memory, and each warp multiplies 16 of
// the head block's rows by its slice of the keys.
#include "fmha/decode/load.cuh"
#include "fmha/softmax.cuh"
#include "fmha/warp_products.cuh"

constexpr int SLICES = WARPS / ROW_TILES;
constexpr int SLICE_KEYS = KEYS / SLICES;
// After a segment, the stages hold each warp's sums, row maxima and totals.
constexpr int SUM_FLOATS = 16 * V::STEPS + 8;
constexpr int ROW_MAX = 16 * V::STEPS;
constexpr int TOTAL = ROW_MAX + 1;
static_assert(SHARED_BYTES == larger(STAGES * STAGE_BYTES, WARPS * 16 * SUM_FLOATS * 4));

using Scores = float[SLICE_KEYS / 2];
using Output = float[8 * V::STEPS];

// Adds up the slices of each row, and writes it or leaves it for the merge.
DEVICE void finish(const Params& p, const Sequence& s, const Segment& segment, int split, int head_block,
                   const float* sums) {
  for (int i = threadIdx.x; i < ROWS * VALUE_DIM / 4; i += THREADS) {
    const int row = i / (VALUE_DIM / 4);
    const int column = i % (VALUE_DIM / 4) * 4;
    const Query query(p, head_block, row);
    if (query.token >= s.q_len) break;
    const float* own = sums + row * SUM_FLOATS;
    const float sink = SINKS && segment.begin == 0 ? p.modifiers.sinks[query.head] * (LOG2_E / TO_BASE_2) : -INFINITY;
    float top = sink;
    UNROLL
    for (int slice = 0; slice < SLICES; ++slice) top = fmaxf(top, own[slice * ROWS * SUM_FLOATS + ROW_MAX]);
    const float base = top == -INFINITY ? 0.f : top;
    float total = fast_exp2((sink - base) * TO_BASE_2);
    float4 x{};
    UNROLL
    for (int slice = 0; slice < SLICES; ++slice) {
      const float weight = fast_exp2((own[ROW_MAX] - base) * TO_BASE_2);
      total += own[TOTAL] * weight;
      x = add_scaled(x, *(const float4*)(own + column), weight);
      own += ROWS * SUM_FLOATS;
    }
    if (segment.end - segment.begin == s.tiles) {
      write_result(p, s.batch, s.q_start + query.token, query.head, column, x, top, total);
    } else {
      float* to = partial_row(p, split, segment.begin == 0, head_block, row);
      __stcg((float4*)(to + column), x);
      if (column < 8) __stcg((float4*)(to + VALUE_DIM + column), float4{top, total, top, total});
    }
  }
}

// The thread's two rows of a head block.
struct QueryRows {
  u32 q[4 * K::STEPS];
  int low[2], high[2];  // the keys that each sees
  float slope[2], diagonal[2];

  DEVICE QueryRows(const Params& p, const Sequence& s, int sequence, int head_block, int upper, u32 lane) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const Query query(p, head_block, upper + 8 * r);
      const bool real = query.token < s.q_len;
      const u32* from = (const u32*)p.q.at(s.batch, s.q_start + query.token, query.head) + lane % 4;
      UNROLL
      for (int i = 0; i < 2 * K::STEPS; ++i) q[2 * i + r] = real && i < HEAD_DIM / 8 ? from[4 * i] : 0;
      const int own = query.token + p.band.shift(s.q_len, s.kv_len);
      low[r] = max(own - p.band.left, s.low);
      high[r] = min(own + p.band.right + 1, s.high);
      if constexpr (ALIBI) {
        slope[r] = p.modifiers.slope(sequence, query.head);
        diagonal[r] = query.token + s.kv_len - s.q_len;
      }
    }
  }

  // `first` is the position of the scores' first key.
  DEVICE void modify_and_mask(const Params& p, Scores& scores, int first, u32 lane, const StagedBias& bias) const {
    if constexpr (SOFTCAP) apply_softcap(scores, p.modifiers);
    if constexpr (ALIBI) {
      UNROLL
      for (int i = 0; i < SLICE_KEYS / 2; ++i) {
        scores[i] += slope[half_of(i)] * fabsf(diagonal[half_of(i)] - (first + (int)(lane % 4 * 2) + column_of(i)));
      }
    }
    if constexpr (BIAS) {  // it holds the band too
      bias.add_to(scores, p.modifiers.logit_scale);
    } else {
      hide_before(scores, low[0] - first, low[1] - first, -INFINITY);
      hide_from(scores, high[0] - first, high[1] - first, -INFINITY);
    }
  }
};

// Waits for the oldest tile in flight, and starts to load another.
DEVICE void advance_stages(Loader& loader) {
  if constexpr (ROW_TILES == 1) {  // a warp reads only what it loaded itself, and can refill a stage sooner
    __syncwarp();
    loader.next();
    await_copies<STAGES - 1>();
    __syncwarp();
  } else {
    await_copies<STAGES - 2>();
    __syncthreads();
    loader.next();
  }
}

// Leaves each warp's sums in `memory`.
DEVICE void attend(const Params& p, const Sequence& s, const Segment& segment, int head_block, char* memory) {
  const u32 shared = shared_address(memory);
  const u32 thread = thread_here();
  const u32 warp = thread / 32;
  const u32 lane = thread % 32;
  const int slice = warp / ROW_TILES;
  const int upper = warp % ROW_TILES * 16 + lane / 4;
  Loader loader(p, s, segment, head_block, shared);
  NO_UNROLL
  for (int i = 0; i < STAGES - 1; ++i) loader.next();
  const QueryRows rows(p, s, segment.sequence, head_block, upper, lane);

  Output o = {};
  Softmax softmax;
  int stage = 0;
  NO_UNROLL
  for (int tile = segment.begin; tile < segment.end; ++tile) {
    advance_stages(loader);
    const u32 keys = shared + stage * STAGE_BYTES + slice * SLICE_KEYS * K::ROW_BYTES;
    const StagedBias bias(shared + stage * STAGE_BYTES + BIAS_AT);
    stage = stage == STAGES - 1 ? 0 : stage + 1;
    if (bias.hides_all()) continue;
    Scores scores = {};
    add_scores<K>(scores, rows.q, keys, lane);
    rows.modify_and_mask(p, scores, s.origin + tile * KEYS + slice * SLICE_KEYS, lane, bias);
    float factor[2];
    if constexpr (BIAS) {
      softmax.natural(scores, factor);
    } else {
      softmax.exact(scores, {p.scale_log2, p.scale_log2}, factor);
    }
    if (any_moved(factor)) {
      UNROLL
      for (int i = 0; i < 8 * V::STEPS; ++i) o[i] *= factor[half_of(i)];
    }
    add_values<V>(o, scores, keys + K::BYTES, lane);
  }

  __syncthreads();
  UNROLL
  for (int r = 0; r < 2; ++r) {
    float* to = (float*)memory + (slice * ROWS + upper + 8 * r) * SUM_FLOATS;
    UNROLL
    for (int i = 0; i < 2 * V::STEPS; ++i) {
      *(float2*)(to + 8 * i + lane % 4 * 2) = {o[4 * i + 2 * r], o[4 * i + 2 * r + 1]};
    }
    const float total = quad_sum(softmax.sum[r]);
    if (lane % 4 == 0) {
      to[ROW_MAX] = softmax.row_max[r];
      to[TOTAL] = total;
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  const int split = p.head_blocks.quotient(blockIdx.x);
  const int head_block = p.head_blocks.remainder(blockIdx.x);
  await_previous_kernel();
  admit_next_kernel();
  if constexpr (PAGED) prefetch_table(p.pages, (i64)p.sequences * p.table_width, threadIdx.x);
  each_segment(p, split, [&](const Sequence& s, const Segment& segment) {
    if (row_block(p, head_block) && Query(p, head_block, 0).token >= s.q_len) return;
    attend(p, s, segment, head_block, memory);
    finish(p, s, segment, split, head_block, (const float*)memory);
    __syncthreads();
  });
  clear_leftover_rows(p, split, head_block, threadIdx.x, THREADS);
}
