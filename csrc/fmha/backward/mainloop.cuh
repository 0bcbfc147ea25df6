// The math side: see config.cuh for the products, and docs/kernels.md for a timeline.
#pragma once
#include "common/ping_pong.cuh"
#include "fmha/backward/epilogue.cuh"
#include "fmha/backward/statistics_in_product.cuh"
#include "fmha/backward/functions.cuh"
#include "fmha/backward/query_gradient.cuh"
#include "fmha/backward/stored.cuh"

using MathPingPong = PingPong<GROUPS, PING_PONG>;
using Gradient1 = float[DK_OR_DQ ? HEAD_DIM / 2 : 1];
using Gradient2 = float[DV ? VALUE_DIM / 2 : 1];

// Calls `use(i, statistic)` for each element of an accumulator. Over keys, the queries run along its
// columns and their statistics are in shared memory; otherwise the thread holds those of its two rows.
// With STATISTICS_IN_PRODUCT they have been subtracted already.
template <class Use>
DEVICE void with_statistics(u32 address, const float (&in_registers)[2], Use use) {
  UNROLL
  for (int g = 0; g < STREAM_ROWS / 16; ++g) {
    int4 four;
    if constexpr (OVER_KEYS && !STATISTICS_IN_PRODUCT) four = load_shared(address + 64 * g + threadIdx.x % 4 * 16);
    UNROLL
    for (int i = 0; i < 8; ++i) {
      if constexpr (STATISTICS_IN_PRODUCT) {
        use(8 * g + i, 0.f);
      } else if constexpr (OVER_KEYS) {
        use(8 * g + i, __int_as_float(i < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z)));
      } else {
        use(8 * g + i, in_registers[half_of(i)]);
      }
    }
  }
}

// Those of the thread's two rows, for a pass over queries.
struct RowStatistics {
  float lse_log2[2] = {INFINITY, INFINITY};
  float deltas[2] = {};
  float lse_corrections[2] = {};

  DEVICE RowStatistics(const Params& p, const volatile Task& task, int group) {
    if constexpr (!OVER_KEYS) {
      const int own = group * 64 + upper_row();
      const i64 index = query_index(p, task.batch, task.head, task.row + own);
      UNROLL
      for (int r = 0; r < 2; ++r) {
        if (own + 8 * r < task.rows) {
          lse_log2[r] = p.lse_log2[index + 8 * r];
          deltas[r] = p.deltas[index + 8 * r];
        }
        if (BASE_E && own + 8 * r < task.rows) lse_corrections[r] = p.lse_corrections[index + 8 * r];
      }
    }
  }
};

DEVICE void make_dq_alone(const Params& p, const Shared& shared, const volatile Task& task, PendingDQ pending) {
  if constexpr (FUSED_DQ) {
    if (pending.exists()) {
      QueryGradient dq;
      dq.issue(p, shared, task, pending);
      wgmma_wait<0>();
      dq.write(p, shared, task, pending);
    }
  }
}

// With these modifiers ptxas would put off the rounding of P into the middle of dV's product, and then wait there.
constexpr bool ROUNDS_KEPT_WEIGHTS_LAST = DV && DROPOUT && ALIBI && BIAS_GRADIENT;

// One warpgroup's work on one streamed tile, in the order of these phases.
struct Step {
  const Params& p;
  Shared& shared;
  const Modifiers& modifiers;
  const RowStatistics& row_statistics;
  const StoredKeys& stored;
  const MathPingPong ping_pong;
  const int tile;
  const int head;
  Functions& functions;

  const u32 stream1 = shared.stream.buffer();
  const u32 stream2 = stream1 + Stream1::BYTES;

  DEVICE void await_own_statistics() const {
    if constexpr (OWN_STATISTICS) barrier_wait(shared.statistics_ready(), shared.stream.phase());
  }

  // Returns with X, while Y is still being multiplied.
  template <class Rows1, class Rows2>
  DEVICE void multiply_scores(Scores& x, Scores& y, const Rows1& fixed1, const Rows2& fixed2) const {
    shared.stream.await_full();
    const Selector<LSE> lse_log2;
    const Selector<DELTA> deltas;
    ping_pong.await_turn();
    fixed1.template begin_times_transposed<Stream1>(x, stream1);
    lse_log2.subtract_from(x, shared);
    wgmma_commit();
    functions.fetch(shared);
    if constexpr (MAKES_DS) {
      fixed2.template begin_times_transposed<Stream2>(y, stream2);
      deltas.subtract_from(y, shared);
      wgmma_commit();
    }
    ping_pong.pass_turn();
    await_own_statistics();
    wgmma_wait<MAKES_DS>();
    if constexpr (PUBLISH_DS_FIRST) shared.scores.await_empty();  // while there is nothing else to do
    pin(x);
  }

  DEVICE void hide_unlisted(Scores& x) const {
    const u32 place = bit_of_key(64 * functions.group + upper_row());
    const u32 bits[2] = {1u << place % 32, 4u << place % 32};
    with_statistics(shared.statistics() + listed_word_offset(place / 32), {},
                    [&](int i, float word) { x[i] = __float_as_int(word) & bits[half_of(i)] ? x[i] : -INFINITY; });
  }

  // X becomes P. `d_softcap` receives softcap's derivative, or what a score function's needs.
  DEVICE void make_weights(Packed& weights, Scores& x, Scores& d_softcap, float slope, const Edges& edges) const {
    modifiers.to_scores(x, d_softcap, slope, tile, stream1 + BIAS_AT);
    functions.to_scores(x, d_softcap);
    if constexpr (TILED) {
      functions.hide(x);
    } else {
      edges.apply(x, p.schedule.band, tile);
    }
    if constexpr (TESTS_BITS) hide_unlisted(x);
    if constexpr (SOFTCAP && !ALIBI && !BIAS) modifiers.differentiate_softcap(d_softcap, x);
    if constexpr (BASE_E) {
      with_statistics(shared.statistics(), row_statistics.lse_log2, [&](int i, float lse) { x[i] -= lse; });
      with_statistics(shared.statistics() + LSE_CORRECTIONS, row_statistics.lse_corrections,
                      [&](int i, float correction) { x[i] = fast_exp2(fmaf(x[i], LOG2_E, -correction)); });
    } else {
      with_statistics(shared.statistics(), row_statistics.lse_log2,
                      [&](int i, float lse) { x[i] = fast_exp2(fmaf(x[i], p.scale_log2, -lse)); });
    }
    if constexpr (DROPOUT) modifiers.to_weights(x, tile, head);
    if constexpr (DV && DROPOUT) {
      if constexpr (!ROUNDS_KEPT_WEIGHTS_LAST) pack_kept(weights, x);
    } else if constexpr (DV) {
      pack(weights, x);
    }
  }

  // X is dP here, and the weights become dS: see stored.cuh.
  DEVICE void replace_weights(Packed& weights, Scores& x) const {
    with_statistics(shared.statistics(), row_statistics.deltas, [&](int i, float delta) {
      x[i] = (i % 2 ? unpack(weights[i / 2]).y : unpack(weights[i / 2]).x) * (x[i] - delta);
    });
    pack(weights, x);
  }

  // Y becomes dS. A bias is added after softcap, so its gradient is taken before the product with `d_softcap`.
  DEVICE void make_score_gradients(Packed& d_scores, Scores& x, Scores& y, const Scores& d_softcap,
                                   CapturedGradients& captured_gradients) const {
    if constexpr (SOFTCAP && !BIAS_GRADIENT) {
      multiply(x, d_softcap);
      pin(x);
    }
    wgmma_wait<0>();
    pin(y);
    with_statistics(shared.statistics() + DELTAS, row_statistics.deltas, [&](int i, float delta) {
      if constexpr (DROPOUT) {
        y[i] = fabsf(x[i]) * (x[i] > 0 ? fmaf(y[i], p.modifiers.keep_scale, -delta) : -delta);
      } else {
        y[i] = x[i] * (y[i] - delta);
      }
    });
    functions.differentiate(y, d_softcap, captured_gradients);
    if constexpr (OVER_KEYS && BIAS_GRADIENT == BIAS_ADDED) modifiers.add_bias_gradient(y, tile, head);
    pack(d_scores, y);
    if constexpr (OVER_KEYS && BIAS_GRADIENT == BIAS_STORED) {
      modifiers.store_bias_gradient(d_scores, tile, head, stream1 + BIAS_AT);
    }
    if constexpr (SOFTCAP && BIAS_GRADIENT) {
      multiply(y, d_softcap);
      pack(d_scores, y);
    }
  }

  // Also makes this group's tile of the previous step's dQ, and writes it while the other two products run.
  DEVICE void accumulate(Gradient1& dk_or_dq, Gradient2& dv, const Packed& weights, const Packed& d_scores,
                         PendingDQ pending) const {
    auto issue_gradients = [&] {
      if constexpr (DV) issue_accumulate<Stream2>(dv, weights, stream2);
      if constexpr (DK_OR_DQ) issue_accumulate<Stream1>(dk_or_dq, d_scores, stream1);
      ping_pong.pass_turn();
      if constexpr (FUSED_DQ && !PUBLISH_DS_FIRST) {
        shared.scores.await_empty();
        publish_ds(shared.scores, d_scores);
      }
      if constexpr (SCORES == STORED) stored.store(p, tile, head, d_scores);
      if constexpr (STORES_WEIGHTS) stored.store(p, tile, head, weights);
    };
    auto await_gradients = [&] {
      wgmma_wait<0>();
      pin(dk_or_dq);
      pin(dv);
    };
    if constexpr (PUBLISH_DS_FIRST) publish_ds(shared.scores, d_scores);
    ping_pong.await_turn();
    if (FUSED_DQ && pending.exists()) {
      if constexpr (FUSED_DQ) {
        QueryGradient dq;
        dq.issue(p, shared, modifiers.task, pending);
        issue_gradients();
        wgmma_wait<2>();
        dq.write(p, shared, modifiers.task, pending);
        await_gradients();
      }
    } else {
      issue_gradients();
      await_gradients();
    }
    shared.stream.release();
  }

  // This replaces all the above for a group that sees nothing of the tile.
  DEVICE void skip(PendingDQ pending) const {
    shared.stream.await_full();
    functions.fetch(shared);
    await_own_statistics();
    shared.stream.release();
    for (int turn = 0; turn < 2; ++turn) {
      ping_pong.await_turn();
      ping_pong.pass_turn();
    }
    if constexpr (FUSED_DQ) {
      shared.scores.await_empty();
      publish_ds(shared.scores, Packed{});
    }
    make_dq_alone(p, shared, modifiers.task, pending);
  }
};

DEVICE void compute_task(const Params& p, Shared& shared, const volatile Task& task, int group) {
  Gradient1 dk_or_dq = {};
  Gradient2 dv = {};
  const RowStatistics row_statistics(p, task, group);
  const StoredKeys stored(p, task, group);
  const Edges edges{.diagonal = uniform(task.diagonal) + group * 64,
                    .keys = OVER_KEYS ? uniform(task.rows) - group * 64 : uniform(task.stream_len)};

  if (uniform(task.begin < task.end)) shared.fixed.await_full();  // a task without steps only writes zeros
  const u32 own_rows = shared.fixed.buffer() + group * 64 * Fixed1::ROW_BYTES;
  const Rows<Fixed1, HEAD_DIM, (FIXED_IN_REGISTERS > 0), REGISTER_STEPS> fixed1(own_rows);
  const Rows<Fixed2, VALUE_DIM, (FIXED_IN_REGISTERS > 1 && MAKES_DS)> fixed2(own_rows + Fixed1::BYTES);

  const Modifiers modifiers(p, task, group);
  PendingDQ pending{.stream_start = FUSED_DQ == DQ_SUMMED ? uniform(task.stream_start) : 0};
  CapturedGradients captured_gradients;
  Ahead ahead;
  each_step(p, task, [&](int tile, int head) {
    Functions functions{p, task, group, tile, head, ahead};
    const Step step{p, shared, modifiers, row_statistics, stored, MathPingPong{group}, tile, head, functions};
    if (SKIPS && (TILED ? ahead.is_skipped : edges.hides_all(p.schedule.band, tile))) {
      step.skip(pending);
    } else {
      Scores x, y, d_softcap;
      Packed weights, d_scores;
      const float slope = modifiers.slope(head);
      if constexpr (SCORES == WEIGHTS_REPLACED) stored.load(p, tile, head, weights);
      step.multiply_scores(x, y, fixed1, fixed2);
      if constexpr (SCORES == WEIGHTS_REPLACED) {
        step.replace_weights(weights, x);
      } else {
        step.make_weights(weights, x, d_softcap, slope, edges);
      }
      if constexpr (MAKES_DS) step.make_score_gradients(d_scores, x, y, d_softcap, captured_gradients);
      if constexpr (ROUNDS_KEPT_WEIGHTS_LAST) pack_kept(weights, x);
      step.accumulate(dk_or_dq, dv, weights, d_scores, pending);
    }
    if constexpr (FUSED_DQ) {
      shared.scores.advance();
      shared.sums.count += DQ_BLOCKS;
      pending.move_to(p, group, tile, head);
    }
  });
  make_dq_alone(p, shared, task, pending);
  captured_gradients.flush(p.captured);

  if (uniform(task.begin < task.end)) shared.fixed.release();
  if constexpr (DROPOUT && DV) {
    UNROLL
    for (int i = 0; i < VALUE_DIM / 2; ++i) dv[i] *= p.modifiers.keep_scale;
  }
  write_gradients(p, shared, task, group, dk_or_dq, dv);
}
