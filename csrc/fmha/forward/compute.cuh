// The math side: the warpgroups take the blocks of each job in rotation.
#pragma once
#include "fmha/forward/epilogue.cuh"
#include "fmha/forward/fp8_weights.cuh"
#include "fmha/forward/functions.cuh"
#include "fmha/forward/modifiers.cuh"
#include "fmha/forward/visible.cuh"
#include "fmha/mainloop.cuh"

// Computes and writes one block of the job at the head of the queue. Returns how many of its tiles it has passed.
DEVICE int compute_block(const Params& p, Shared& shared, MathPingPong ping_pong, const Extent& extent, int block) {
  const Band& band = p.schedule.band;
  const ListedTiles listed(shared.jobs.buffer());
  const TileRange tiles = TILED ? listed.visible(block) : visible_tiles(band, extent, block);
  Output o;
  Softmax softmax;
  const Modifiers modifiers(p, shared.jobs.buffer(), block);
  skip_tiles(shared, tiles.begin);
  shared.q.await_full();
  if (tiles.end) {
    const Edges edges{.diagonal = extent.diagonal + block * 64, .keys = extent.keys, .tiles = extent.key_tiles};
    const TileRange in_turn = TILED ? listed.in_turn() : tiles_in_turn(band, extent);
    if constexpr (FP8_WEIGHTS) {
      Fp8Mainloop{p, shared, tiles, edges, modifiers.scale, o, softmax}.run();
    } else {
      const Functions functions(p, shared.jobs.buffer(), block);
      Mainloop<Edges, Modifiers, Functions>{p,     shared,    ping_pong, tiles,   in_turn,
                                            edges, modifiers, o,         softmax, functions}
          .run();
    }
  } else {
    UNROLL
    for (int i = 0; i < VALUE_DIM / 2; ++i) o[i] = 0;
    if constexpr (!STAGE_OUTPUT) barrier_arrive_warp(shared.q.empty());
  }
  write_block(p, shared.jobs.buffer(), block, shared.q.buffer(), o, softmax);
  if constexpr (STAGE_OUTPUT) barrier_arrive_warp(shared.q.empty());
  shared.q.count = (shared.q.count + GROUPS) % (2 * GROUPS * Q_STAGES);
  return tiles.end;
}

DEVICE void compute_jobs(const Params& p, Shared shared, int group) {
  const MathPingPong ping_pong{group};
  ping_pong.start();
  shared.q.count = group;

  // Blocks are dealt in rotation. `slot` is the place of this group's next one, counted from the job's first.
  NO_UNROLL
  for (int slot = group;; shared.jobs.release()) {
    shared.jobs.await_full();
    const Extent read = read_word<Extent>(shared.jobs.buffer());
    const Extent extent{uniform(read.rows), uniform(read.key_tiles), uniform(read.diagonal), uniform(read.keys)};
    if (extent.rows < 0) return;
    const int blocks = (u32)(extent.rows + 63) / 64;
    int passed = 0;
    if (slot < blocks) {
      passed = compute_block(p, shared, ping_pong, extent, block_of_slot(slot, blocks, shared.jobs));
      slot += GROUPS;
    }
    slot -= blocks;
    skip_tiles(shared, extent.key_tiles - passed);
  }
}
