// Warpgroups take turns at issuing products, so that one's exponentials run under the others' products.
#pragma once
#include "common/sm90.cuh"

template <int Groups, bool Enabled> struct Turns {
  int group;

  // Gives group 0 the first turn. Every group calls it once.
  DEVICE void start() const { if (group == Groups - 1) pass(); }
  DEVICE void await() const { if constexpr (Enabled) named_sync(1 + group, 256); }
  DEVICE void pass() const { if constexpr (Enabled) named_arrive(group == Groups - 1 ? 1 : 2 + group, 256); }
};
