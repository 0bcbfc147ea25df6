// Thin wrappers of Hopper's PTX.
#pragma once
#include "common/sm80.cuh"

struct alignas(64) TensorMap {
  char opaque[128];
};

DEVICE void store_matrices(u32 address, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(a), "r"(b), "r"(c),
               "r"(d)
               : "memory");
}
DEVICE void store_matrices_transposed(u32 address, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}
DEVICE void store_matrices(u32 address, u32 a, u32 b) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1,%2};" ::"r"(address), "r"(a), "r"(b) : "memory");
}

// Orders this thread's ordinary shared-memory accesses before later ones by TMA or wgmma.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

constexpr int MBARRIER_BYTES = 8;

DEVICE void barrier_init(u32 bar, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count) : "memory");
}
DEVICE void barrier_arrive(u32 bar) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar) : "memory"); }
DEVICE void barrier_expect(u32 bar, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes) : "memory");
}
DEVICE void barrier_wait(u32 bar, int parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(bar),
               "r"(parity)
               : "memory");
}
// Says whether that wait would return at once.
DEVICE bool barrier_test(u32 bar, int parity) {
  u32 passed;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
               : "=r"(passed)
               : "r"(bar), "r"(parity)
               : "memory");
  return passed;
}
// One arrival for the calling warp, which must be converged.
DEVICE void barrier_arrive_warp(u32 bar) {
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(bar)
               : "memory");
}
// The same under a condition that the whole warp shares. It needs no branch.
DEVICE void barrier_arrive_warp_if(bool condition, u32 bar) {
  asm volatile(
      "{.reg .pred p, q; elect.sync _|p, 0xffffffff; setp.ne.and.b32 q, %1, 0, p; "
      "@q mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(bar),
      "r"((int)condition)
      : "memory");
}
DEVICE bool elect_lane() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Barrier 0 belongs to __syncthreads.
DEVICE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// The fifth coordinate of every copy, and the rows of a packed map: see hopper/operands.py.
constexpr int FAR = 1 << 30;

// Coordinates run from the contiguous dimension outwards. What lies outside the tensor arrives as
// zeros, and still counts towards the barrier's bytes.
DEVICE void tma_load(u32 to, const TensorMap& map, u32 bar, int c0, int c1, int c2, int c3, int c4 = FAR) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5,%6,%7}], "
      "[%2];" ::"r"(to),
      "l"(&map), "r"(bar), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
      : "memory");
}

DEVICE void tma_load(u32 to, const TensorMap& map, u32 bar, int4 at, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, "
      "{%3,%4,%5,%6,%7}], [%2], %8;" ::"r"(to),
      "l"(&map), "r"(bar), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(FAR), "l"(policy)
      : "memory");
}

DEVICE void tma_prefetch(const TensorMap& map, int c0, int c1, int c2, int c3) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1,%2,%3,%4,%5}];" ::"l"(&map), "r"(c0), "r"(c1),
               "r"(c2), "r"(c3), "r"(FAR)
               : "memory");
}

// Adds floats in shared memory to global memory, as one group of the calling thread.
DEVICE void bulk_add(float* to, u32 from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(
          to),
      "r"(from), "r"(bytes)
      : "memory");
}
DEVICE void bulk_store(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;" ::"l"(to),
               "r"(from), "r"(bytes)
               : "memory");
}
DEVICE void await_bulk_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void await_bulk_done() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

DEVICE void add_global(float* to, float2 v) {
  asm volatile("red.global.add.v2.f32 [%0], {%1,%2};" ::"l"(to), "f"(v.x), "f"(v.y) : "memory");
}
DEVICE void add_global(float* to, float4 v) {
  asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

// Counts as one of the barrier's arrivals, once this thread's `cp.async` copies have landed.
DEVICE void barrier_arrive_after_copies(u32 bar) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(bar) : "memory");
}

// A counter in global memory that admits blocks one after the other.
DEVICE int read_ticket(const int* counter) {
  int now;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
  return now;
}
DEVICE void call_ticket(int* counter, int ticket) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(counter), "r"(ticket) : "memory");
}
DEVICE void count_ticket(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}
// Returns what it was.
DEVICE int add_to_ticket(int* counter, int count) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(count) : "memory");
  return before;
}
// Orders ordinary accesses to global memory with bulk ones, in both directions.
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

template <int Count>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
