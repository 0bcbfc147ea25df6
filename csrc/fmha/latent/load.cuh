// The producer side: one warp finds the block's segments, and another issues their copies.
#pragma once
#include "fmha/latent/config.cuh"

DEVICE void publish_segments(const Params& p, SegmentQueue queue) {
  auto push = [&](auto write) {
    queue.await_empty();
    if (lane_index() == 0) write(work_at(queue.buffer()));
    __syncwarp();
    barrier_arrive_warp(queue.full());
    queue.advance();
  };
  each_segment(p, own_split(p), [&](const Sequence& s, const Segment& segment) {
    if (Query(p, own_head_block(p), 0).token >= s.q_len) return;
    push([&](volatile Work& work) {
      work.tiles = segment.end - segment.begin;
      work.first_key = segment.begin * KEYS;
      work.sequence = segment.sequence;
      work.batch = s.batch;
      work.q_start = s.q_start;
      work.q_len = s.q_len;
      work.kv_start = s.kv_start;
      work.high = s.high;
      work.diagonal = p.band.shift(s.q_len, s.kv_len);
      work.is_whole = segment.begin == 0 && segment.end == s.tiles;
      work.is_start = segment.begin == 0;
    });
  });
  push([](volatile Work& work) { work.tiles = -1; });
}

// Where a copy lies in the tensor maps. It is clipped where the keys end: see hopper/operands.py.
struct Coordinates {
  int row, outer;

  DEVICE Coordinates(const Params& p, const volatile Work& work, int key) {
    if constexpr (PAGED) {
      const int count = clamp(work.high - key, 0, PAGE_ROWS);
      const u32 page = p.page_size.quotient(key);
      const u32 number = __ldg(p.pages + (i64)work.sequence * p.table_width + min(page, p.table_width - 1));
      row = FAR - count;
      outer = min(number, (u32)p.last_page) * p.page_size.value + (key - page * p.page_size.value) + count;
    } else {
      row = p.q_start ? FAR - work.high + key : key;
      outer = p.q_start ? work.kv_start + work.high : work.batch;
    }
  }
};

// Each of the first lanes brings PAGE_ROWS keys of a tile.
DEVICE void load_segments(const Params& p, Shared shared) {
  const int lane = lane_index();
  const int head = key_head(p, own_head_block(p));
  const bool copies = lane < KEYS / PAGE_ROWS;
  const u32 own_rows = lane * PAGE_ROWS * HalfTile::ROW_BYTES;
  auto claim = [&](const auto& ring, int bytes) {
    ring.await_empty();
    if (lane == 0) barrier_expect(ring.full(), bytes);
    __syncwarp();
  };
  each_work(shared.segments, [&](const volatile Work& work) {
    NO_UNROLL
    for (int tile = 0; tile < work.tiles; ++tile) {
      const Coordinates at(p, work, work.first_key + tile * KEYS + (copies ? lane * PAGE_ROWS : 0));
      claim(shared.high, HighRing::BYTES / STAGES);
      if (copies) {
        HalfTile::load(shared.high.buffer() + own_rows, p.values, shared.high.full(), at.row, head, at.outer, HALF);
        SquareTile::load(shared.last_channels() + own_rows, p.rotary, shared.high.full(), at.row, head, at.outer);
        HalfTile::prefetch(p.values, at.row, head, at.outer);
      }
      claim(shared.low, LowRing::BYTES / LOW_STAGES);
      if (copies) HalfTile::load(shared.low.buffer() + own_rows, p.values, shared.low.full(), at.row, head, at.outer);
      shared.advance();
    }
  });
}
