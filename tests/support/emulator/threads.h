// Runs the threads of one block as coroutines, with warps and copies in a random, repeatable order.
#pragma once
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

struct Index { unsigned x; };
static Index threadIdx, blockIdx, gridDim;

namespace emulator {

using Action = std::function<void()>;

// Work that a thread starts and later waits for, in groups.
struct Groups {
  std::vector<Action> open;
  std::deque<std::vector<Action>> closed;

  void commit() { closed.emplace_back().swap(open); }
  void wait(size_t pending) {
    for (; closed.size() > pending; closed.pop_front())
      for (Action& action : closed.front()) action();
  }
};

// A thread starts on its own stack through `ucontext`, whose switches take a system call each. Later ones are jumps.
using Bookmark = void* [5];
[[gnu::noinline]] static void jump(Bookmark to) { __builtin_longjmp(to, 1); }

struct Thread {
  ucontext_t start;
  Bookmark bookmark = {};
  std::function<bool()> ready;
  bool done = false;
  Groups copies, products;
};

// Opens when `expected` have arrived.
struct Gate { int arrived = 0, round = 0; };

struct Warp {
  Gate gate;
  uint32_t words[2][32][8];
};

constexpr uint32_t SHARED_START = 1024, STACK_BYTES = 1 << 17;
alignas(1024) static char shared[228 << 10];

static struct Block {
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Action> in_flight;
  Gate named[16];
  Bookmark scheduler;
  uint32_t shared_bytes;
  uint64_t turns;
  const char* fault;
} block;

static Thread& self() { return block.threads[threadIdx.x]; }
static unsigned lane() { return threadIdx.x % 32; }

[[gnu::noinline]] static void yield() {
  if (!__builtin_setjmp(self().bookmark)) jump(block.scheduler);
}
[[gnu::noinline]] static void resume(Thread& thread) {
  if (__builtin_setjmp(block.scheduler)) return;
  if (thread.bookmark[0] || thread.bookmark[1]) jump(thread.bookmark);
  setcontext(&thread.start);
}
static void wait_until(std::function<bool()> ready) {
  if (!ready()) self().ready = std::move(ready), yield();
}
// Sleeps through the next few turns of the block's warps, or until no other can go on.
static void doze() {
  self().ready = [until = block.turns + 8] { return block.turns >= until; };
  yield();
}
static void require(bool condition, const char* fault) {
  if (!condition) block.fault = fault, yield();
}

static char* shared_at(uint32_t address, uint32_t bytes) {
  require(address >= SHARED_START && address - SHARED_START + bytes <= block.shared_bytes, "outside shared memory");
  require(address % (bytes < 16 ? bytes : 16) == 0, "misaligned in shared memory");
  return shared + address;
}
// All ones is NaN in every floating-point format.
static void poison(void* memory, size_t bytes) { memset(memory, 0xff, bytes); }

static void arrive(Gate& gate, int expected) {
  if (++gate.arrived == expected) gate.arrived = 0, ++gate.round;
}
static void meet(Gate& gate, int expected) {
  const int round = gate.round;
  arrive(gate, expected);
  wait_until([&gate, round] { return gate.round != round; });
}

// Every lane of a warp gives a value, and can then read any lane's.
template <class T> static auto gather(const T& value) {
  Warp& warp = block.warps[threadIdx.x / 32];
  auto* words = warp.words[warp.gate.round % 2];
  static_assert(sizeof(T) <= sizeof(words[0]));
  memcpy(words[lane()], &value, sizeof(T));
  meet(warp.gate, 32);
  return [words](unsigned from) -> const T& { return *(const T*)words[from % 32]; };
}

static uint32_t draw(uint32_t bound) {
  static uint64_t state = 1;
  state = state * 6364136223846793005 + 1442695040888963407;
  return (state >> 33) % bound;
}

static bool land_a_copy() {
  if (block.in_flight.empty()) return false;
  std::swap(block.in_flight[draw(block.in_flight.size())], block.in_flight.back());
  block.in_flight.back()(), block.in_flight.pop_back();
  return true;
}

// Gives each of a warp's threads that can go on one turn.
static bool step(unsigned warp) {
  bool moved = false;
  for (threadIdx.x = 32 * warp; threadIdx.x < 32 * warp + 32 && !block.fault; ++threadIdx.x) {
    Thread& thread = self();
    if (thread.done || (thread.ready && !thread.ready())) continue;
    thread.ready = nullptr, moved = true;
    resume(thread);
  }
  return moved;
}

// Returns the fault, if any.
static const char* run_block(unsigned threads, uint32_t shared_bytes, char* stacks, void (*kernel)()) {
  static void (*body)();
  body = kernel, block = {std::vector<Thread>(threads), std::vector<Warp>(threads / 32)};
  block.shared_bytes = shared_bytes;
  poison(shared, sizeof(shared));
  for (unsigned i = 0; i < threads; ++i) {
    ucontext_t& context = block.threads[i].start;
    getcontext(&context);
    context.uc_stack = {&stacks[i * STACK_BYTES], 0, STACK_BYTES};
    makecontext(&context, [] { body(), self().done = true, yield(); }, 0);
  }
  // A warp runs for a random while, so that it can get as far ahead as the barriers let it.
  for (int idle = 0; idle <= 8 && !block.fault; ++block.turns) {
    const unsigned warps = threads / 32, first = draw(warps);
    bool moved = draw(4) == 0 && land_a_copy();
    for (unsigned i = 0; i < warps && !moved; ++i)
      for (unsigned turns = 1 << draw(9); turns-- && step((first + i) % warps);) moved = true;
    idle = moved || land_a_copy() ? 0 : idle + 1;
  }
  for (const Thread& thread : block.threads)
    if (!thread.done && !block.fault) return "deadlock";
  return block.fault;
}

}  // namespace emulator
