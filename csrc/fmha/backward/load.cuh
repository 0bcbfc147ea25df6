// The producer side: one warp turns jobs into tasks, and another issues their copies.
#pragma once
#include "fmha/backward/statistics_in_product.cuh"
#include "fmha/backward/stored.cuh"
#include "fmha/tile_mask/unseen.cuh"

// Turns a job of a head chunk into one of the whole call, and says whether it exists: the last chunk may be short.
DEVICE bool leave_chunk(const Params& p, Job& job) {
  const u32 wanted = (u32)p.chunk * p.schedule.heads + job.head;
  const u32 head = min(wanted, p.all_job_heads - 1u);
  job.batch = head / p.job_heads;
  job.head = head % p.job_heads;
  return head == wanted;
}

DEVICE void publish_job(const Params& p, Job job, TaskQueue& queue) {
  const Schedule& s = p.schedule;
  const bool exists = !IN_CHUNKS || leave_chunk(p, job);
  const int fixed_len = OVER_KEYS ? job.kv_len : job.q_len;
  const int stream_len = OVER_KEYS ? job.q_len : job.kv_len;
  // Under a causal mask the first keys have the most queries, so over keys they go first.
  int tile = FUSED_DQ == DQ_IN_PLACE ? 0 : OVER_KEYS ? job.tiles - 1 - job.tile : job.tile;
  bool last;
  int job_begin = 0;
  NO_UNROLL
  do {
    queue.await_empty();
    volatile Task& task = const_cast<volatile Task&>(task_at(queue.buffer()));
    const u32 head = SPLIT_MODE == INTO_SUMS ? (u32)job.head / (p.head_splits * p.row_splits) : job.head;
    const u32 q_head = (u32)job.head / p.row_splits * p.heads_per_job;
    int listed = 0;
    if constexpr (TILED) {
      const int mask = p.mask.index(job.batch, q_head);
      const TileJob* own = p.mask.by_work + p.mask.job_index(mask, job.tile);
      task.mask = mask;
      tile = __ldg(&own->number);
      listed = __ldg(&own->entries);
    }
    if constexpr (BIAS || LISTED) task.mask = p.mask.index(job.batch, q_head / p.heads_per_kv);
    task.batch = job.batch;
    task.sequence = job.sequence;
    task.head = head;
    task.tile = tile;
    (OVER_KEYS ? task.stream_head : task.fixed_head) = q_head;
    (OVER_KEYS ? task.fixed_head : task.stream_head) = q_head / p.heads_per_kv;

    const int row = tile * FIXED_ROWS;
    const int rows = min(FIXED_ROWS, fixed_len - row);
    const int shift = s.band.shift(job.q_len, job.kv_len);
    const int diagonal = OVER_KEYS ? row - shift : row + shift;
    auto tiles_before = [&](int bound) {
      return (int)((u32)(clamp(bound, 0, stream_len) + STREAM_ROWS - 1) / STREAM_ROWS);
    };
    auto first_tile_for = [&](int diagonal) {
      const int first = max(diagonal - window_before(s.band), 0);
      return first < stream_len ? (int)((u32)first / STREAM_ROWS) : tiles_before(first);
    };
    int begin = first_tile_for(diagonal);
    int end = tiles_before(diagonal + rows + window_after(s.band));
    // The first task writes every row of dQ, and the others add to theirs.
    if (FUSED_DQ == DQ_IN_PLACE && tile == 0) {
      begin = 0;
      end = tiles_before(stream_len);
    }
    if constexpr (TILED) {
      begin = 0;
      end = listed;
    }
    if constexpr (SPLIT_MODE != UNSPLIT) {
      const int share = (u32)((TILED ? listed : tiles_before(stream_len)) + p.row_splits - 1) / p.row_splits;
      const int part = (u32)job.head % p.row_splits;
      begin = max(begin, part * share);
      end = min(end, (part + 1) * share);
    }
    const bool more = row + rows < fixed_len;
    if constexpr (FUSED_DQ == DQ_SUMMED) task.later_begin = more ? first_tile_for(diagonal + FIXED_ROWS) : end;
    if constexpr (FUSED_DQ == DQ_IN_PLACE) {
      if (tile == 0) job_begin = begin;
      // Only lengths beyond the mask's declared longest can get here.
      if (more && (end - job_begin) * p.heads_per_job > p.partial_steps) __trap();
      task.job_begin = job_begin;
      task.later_begin = first_tile_for(diagonal + FIXED_ROWS);
      task.later_end = more ? tiles_before(diagonal - row + fixed_len + window_after(s.band)) : 0;
    }
    task.rows = exists ? rows : 0;
    task.begin = begin;
    task.end = exists ? end : begin;
    task.diagonal = diagonal;
    if constexpr (ALIBI) {
      task.alibi_diagonal =
          row + (OVER_KEYS ? -1 : 1) * (job.kv_len + job.keys_after + p.modifiers.keys_after - job.q_len);
    }
    task.earlier_end = tile ? tiles_before(diagonal + window_after(s.band)) : 0;

    const int fixed_start = OVER_KEYS ? job.kv_start : job.q_start;
    const int stream_start = OVER_KEYS ? job.q_start : job.kv_start;
    const Origin fixed = origin(s, job.batch, fixed_start, fixed_len);
    const Origin stream = origin(s, job.batch, stream_start, stream_len);
    task.row = fixed_start + row;
    task.stream_start = stream_start;
    task.stream_len = stream_len;
    // Beyond the mask's declared longest, the stored blocks have run into each other.
    if (SCORES == LOADED && begin < end && job.q_len > p.ds_layout.most_queries) __trap();
    task.fixed.row = fixed.row + row;
    task.fixed.outer = fixed.outer;
    task.stream.row = stream.row;
    task.stream.outer = stream.outer;
    ++tile;
    last = FUSED_DQ != DQ_IN_PLACE || tile * FIXED_ROWS >= fixed_len;
    task.last_of_job = last;
    barrier_arrive(queue.full());
    queue.advance();
  } while (!last);
}

DEVICE void load_fixed(const Params& p, Shared& shared, Landing& landing, const volatile Task& task) {
  FixedRing& ring = shared.fixed;
  auto seen_by = [&](int group) { return *p.mask.seen_in(task.mask, task.tile * GROUPS + group); };
  bool has_unseen_keys = false;
  if constexpr (ZEROES_KEYS && OVER_KEYS) {
    const int group = lane_index();
    const bool matters = group < GROUPS && 64 * group < task.rows;
    has_unseen_keys = __any_sync(ALL_LANES, matters && seen_by(group) != ~0ull);
  }
  auto copy = [&](u32 barrier) {
    const int row = task.fixed.row;
    const int head = task.fixed_head;
    const int outer = task.fixed.outer;
    Fixed1::load(ring.buffer(), p.fixed1, barrier, row, head, outer);
    if constexpr (MAKES_DS) Fixed2::load(ring.buffer() + Fixed1::BYTES, p.fixed2, barrier, row, head, outer);
  };
  auto zero = [&] {
    NO_UNROLL
    for (int group = 0; group < GROUPS; ++group) {
      const u64 seen = seen_by(group);
      zero_unseen_rows<Fixed1>(ring.buffer(), 64 * group, seen);
      if constexpr (MAKES_DS) zero_unseen_rows<Fixed2>(ring.buffer() + Fixed1::BYTES, 64 * group, seen);
    }
  };
  ring.await_empty();
  landing.fill(ring.full(), FixedRing::BYTES / FIXED_STAGES, has_unseen_keys, copy, zero);
  ring.advance();
}

// Waits for the stage, and tells each group its cell.
DEVICE void announce_tile(const Params& p, const Shared& shared, const volatile Task& task, int tile, int next_place) {
  const int group = lane_index();
  StepCell own{.tile = tile};
  if (group < GROUPS) {
    const int* cells = p.mask.cells_of(task.mask, task.tile * GROUPS + group, GROUPS);
    own.cell = __ldg(cells + tile);
    if constexpr (SKIPS) own.next_cell = __ldg(cells + (listed_entry(p, task, next_place) & ~HAS_UNSEEN_KEYS));
  }
  shared.stream.await_empty();
  if (group < GROUPS) store_shared(shared.step_cell(group), __builtin_bit_cast(int4, own));
  __syncwarp();
}

DEVICE void load_streamed(const Params& p, Shared& shared, Landing& landing, const volatile Task& task, int tile,
                          int head) {
  StreamRing& ring = shared.stream;
  const int next_place = max(tile - (head + 1 == p.heads_per_job), 0);
  bool has_unseen_keys = false;
  if constexpr (TILED) {
    const int entry = uniform(listed_entry(p, task, tile));
    tile = entry & ~HAS_UNSEEN_KEYS;
    has_unseen_keys = !OVER_KEYS && entry != tile;
  }
  if constexpr (BIAS && !OVER_KEYS) has_unseen_keys = uniform(*p.mask.seen_in(task.mask, tile) != ~0ull);
  const int row = task.stream.row + tile * STREAM_ROWS;
  const int outer = task.stream.outer;
  head += task.stream_head;
  auto rows_left = [&] { return task.stream_len - tile * STREAM_ROWS; };
  auto first_query = [&] { return query_index(p, task.batch, head, task.stream_start + tile * STREAM_ROWS); };
  auto copy = [&](u32 barrier) {
    Stream1::load(ring.buffer(), p.stream1, barrier, row, head, outer);
    Stream2::load(ring.buffer() + Stream1::BYTES, p.stream2, barrier, row, head, outer);
    if constexpr (STATISTICS_IN_PRODUCT)
      load_statistics_operand(shared.statistics(), p.statistics_operand + first_query(), rows_left(), barrier);
    if constexpr (BIAS && OVER_KEYS) {
      BiasTile::load(ring.buffer() + BIAS_AT, p.bias, barrier, row, head, outer, task.row);
    }
    if constexpr (BIAS && !OVER_KEYS) {
      BiasTile::load(ring.buffer() + BIAS_AT, p.bias, barrier, task.row, task.head, outer, row);
    }
  };
  auto zero = [&] {
    const u64 seen = *p.mask.seen_in(task.mask, tile);
    zero_unseen_rows<Stream1>(ring.buffer(), 0, seen);
    zero_unseen_rows<Stream2>(ring.buffer() + Stream1::BYTES, 0, seen);
  };
  if constexpr (TILED) {
    announce_tile(p, shared, task, tile, next_place);
  } else {
    ring.await_empty();
  }
  const int bytes = BIAS_AT + bias_loaded_bytes(STEP_QUERIES, STEP_KEYS) + STATISTICS_IN_PRODUCT * STATISTICS_BYTES;
  landing.fill(ring.full(), bytes, has_unseen_keys, copy, zero);
  if constexpr (LANES_COPY_STATISTICS) {
    // A sequence may start on any row, which rules out a bulk copy. Rows past its end get zeros:
    // their Q and dO are zeros too, so they add nothing.
    const int rows = rows_left();
    const bool has_deltas = !OWN_STATISTICS || p.deltas;
    const i64 first = first_query();
    UNROLL
    for (int r = 0; r < STREAM_ROWS; r += 32) {
      const int own = r + lane_index();
      if (r + 32 > STREAM_ROWS && own >= STREAM_ROWS) break;
      const u32 to = shared.statistics() + statistic_offset(own);
      const i64 from = first + min(own, rows - 1);
      copy_float(to, p.lse_log2 + from, own < rows);
      if constexpr (MAKES_DS) {
        copy_float(to + DELTAS, (has_deltas ? p.deltas : p.lse_log2) + from, has_deltas && own < rows);
      }
      if constexpr (BASE_E) copy_float(to + LSE_CORRECTIONS, p.lse_corrections + from, own < rows);
      if constexpr (TESTS_BITS) {
        const u32 words = p.listed.row(task.batch, tile * STREAM_ROWS + min(own, rows - 1), task.fixed_head) +
                          task.tile * GROUP_WORDS;
        UNROLL
        for (int n = 0; n < GROUP_WORDS; ++n)
          copy_float(to + listed_word_offset(n), (const float*)p.listed.data + words + n, own < rows);
      }
    }
    barrier_arrive_after_copies(ring.full());
  }
  ring.advance();
  if constexpr (OWN_STATISTICS) {
    OutRing& out = shared.out;
    out.await_empty();
    if (elect_lane()) {
      barrier_expect(out.full(), Stream2::BYTES);
      Stream2::load(out.buffer(), p.out, out.full(), row, head, outer);
    }
    out.advance();
  }
}

DEVICE void load_tasks(const Params& p, Shared shared) {
  Landing landing{shared.landing};
  each_task(shared.tasks, [&](const volatile Task& task) {
    bool claimed = !p.schedule.counter || !task.last_of_job;
    auto claim_next = [&] {
      if (!claimed) barrier_arrive_warp(shared.next_job_wanted);
      claimed = true;
    };
    if (uniform(task.begin >= task.end)) return claim_next();
    if constexpr (SCORES == LOADED) {
      each_step(p, task, [&](int tile, int head) {
        if (tile < task.begin + p.schedule.claim_ahead) claim_next();
        load_stored(p, shared.stream, landing, task, tile, head);
      });
      return claim_next();
    }
    // With one buffer for the fixed rows, they can only be brought as far as L2 for now, and the
    // first streamed tile overtakes them.
    bool fixed_loaded = FIXED_STAGES > 1;
    if (fixed_loaded) {
      load_fixed(p, shared, landing, task);
    } else if (elect_lane()) {
      Fixed1::prefetch(p.fixed1, task.fixed.row, task.fixed_head, task.fixed.outer);
      if constexpr (MAKES_DS) Fixed2::prefetch(p.fixed2, task.fixed.row, task.fixed_head, task.fixed.outer);
    }
    each_step(p, task, [&](int tile, int head) {
      if (tile < task.begin + p.schedule.claim_ahead) claim_next();
      load_streamed(p, shared, landing, task, tile, head);
      if (!fixed_loaded) {
        load_fixed(p, shared, landing, task);
        fixed_loaded = true;
      }
    });
    claim_next();
  });
  await_all_copies();
}
