// Barriers in shared memory, and copies. A copy's target is NaN from when it is issued until it lands.
#pragma once
#include "products.h"

namespace emulator {

struct Barrier {
  uint32_t count : 11, pending : 11, phase : 1;
  int32_t bytes;

  static Barrier& at(uint32_t address) { return *(Barrier*)shared_at(address, 8); }
  void arrive(int expected_bytes) { require(pending, "one arrival too many"), --pending, add(expected_bytes); }
  void add(int more) {
    if ((bytes += more) == 0 && pending == 0) pending = count, phase ^= 1;
  }
};

// As the stand-in driver encodes it.
struct Map { int64_t address, sizes[5], strides[4], box[5], itemsize; };

using Place = std::array<int64_t, 5>;

static uint32_t box_elements(const Map& map) { return map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.box[4]; }

// Calls `visit(in shared memory, in global memory)` for each element of a box. The latter is null outside the tensor.
template <class Visit> static void each_in_box(uint32_t address, const Map& map, Place at, Visit visit) {
  for (uint32_t i = 0; i < box_elements(map); ++i) {
    Place place = at;
    for (int d = 0, rest = i; d < 5; rest /= map.box[d++]) place[d] += rest % map.box[d];
    int64_t global = map.address;
    bool inside = true;
    for (int d = 0; d < 5; ++d) {
      inside &= place[d] >= 0 && place[d] < map.sizes[d];
      global += place[d] * (d ? map.strides[d - 1] : map.itemsize);
    }
    visit(shared + swizzle(address + map.itemsize * i, map.itemsize * map.box[0]), inside ? (char*)global : nullptr);
  }
}

static void load_box(uint32_t to, const Map& map, uint32_t barrier_address, Place at) {
  const uint32_t width = map.itemsize * map.box[0], bytes = map.itemsize * box_elements(map);
  require(to % (8 * width) == 0, "a box is not aligned to its swizzle");
  poison(shared_at(to, bytes), bytes);
  block.in_flight.push_back([=, &barrier = Barrier::at(barrier_address)] {
    each_in_box(to, map, at, [&](char* cell, const char* global) { memcpy(cell, global ? global : "\0", map.itemsize); });
    barrier.add(-bytes);
  });
}

// Reads shared memory only when it is waited for.
static void store_box(const Map& map, uint32_t from, Place at) {
  require(from % (16 * map.box[0]) == 0, "a box is not aligned to its swizzle");
  self().copies.open.push_back([=] {
    each_in_box(from, map, at, [&](const char* cell, char* global) {
      if (global) memcpy(global, cell, map.itemsize);
    });
  });
}

static void load_bytes(uint32_t address, const void* from, uint32_t bytes, uint32_t barrier_address) {
  char* to = shared_at(address, bytes);
  poison(to, bytes);
  block.in_flight.push_back([=, &barrier = Barrier::at(barrier_address)] {
    memcpy(to, from, bytes);
    barrier.add(-bytes);
  });
}

static void copy_async(uint32_t address, const void* from, uint32_t bytes, uint32_t present) {
  char* to = shared_at(address, bytes);
  poison(to, bytes);
  self().copies.open.push_back([=] { memset(to, 0, bytes), memcpy(to, from, present); });
}

// Lane 8 * m + r names row r of matrix m.
template <class... Words> static void move_matrices(bool store, bool transposed, uint32_t address, Words&&... words) {
  const auto row_of = gather(address);
  int matrix = 0;
  for (uint16_t* pair : {(uint16_t*)&words...}) {
    for (int i = 0; i < 2; ++i) {
      const int major = lane() / 4, minor = lane() % 4 * 2 + i;
      uint16_t& cell = ((uint16_t*)shared_at(row_of(8 * matrix + (transposed ? minor : major)), 16))[transposed ? major : minor];
      (store ? cell : pair[i]) = store ? pair[i] : cell;
    }
    ++matrix;
  }
  __syncwarp();
}

}  // namespace emulator
