// dQ = dS^T * K within the pass over keys. It sums over the keys of all warpgroups, so each shares
// its dS, and they take turns at the product. That also sets them half an iteration apart, so that
// one's exponentials run under another's products.
#pragma once
#include "common/product.cuh"
#include "common/store.cuh"
#include "fmha/backward/config.cuh"
#include "fmha/backward/sums.cuh"

DEVICE void share_pieces(PieceRing ring, const u32 (&d_scores)[STREAM_ROWS / 4]) {
  const u32 thread = thread_here();
  UNROLL for (int piece = 0; piece < PIECES; ++piece, ring.advance()) {
    ring.await_empty();
    stage_rows<Piece>(ring.buffer(), thread / 32 - 4, thread % 32, (const u32(&)[16])d_scores[16 * piece]);
  }
}

DEVICE void publish_pieces(PieceRing ring) {
  fence_async(), __syncwarp();
  UNROLL for (int piece = 0; piece < PIECES; ++piece, ring.advance()) barrier_arrive_warp(ring.full());
}

// `row` is the piece's first within its sequence.
DEVICE void make_piece(const Params& p, const Shared& shared, const volatile Task& task, int row, int head) {
  float dq[HEAD_DIM / 2];
  shared.pieces.await_full();
  wgmma_fence();
  UNROLL for (int i = 0; i < FIXED_ROWS / 16; ++i)
    wgmma<1, 1>(dq, Piece::over_rows(shared.pieces.buffer(), i), Fixed1::over_rows(shared.fixed.buffer(), i), i > 0);
  wgmma_commit();
  wgmma_wait<0>(), pin(dq);
  barrier_arrive_warp(shared.pieces.empty());

  const u32 thread = thread_here();
  if constexpr (FUSED_DQ == DQ_SUMMED) {
    const u32 own = thread / 32 % 4 * 16 + thread % 32 / 4, line = shared.sums.buffer() + own * HEAD_DIM * 4;
    shared.sums.await_empty();
    Sums<HEAD_DIM>::scatter(dq, task.stream_start + own, thread, [&](int half, u32 column, int further, float2 pair) {
      store_shared(line + column * 4 + (half * 8 * HEAD_DIM + further) * 4, pair);
    });
    fence_async(), __syncwarp();
    barrier_arrive_warp(shared.sums.full());
  } else {
    u32 packed[HEAD_DIM / 4];
    UNROLL for (int i = 0; i < HEAD_DIM / 4; ++i) packed[i] = pack(dq[2 * i] * p.scale, dq[2 * i + 1] * p.scale);
    row += thread / 32 % 4 * 16;
    u16* to = p.dq.at(task.batch, task.stream_start + row, task.stream_head + head);
    // An element belongs to the same thread in every task of a job, so these stay in order.
    if (uniform(task.tile) == 0) store_rows_direct(to, p.dq.row_stride, task.stream_len - row, packed);
    else store_rows_direct<true>(to, p.dq.row_stride, task.stream_len - row, packed);
  }
}

DEVICE void make_query_gradient(const Params& p, Shared& shared, const volatile Task& task, int group, int tile, int head) {
  const u32 first = (tile * p.heads_per_job + p.heads_per_job - 1 - head) * PIECES;
  NO_UNROLL for (int piece = 0; piece < PIECES; ++piece, shared.pieces.advance(), shared.sums.advance())
    if ((first + piece) % GROUPS == group) make_piece(p, shared, task, tile * STREAM_ROWS + piece * 64, head);
}
