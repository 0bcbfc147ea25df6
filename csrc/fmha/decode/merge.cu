// Merges the pieces of each sequence that spans shares, in a fixed order. A block takes one row at a
// time, with its warps on different pieces.
#include "fmha/decode/shares.cuh"

constexpr int WARPS = 4, ROUNDS = ceil_div(VALUE_DIM, 128);

struct Merged {
  float top = -INFINITY, total = 0;
  float4 x[ROUNDS] = {};

  template <int N> DEVICE void add(const float (&lse)[N], const float (&count)[N], const float4 (&part)[N][ROUNDS]) {
    float raised = top;
    UNROLL for (int i = 0; i < N; ++i) raised = fmaxf(raised, lse[i]);
    const float base = raised == -INFINITY ? 0.f : raised, shrink = fast_exp2(top - base);
    top = raised, total *= shrink;
    UNROLL for (int r = 0; r < ROUNDS; ++r) x[r] = add_scaled({}, x[r], shrink);
    UNROLL for (int i = 0; i < N; ++i) {
      const float weight = fast_exp2(lse[i] - base);
      total += count[i] * weight;
      UNROLL for (int r = 0; r < ROUNDS; ++r) x[r] = add_scaled(x[r], part[i][r], weight);
    }
  }

  // Adds the warp's pieces. `row` is where the first share would have it, had it continued the sequence.
  template <int AtOnce> DEVICE void gather(const Params& p, const float* row, int pieces) {
    const u32 step = p.head_blocks.value * ROWS * PARTIAL_FLOATS;
    NO_UNROLL for (int first = threadIdx.x / 32; first < pieces; first += WARPS * AtOnce) {
      float lse[AtOnce], count[AtOnce];
      float4 part[AtOnce][ROUNDS];
      UNROLL for (int i = 0; i < AtOnce; ++i) {
        // No load is conditional, so that all are in flight at once.
        const int piece = min(first + WARPS * i, pieces - 1);
        const float* from = row + max(2 * piece, 1) * step;
        lse[i] = __ldcg(from + VALUE_DIM);
        UNROLL for (int r = 0; r < ROUNDS; ++r) part[i][r] = __ldcg((const float4*)from + min(32 * r + lane_index(), VALUE_DIM / 4 - 1));
      }
      __syncwarp();
      UNROLL for (int i = 0; i < AtOnce; ++i) lse[i] = first + WARPS * i < pieces ? lse[i] : -INFINITY, count[i] = 1;
      add(lse, count, part);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) fusedops_fmha_decode_merge(const __grid_constant__ Params p) {
  __shared__ float4 sums[WARPS][ROUNDS][32];
  __shared__ float tops[WARPS], totals[WARPS];
  const int job = blockIdx.x / p.merge_blocks, share = p.head_blocks.quotient(job), unit = p.head_blocks.remainder(job);
  const int warp = threadIdx.x / 32, lane = lane_index();
  // The decoding kernel admits this one after its own wait, so the lengths can be read at once.
  int pieces = 0, batch, q_start, q_len = 0;
  each_piece(p, share, [&](const Sequence& s, const Piece& piece) {
    if (piece.begin == 0 && piece.end < s.tiles)
      pieces = 2 + (s.tiles - piece.end - 1) / piece.share_size, batch = s.batch, q_start = s.q_start, q_len = s.q_len;
  });
  // Whatever the lengths, this kernel must not end before that one.
  if (blockIdx.x == 0) await_previous_kernel();

  NO_UNROLL for (int row = blockIdx.x % p.merge_blocks; row < ROWS; row += p.merge_blocks) {
    const Query query(p, unit, row);
    if (query.token >= q_len) return;
    const float* from = partial_row(p, share, false, unit, row);
    await_previous_kernel();
    Merged own, all;
    if (pieces <= WARPS) own.gather<1>(p, from, pieces);
    else own.gather<AT_ONCE>(p, from, pieces);
    __syncthreads();
    UNROLL for (int r = 0; r < ROUNDS; ++r) sums[warp][r][lane] = own.x[r];
    if (lane == 0) tops[warp] = own.top, totals[warp] = own.total;
    __syncthreads();
    if (warp) continue;
    float4 part[WARPS][ROUNDS];
    UNROLL for (int i = 0; i < WARPS; ++i) UNROLL for (int r = 0; r < ROUNDS; ++r) part[i][r] = sums[i][r][lane];
    all.add(tops, totals, part);
    UNROLL for (int r = 0; r < ROUNDS; ++r)
      if (128 * r + 4 * lane < VALUE_DIM)
        write_result(p, batch, q_start + query.token, query.head, 128 * r + 4 * lane,
                     add_scaled({}, all.x[r], all.total == 0 ? 0.f : __fdividef(1.f, all.total)), all.top + __log2f(all.total));
  }
}
