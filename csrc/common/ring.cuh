// A queue of shared-memory buffers between one producer and some consumer warps.
#pragma once
#include "common/sm90.cuh"

// Each stage has a "full" and an "empty" barrier. Every party keeps its own copy of the position.
template <int Stages, int StageBytes> struct Ring {
  static constexpr int BYTES = Stages * StageBytes, BARRIER_BYTES = Stages * 16;
  u32 buffers, barriers;
  u32 count = 0;  // stages passed, modulo 2 * Stages

  DEVICE u32 stage() const { return Stages & (Stages - 1) ? (count >= Stages ? count - Stages : count) : count % Stages; }
  DEVICE u32 phase() const { return Stages & (Stages - 1) ? count >= Stages : count / Stages % 2; }
  DEVICE u32 buffer() const { return buffers + stage() * StageBytes; }
  DEVICE u32 full() const { return barriers + stage() * 16; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void advance() { count = Stages & (Stages - 1) && count == 2 * Stages - 1 ? 0 : count + 1; }

  DEVICE Ring back(int steps) const {
    static_assert(!(Stages & (Stages - 1)));
    return {buffers, barriers, count - steps};
  }

  // Called by a whole warp.
  DEVICE void init(int consumer_warps, int producers = 1) const {
    for (int s = lane_index(); s < Stages; s += 32) {
      barrier_init(barriers + s * 16, producers);
      barrier_init(barriers + s * 16 + 8, consumer_warps);
    }
  }

  DEVICE void await_empty() const { barrier_wait(empty(), phase() ^ 1); }
  DEVICE void await_full() const { barrier_wait(full(), phase()); }
  DEVICE void release() { barrier_arrive_warp(empty()), advance(); }
  // A consumer that has no use for a stage must still see it filled, or its arrival could count
  // towards the stage's previous round.
  DEVICE void skip() { await_full(), release(); }

  template <class Write> DEVICE void push(Write write) { await_empty(), write(buffer()), barrier_arrive(full()), advance(); }

  template <class TileType> DEVICE void load(const TensorMap& map, int row, int head, int outer) {
    await_empty();
    barrier_expect(full(), TileType::BYTES);
    TileType::load(buffer(), map, full(), row, head, outer);
    advance();
  }
};
