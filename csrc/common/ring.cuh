// A queue of shared-memory buffers between one producer and some consumer warps.
#pragma once
#include "common/sm90.cuh"

// Each stage has a "full" and an "empty" barrier. Every party keeps its own copy of the position.
template <int Stages, int StageBytes>
struct Ring {
  static constexpr int BYTES = Stages * StageBytes;
  static constexpr int BARRIER_BYTES = Stages * 2 * MBARRIER_BYTES;
  static constexpr bool POWER_OF_TWO = !(Stages & (Stages - 1));
  u32 buffers;
  u32 barriers;
  u32 count = 0;  // stages passed, modulo 2 * Stages

  DEVICE u32 stage() const { return POWER_OF_TWO ? count % Stages : count >= Stages ? count - Stages : count; }
  DEVICE u32 phase() const { return POWER_OF_TWO ? count / Stages % 2 : count >= Stages; }
  DEVICE u32 buffer() const { return buffers + stage() * StageBytes; }
  DEVICE u32 full() const { return barriers + stage() * 2 * MBARRIER_BYTES; }
  DEVICE u32 empty() const { return full() + MBARRIER_BYTES; }
  DEVICE void advance() { count = !POWER_OF_TWO && count == 2 * Stages - 1 ? 0 : count + 1; }

  DEVICE Ring back(int steps) const {
    static_assert(POWER_OF_TWO);
    return {buffers, barriers, count - steps};
  }

  // Called by a whole warp.
  DEVICE void init(int consumer_warps, int producers = 1) const {
    for (int s = lane_index(); s < Stages; s += 32) {
      barrier_init(barriers + 2 * s * MBARRIER_BYTES, producers);
      barrier_init(barriers + 2 * s * MBARRIER_BYTES + MBARRIER_BYTES, consumer_warps);
    }
  }

  DEVICE void await_empty() const { barrier_wait(empty(), phase() ^ 1); }
  DEVICE void await_full() const { barrier_wait(full(), phase()); }
  DEVICE void release() {
    barrier_arrive_warp(empty());
    advance();
  }
  // A consumer that has no use for a stage must still see it filled, or its arrival could count
  // towards the stage's previous round.
  DEVICE void skip() {
    await_full();
    release();
  }

  template <class Write>
  DEVICE void push(Write write) {
    await_empty();
    write(buffer());
    barrier_arrive(full());
    advance();
  }

  template <class TileType>
  DEVICE void load(const TensorMap& map, int row, int head, int outer) {
    await_empty();
    barrier_expect(full(), TileType::BYTES);
    TileType::load(buffer(), map, full(), row, head, outer);
    advance();
  }
};
