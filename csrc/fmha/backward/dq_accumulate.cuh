// DQ_SUMMED: two helper warps move staged blocks of dQ into the sums, and the scheduler converts the finished ones.
//
// The sums are never zeroed: the first job to reach a block of 64 rows stores it, and the others add. The state of the
// block's first row counts the key tiles that are in. The job that completes the count lists the block, and the
// schedulers of all running blocks share that list. Whatever they have no time for is left to finish.cu.
#pragma once
#include "fmha/backward/config.cuh"
#include "fmha/backward/sums.cuh"

constexpr int CLAIMED = 1 << 29;   // a flag: some job is storing the block, or has
constexpr int COMPLETE = 1 << 28;  // the count once every key tile is in

// Entry 0 of the list is its header, whose `rows` counts the others.
struct alignas(16) Finished {
  int batch, head, row;
  int rows;  // written last, and 0 until then
};

// One streamed tile of one task, as it counts towards its blocks.
struct Contribution {
  int key_tile;
  bool is_earliest, is_latest;  // among the key tiles that these queries see
  int complete;                 // the block's count once all are in

  DEVICE Contribution(const Params& p, const volatile Task& task, int tile)
      : key_tile(task.tile),
        is_earliest(tile >= task.earlier_end),
        is_latest(tile < task.later_begin),
        complete(TILED ? __ldg(p.mask.visits + (i64)task.mask * p.mask.pitch + tile) : COMPLETE) {}

  // Under a band, the two ends also count the key tiles beyond them.
  DEVICE int count() const { return TILED ? 1 : (is_latest ? COMPLETE : key_tile + 1) - (is_earliest ? 0 : key_tile); }
};

// Returns whether this job is the first, once it may write. A job claims a block only when its own is staged, so the
// others never wait long. If ORDERED, key tiles take turns, which makes the rounding the same in every run.
DEVICE bool await_block(const SumRing& ring, int* state, const Contribution& own) {
  if constexpr (ORDERED) {
    while (!own.is_earliest && read_ticket(state) != own.key_tile) {}
    ring.await_full();
    return own.is_earliest;
  }
  auto is_stored = [&] { return (read_ticket(state) & ~CLAIMED) != 0; };
  const bool stored_early = is_stored();
  ring.await_full();
  if (stored_early) return false;
  if (atomicOr(state, CLAIMED) == ROW_UNTOUCHED) return true;
  while (!is_stored()) {}
  return false;
}

DEVICE void list_finished(const Params& p, const Finished& block) {
  Finished* list = (Finished*)p.finished;
  Finished& entry = list[1 + atomicAdd(&list->rows, 1)];
  entry.batch = block.batch;
  entry.head = block.head;
  entry.row = block.row;
  call_ticket(&entry.rows, block.rows);
}

// Called by one lane. Returns whether it stored the block.
DEVICE bool write_block(const Params& p, const SumRing& ring, const Finished& block, const Contribution& own) {
  const i64 index = query_index(p, block.batch, block.head, block.row);
  const bool is_first = await_block(ring, p.row_states + index, own);
  fence_async_global();
  fence_async();  // for the math warps that staged the block, which have no time for it
  float* to = p.q_sums + index * HEAD_DIM;
  if (is_first) {
    bulk_store(to, ring.buffer(), block.rows * HEAD_DIM * 4);
  } else {
    bulk_add(to, ring.buffer(), block.rows * HEAD_DIM * 4);
  }
  await_bulk_read();
  barrier_arrive(ring.empty());
  if (ORDERED || CONVERT_DQ_EARLY || is_first) {
    await_bulk_done();
    fence_async_global();
    const int count = (add_to_ticket(p.row_states + index, own.count()) & ~CLAIMED) + own.count();
    if (CONVERT_DQ_EARLY && count == own.complete) list_finished(p, block);
  }
  return is_first;
}

DEVICE void accumulate_block(const Params& p, const SumRing& ring, const volatile Task& task, int tile, int head,
                             int row) {
  const Finished block{task.batch, task.stream_head + head, task.stream_start + row, min(task.stream_len - row, 64)};
  if (block.rows <= 0) {
    ring.await_full();
    barrier_arrive_warp(ring.empty());
    return;
  }
  const int lane = lane_index();
  if (uniform(lane == 0 && write_block(p, ring, block, Contribution(p, task, tile)))) {
    int* states = p.row_states + query_index(p, block.batch, block.head, block.row);
    // A mark that lands after the block was converted only has it converted again.
    if (lane > 0 && lane < block.rows) states[lane] = CLAIMED;
    if (lane + 32 < block.rows) states[lane + 32] = CLAIMED;
  }
}

// Each warp serves one stage.
DEVICE void accumulate_dq(const Params& p, Shared shared, int helper) {
  SumRing& ring = shared.sums;
  each_task(shared.tasks, [&](const volatile Task& task) {
    each_step(p, task, [&](int tile, int head) {
      if constexpr (TILED) tile = listed_entry(p, task, tile);
      NO_UNROLL
      for (int block = 0; block < DQ_BLOCKS; ++block) {
        if (ring.stage() == helper) accumulate_block(p, ring, task, tile, head, tile * STREAM_ROWS + block * 64);
        ring.advance();
      }
    });
  });
  await_bulk_done();
}

// The scheduler warp's work while it waits. It looks up after each round trip to L2, so that a job is never late.
struct EarlyConversion {
  static constexpr int AT_ONCE = 4;
  static constexpr int QUADS = Sums<HEAD_DIM>::ROW_QUADS;
  static constexpr int ROWS_PER_LOAD = larger(32 / QUADS, 1);

  u32 entry = 1 + blockIdx.x;
  int rows_done = 0;

  DEVICE void until(const Params& p, u32 barrier, int parity) {
    NO_UNROLL
    while (entry <= p.most_finished && !uniform(barrier_test(barrier, parity))) {
      const Finished* block = (const Finished*)p.finished + entry;
      if (__all_sync(ALL_LANES, read_ticket(&block->rows))) {
        const int4 words = __ldcg((const int4*)block);
        convert_block(p, {words.x, words.y, words.z, words.w}, barrier, parity);
      } else {
        __nanosleep(400);
      }
    }
    barrier_wait(barrier, parity);
  }

 private:
  DEVICE void convert_block(const Params& p, const Finished& block, u32 barrier, int parity) {
    const u32 lane = thread_here() % 32;
    const u32 quad = lane % QUADS;
    const int own = rows_done + lane / QUADS;
    const u32 row = block.row + own;
    const i64 index = query_index(p, block.batch, block.head, block.row);
    const float4* from = (const float4*)p.q_sums + (index + own) * QUADS + quad;
    u16* to = p.dq.at(block.batch, row, block.head);
    int rows_left = lane < ROWS_PER_LOAD * QUADS ? block.rows - own : 0;
    NO_UNROLL
    do {
      float4 loaded[AT_ONCE] = {};
      UNROLL
      for (int n = 0; n < AT_ONCE; ++n) {
        if (n * ROWS_PER_LOAD < rows_left) loaded[n] = __ldcg(from + n * ROWS_PER_LOAD * QUADS);
      }
      UNROLL
      for (int n = 0; n < AT_ONCE; ++n) {
        // Only the row's parity counts, and each iteration moves on by an even number.
        Sums<HEAD_DIM>::convert_into(to, row + n * ROWS_PER_LOAD, quad, loaded[n], p.scale,
                                     n * ROWS_PER_LOAD < rows_left);
        to += ROWS_PER_LOAD * p.dq.row_stride;
      }
      from += AT_ONCE * ROWS_PER_LOAD * QUADS;
      rows_left -= AT_ONCE * ROWS_PER_LOAD;
      rows_done += AT_ONCE * ROWS_PER_LOAD;
    } while (uniform(rows_left > 0 && !barrier_test(barrier, parity)));
    if (uniform(rows_left) <= 0) finish_block(p);
  }

  // Reads the entry again, which spares the loop above its registers.
  DEVICE void finish_block(const Params& p) {
    const int4 words = __ldcg((const int4*)p.finished + entry);
    const Finished block{words.x, words.y, words.z, words.w};
    const int lane = thread_here() % 32;
    int* states = p.row_states + query_index(p, block.batch, block.head, block.row);
    if (lane < block.rows) states[lane] = ROW_CONVERTED;
    if (lane + 32 < block.rows) states[lane + 32] = ROW_CONVERTED;
    entry += gridDim.x;
    rows_done = 0;
  }
};
