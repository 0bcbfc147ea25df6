// One piece at a time: tiles of K and V stream through shared memory, and each warp multiplies 16 of
// the unit's rows by its slice of the keys with `mma.sync`, whose small tiles waste little on few rows.
#include "common/warp_product.cuh"
#include "fmha/decode/load.cuh"
#include "fmha/forward/softmax.cuh"

constexpr int SLICES = WARPS / ROW_TILES, SLICE_KEYS = KEYS / SLICES;
// After a piece, the stages hold each warp's sums, references and totals.
constexpr int SUM_FLOATS = 16 * V::STEPS + 8, REFERENCE = 16 * V::STEPS, TOTAL = REFERENCE + 1;
static_assert(SHARED_BYTES == larger(STAGES * STAGE_BYTES, WARPS * 16 * SUM_FLOATS * 4));

// Adds up the slices of each row, and writes it or leaves it for the merge.
DEVICE void finish(const Params& p, const Sequence& s, const Piece& piece, int share, int unit, const float* sums) {
  for (int i = threadIdx.x; i < ROWS * VALUE_DIM / 4; i += THREADS) {
    const int row = i / (VALUE_DIM / 4), column = i % (VALUE_DIM / 4) * 4;
    const Query query(p, unit, row);
    if (query.token >= s.q_len) break;
    const float* own = sums + row * SUM_FLOATS;
    const float sink = SINKS && piece.begin == 0 ? p.modifiers.sinks[query.head] * LOG2_E : -INFINITY;
    float top = sink;
    UNROLL for (int slice = 0; slice < SLICES; ++slice) top = fmaxf(top, own[slice * ROWS * SUM_FLOATS + REFERENCE]);
    const float base = top == -INFINITY ? 0.f : top;
    float total = fast_exp2(sink - base);
    float4 x{};
    UNROLL for (int slice = 0; slice < SLICES; ++slice, own += ROWS * SUM_FLOATS) {
      const float weight = fast_exp2(own[REFERENCE] - base);
      total += own[TOTAL] * weight, x = add_scaled(x, *(const float4*)(own + column), weight);
    }
    x = add_scaled({}, x, total == 0 ? 0.f : __fdividef(1.f, total));
    const float lse = top + __log2f(total);
    if (piece.end - piece.begin == s.tiles) {
      write_result(p, s.batch, s.q_start + query.token, query.head, column, x, lse);
    } else {
      float* to = partial_row(p, share, piece.begin == 0, unit, row);
      __stcg((float4*)(to + column), x);
      if (column < 8) __stcg((float4*)(to + VALUE_DIM + column), float4{lse, lse, lse, lse});
    }
  }
}

DEVICE void attend(const Params& p, const Sequence& s, const Piece& piece, int unit, char* memory) {
  const u32 shared = shared_address(memory), warp = threadIdx.x / 32, lane = lane_index();
  const int slice = warp / ROW_TILES, upper = warp % ROW_TILES * 16 + lane / 4;
  Loader loader(p, s, piece, key_head(p, unit), shared);
  NO_UNROLL for (int i = 0; i < STAGES - 1; ++i) loader.next();

  u32 q[K::STEPS][4];
  int low[2], high[2];
  float slope[2], diagonal[2];
  UNROLL for (int r = 0; r < 2; ++r) {
    const Query query(p, unit, upper + 8 * r);
    const bool real = query.token < s.q_len;
    const u32* from = (const u32*)p.q.at(s.batch, s.q_start + query.token, query.head) + lane % 4;
    UNROLL for (int i = 0; i < 2 * K::STEPS; ++i) q[i / 2][i % 2 * 2 + r] = real && i < HEAD_DIM / 8 ? from[4 * i] : 0;
    const int own = query.token + p.band.shift(s.q_len, s.kv_len);
    low[r] = max(own - p.band.left, s.low), high[r] = min(own + p.band.right + 1, s.high);
    if constexpr (ALIBI) slope[r] = p.modifiers.slope(piece.sequence, query.head), diagonal[r] = query.token + s.kv_len - s.q_len;
  }

  float o[8 * V::STEPS] = {};
  Softmax softmax;
  NO_UNROLL for (int tile = piece.begin, stage = 0; tile < piece.end; ++tile, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    // With one row tile, a warp reads only what it loaded itself, and can refill a stage sooner.
    if constexpr (ROW_TILES == 1) __syncwarp(), loader.next();
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1 - (ROW_TILES > 1)) : "memory");
    if constexpr (ROW_TILES == 1) __syncwarp();
    else __syncthreads(), loader.next();

    const u32 keys = shared + stage * STAGE_BYTES + slice * SLICE_KEYS * K::ROW_BYTES, values = keys + K::BYTES;
    float scores[SLICE_KEYS / 2] = {};
    UNROLL for (int step = 0; step < K::STEPS; ++step) UNROLL for (int n = 0; n < SLICE_KEYS / 16; ++n) {
      u32 b[4];
      load_matrices(b, keys + 16 * n * K::ROW_BYTES + K::offset(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
      warp_product(scores + 8 * n, q[step], b), warp_product(scores + 8 * n + 4, q[step], b + 2);
    }

    const int first = s.origin + tile * KEYS + slice * SLICE_KEYS;
    if constexpr (SOFTCAP) apply_softcap(scores, p.modifiers);
    if constexpr (ALIBI)
      UNROLL for (int i = 0; i < SLICE_KEYS / 2; ++i)
        scores[i] += slope[half_of(i)] * fabsf(diagonal[half_of(i)] - (first + (int)(lane % 4 * 2) + column_of(i)));
    hide_before(scores, low[0] - first, low[1] - first, -INFINITY), hide_from(scores, high[0] - first, high[1] - first, -INFINITY);
    float factor[2];
    softmax.exact(scores, {p.scale_log2, p.scale_log2}, factor);
    if (__any_sync(ALL_LANES, factor[0] != 1 || factor[1] != 1)) UNROLL for (int i = 0; i < 8 * V::STEPS; ++i) o[i] *= factor[half_of(i)];

    u32 weights[SLICE_KEYS / 4];
    pack(weights, scores);
    UNROLL for (int n = 0; n < SLICE_KEYS / 16; ++n) UNROLL for (int step = 0; step < V::STEPS; ++step) {
      u32 b[4];
      load_matrices_transposed(b, values + 16 * n * V::ROW_BYTES + V::offset(lane % 16, 2 * step + lane / 16));
      warp_product(o + 8 * step, weights + 4 * n, b), warp_product(o + 8 * step + 4, weights + 4 * n, b + 2);
    }
  }

  __syncthreads();
  UNROLL for (int r = 0; r < 2; ++r) {
    float* to = (float*)memory + (slice * ROWS + upper + 8 * r) * SUM_FLOATS;
    UNROLL for (int i = 0; i < 2 * V::STEPS; ++i) *(float2*)(to + 8 * i + lane % 4 * 2) = {o[4 * i + 2 * r], o[4 * i + 2 * r + 1]};
    const float total = quad_sum(softmax.sum[r]);
    if (lane % 4 == 0) to[REFERENCE] = softmax.reference[r], to[TOTAL] = total;
  }
  __syncthreads();
}

// The replays of a CUDA graph may leave rows after the last sequence.
DEVICE void clear_leftover_rows(const Params& p, int kv_head) {
  constexpr int COLUMNS = VALUE_DIM / 4;
  const int group = p.heads_per_kv.value;
  NO_UNROLL for (int row = max(p.q_start[p.sequences], 0); row < p.q_rows; ++row)
    NO_UNROLL for (int i = threadIdx.x; i < group * COLUMNS; i += THREADS)
      write_result(p, 0, row, kv_head * group + i / COLUMNS, i % COLUMNS * 4, {}, -INFINITY);
}

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_fmha_decode(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char memory[];
  const int share = p.head_blocks.quotient(blockIdx.x), unit = p.head_blocks.remainder(blockIdx.x);
  await_previous_kernel();
  admit_next_kernel();
  if constexpr (PAGED) prefetch_table(p);
  each_piece(p, share, [&](const Sequence& s, const Piece& piece) {
    if (row_block(p, unit) && Query(p, unit, 0).token >= s.q_len) return;
    attend(p, s, piece, unit, memory);
    finish(p, s, piece, share, unit, (const float*)memory);
    __syncthreads();
  });
  if (p.q_start && share == p.shares.value - 1 && !row_block(p, unit)) clear_leftover_rows(p, key_head(p, unit));
}
