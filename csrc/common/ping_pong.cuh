// Warpgroups take turns at issuing products, so that one's exponentials run under the others' products.
#pragma once
#include "common/sm90.cuh"

// Group g waits on named barrier 1 + g, at which the group before it arrives.
template <int Groups, bool Enabled>
struct PingPong {
  static constexpr int PARTIES = 2 * WARPGROUP_THREADS;
  int group;

  // Gives group 0 the first turn. Every group calls it once.
  DEVICE void start() const {
    if (group == Groups - 1) pass_turn();
  }
  DEVICE void await_turn() const {
    if constexpr (Enabled) named_sync(1 + group, PARTIES);
  }
  DEVICE void pass_turn() const {
    if constexpr (Enabled) named_arrive(group == Groups - 1 ? 1 : 2 + group, PARTIES);
  }
};
