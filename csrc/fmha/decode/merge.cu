// Merges the pieces of each sequence that spans shares, in a fixed order. A block takes one row at a
// time, with its warps on different pieces.
#include "fmha/decode/shares.cuh"

constexpr int WARPS = MERGE_WARPS, AT_ONCE = 8, ROUNDS = ceil_div(VALUE_DIM, 128);

extern "C" __global__ void __launch_bounds__(32 * WARPS, 16 / WARPS) fusedops_fmha_decode_merge(const __grid_constant__ Params p) {
  __shared__ float4 sums[WARPS][ROUNDS][32];
  __shared__ float tops[WARPS], totals[WARPS];
  const int job = blockIdx.x / p.merge_blocks, share = job / p.units, unit = job % p.units, warp = threadIdx.x / 32, lane = lane_index();
  // The decoding kernel admits this one after its own wait, so the lengths can be read at once.
  Piece split{};
  each_piece(p, share, [&](const Piece& piece) { if (piece.begin == 0) split = piece; });
  const Sequence s(p, split.sequence);
  // One block always waits, so that this kernel never ends before that one.
  if (split.pieces < 2 && blockIdx.x) return;
  await_previous_kernel();
  if (split.pieces < 2) return;

  NO_UNROLL for (int row = blockIdx.x % p.merge_blocks; row < ROWS; row += p.merge_blocks) {
    const Query query(p, unit, row);
    if (query.token >= s.q_len) return;
    float top = -INFINITY, total = 0;
    float4 x[ROUNDS] = {};
    auto add = [&](float lse, float count, const float4* part) {
      const float raised = fmaxf(top, lse), base = raised == -INFINITY ? 0.f : raised;
      const float shrink = fast_exp2(top - base), weight = fast_exp2(lse - base);
      top = raised, total = total * shrink + count * weight;
      UNROLL for (int r = 0; r < ROUNDS; ++r) x[r] = add_scaled(add_scaled({}, x[r], shrink), part[r], weight);
    };
    NO_UNROLL for (int first = warp; first < split.pieces; first += WARPS * AT_ONCE) {
      float lse[AT_ONCE];
      float4 part[AT_ONCE][ROUNDS];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        // No load is conditional, so that all are in flight at once.
        const int piece = min(first + WARPS * i, split.pieces - 1);
        const float* from = partial_row(p, share + piece, piece == 0, unit, row);
        lse[i] = __ldcg(from + VALUE_DIM);
        UNROLL for (int r = 0; r < ROUNDS; ++r) part[i][r] = __ldcg((const float4*)from + min(32 * r + lane, VALUE_DIM / 4 - 1));
      }
      __syncwarp();
      UNROLL for (int i = 0; i < AT_ONCE; ++i) add(first + WARPS * i < split.pieces ? lse[i] : -INFINITY, 1, part[i]);
    }
    __syncthreads();
    UNROLL for (int r = 0; r < ROUNDS; ++r) sums[warp][r][lane] = x[r];
    if (lane == 0) tops[warp] = top, totals[warp] = total;
    __syncthreads();
    if (warp) continue;
    UNROLL for (int other = 1; other < WARPS; ++other) {
      float4 part[ROUNDS];
      UNROLL for (int r = 0; r < ROUNDS; ++r) part[r] = sums[other][r][lane];
      add(tops[other], totals[other], part);
    }
    UNROLL for (int r = 0; r < ROUNDS; ++r)
      if (128 * r + 4 * lane < VALUE_DIM)
        write_result(p, s.batch, s.q_start + query.token, query.head, 128 * r + 4 * lane,
                     add_scaled({}, x[r], total == 0 ? 0.f : __fdividef(1.f, total)), top + __log2f(total));
  }
}
