// The math side: see config.cuh for the products.
#pragma once
#include "common/turns.cuh"
#include "fmha/backward/epilogue.cuh"
#include "fmha/backward/modifiers.cuh"
#include "fmha/backward/query_gradient.cuh"

using MathTurns = Turns<GROUPS, PING_PONG>;

// The band as one warpgroup's 64 fixed rows meet it. A key past the end must be hidden too: it
// scores 0, whose weight may overflow. A query past the end adds nothing as it is.
struct Edges {
  int diagonal;
  int keys;  // over keys, how many of the 64 exist; else the length of the stream

  DEVICE void apply(Scores& x, const Band& band, int tile) const {
    const int own = diagonal - tile * STREAM_ROWS, end = own + reach_after(band) + 1;
    if constexpr (OVER_KEYS) {
      if (end < STREAM_ROWS || keys < 64) {
        const int row = upper_row();
        hide_from(x, row < keys ? end + row : 0, row + 8 < keys ? end + row + 8 : 0, -INFINITY);
      }
    } else if (const int last = keys - tile * STREAM_ROWS; min(end, last) < STREAM_ROWS) {
      const int row = upper_row();
      hide_from(x, min(end + row, last), min(end + row + 8, last), -INFINITY);
    }
    if (own + 63 > reach_before(band)) {
      const int begin = own + upper_row() - reach_before(band);
      hide_before(x, begin, begin + 8, -INFINITY);
    }
  }
};

// Calls `use(i, statistic)` for each element of an accumulator. Over keys, the queries run along its
// columns and their statistics are in shared memory; otherwise the thread holds those of its two rows.
template <class Use> DEVICE void with_statistics(u32 address, const float (&held)[2], Use use) {
  UNROLL for (int g = 0; g < STREAM_ROWS / 16; ++g) {
    int4 four;
    if constexpr (OVER_KEYS) four = load_shared(address + 64 * g + threadIdx.x % 4 * 16);
    UNROLL for (int i = 0; i < 8; ++i) {
      if constexpr (OVER_KEYS) use(8 * g + i, __int_as_float(i < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z)));
      else use(8 * g + i, held[half_of(i)]);
    }
  }
}

DEVICE void compute_task(const Params& p, Shared& shared, const volatile Task& task, int group) {
  float gradient1[GRADIENT1 ? HEAD_DIM / 2 : 1] = {}, gradient2[GRADIENT2 ? VALUE_DIM / 2 : 1] = {};
  float offsets[2] = {INFINITY, INFINITY}, deltas[2] = {}, excesses[2] = {};
  if constexpr (!OVER_KEYS) {
    const int own = group * 64 + upper_row();
    const i64 index = query_index(p, task.batch, task.head, task.row + own);
    UNROLL for (int r = 0; r < 2; ++r) {
      if (own + 8 * r < task.rows) offsets[r] = p.offsets[index + 8 * r], deltas[r] = p.deltas[index + 8 * r];
      if (BIAS && own + 8 * r < task.rows) excesses[r] = p.excesses[index + 8 * r];
    }
  }
  const Edges edges{uniform(task.diagonal) + group * 64, OVER_KEYS ? uniform(task.rows) - group * 64 : uniform(task.stream_len)};

  shared.fixed.await_full();
  const u32 own_rows = shared.fixed.buffer() + group * 64 * Fixed1::ROW_BYTES;
  const Rows<Fixed1, HEAD_DIM, (FIXED_IN_REGISTERS > 0)> fixed1(own_rows);
  const Rows<Fixed2, VALUE_DIM, (FIXED_IN_REGISTERS > 1 && GRADIENT1)> fixed2(own_rows + Fixed1::BYTES);

  const MathTurns turns{group};
  const Modifiers modifiers(p, task, group);
  Debt debt;
  each_step(p, task, [&](int tile, int head) {
    const u32 stream1 = shared.stream.buffer(), stream2 = stream1 + Stream1::BYTES;
    Scores x, y, steepness;
    Packed weights, d_scores;
    const float slope = modifiers.slope(head);
    shared.stream.await_full(), turns.await();
    fixed1.template issue_times_transposed<Stream1>(x, stream1);
    if constexpr (GRADIENT1) fixed2.template issue_times_transposed<Stream2>(y, stream2);
    turns.pass();
    if constexpr (OWN_STATISTICS) barrier_wait(shared.statistics_ready(), shared.stream.phase());
    wgmma_wait<GRADIENT1>(), pin(x);

    modifiers.to_scores(x, steepness, slope, tile, stream1 + BIAS_AT);
    edges.apply(x, p.schedule.band, tile);
    if constexpr (SOFTCAP && !ALIBI && !BIAS) modifiers.differentiate_softcap(steepness, x);
    if constexpr (BIAS) {
      with_statistics(shared.statistics(), offsets, [&](int i, float offset) { x[i] -= offset; });
      with_statistics(shared.statistics() + EXCESSES, excesses, [&](int i, float excess) { x[i] = fast_exp2(fmaf(x[i], LOG2_E, -excess)); });
    } else {
      with_statistics(shared.statistics(), offsets, [&](int i, float offset) { x[i] = fast_exp2(fmaf(x[i], p.scale_log2, -offset)); });
    }
    if constexpr (DROPOUT) modifiers.to_weights(x, tile, head);
    if constexpr (GRADIENT2 && DROPOUT) pack_kept(weights, x);
    else if constexpr (GRADIENT2) pack(weights, x);
    if constexpr (GRADIENT1) {
      // The bias is added after softcap, so its gradient is taken before this product.
      if constexpr (SOFTCAP && !BIAS_GRADIENT) multiply(x, steepness), pin(x);
      wgmma_wait<0>(), pin(y);
      with_statistics(shared.statistics() + DELTAS, deltas, [&](int i, float delta) {
        if constexpr (DROPOUT) y[i] = fabsf(x[i]) * (x[i] > 0 ? fmaf(y[i], p.modifiers.keep_scale, -delta) : -delta);
        else y[i] = x[i] * (y[i] - delta);
      });
      if constexpr (OVER_KEYS && BIAS_GRADIENT == BIAS_ADDED) modifiers.add_bias_gradient(y, tile, head);
      pack(d_scores, y);
      if constexpr (OVER_KEYS && BIAS_GRADIENT == BIAS_STORED) modifiers.store_bias_gradient(d_scores, tile, head, stream1 + BIAS_AT);
      if constexpr (SOFTCAP && BIAS_GRADIENT) multiply(y, steepness), pack(d_scores, y);
    }

    auto issue_gradients = [&] {
      if constexpr (GRADIENT2) issue_accumulate<Stream2>(gradient2, weights, stream2);
      if constexpr (GRADIENT1) issue_accumulate<Stream1>(gradient1, d_scores, stream1);
      turns.pass();
      if constexpr (FUSED_DQ) share_scores(shared.scores, d_scores);
    };
    auto await_gradients = [&] { wgmma_wait<0>(), pin(gradient1), pin(gradient2); };
    turns.await();
    if (FUSED_DQ && debt.owed()) {
      if constexpr (FUSED_DQ) {
        QueryGradient dq;
        dq.issue(p, shared, task, debt), issue_gradients();
        wgmma_wait<2>(), dq.write(p, shared, task, debt);
        await_gradients();
      }
    } else {
      issue_gradients(), await_gradients();
    }
    shared.stream.release();
    if constexpr (FUSED_DQ) shared.scores.advance(), shared.sums.count += PIECES, debt = Debt::after(p, group, tile, head);
  });

  if constexpr (FUSED_DQ) {
    if (debt.owed()) {
      QueryGradient dq;
      dq.issue(p, shared, task, debt), wgmma_wait<0>(), dq.write(p, shared, task, debt);
    }
  }
  if constexpr (!STAGE_GRADIENTS) shared.fixed.release();
  if constexpr (DROPOUT && GRADIENT2) UNROLL for (int i = 0; i < VALUE_DIM / 2; ++i) gradient2[i] *= p.modifiers.keep_scale;
  write_gradients(p, task, group, own_rows + Fixed1::BYTES, gradient1, gradient2);
  if constexpr (STAGE_GRADIENTS) shared.fixed.release();
}
