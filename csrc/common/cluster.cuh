// Copies and barriers for matrices shared by the blocks of a cluster.
#pragma once
#include "common/sm90.cuh"

// Every thread of the cluster takes part. It also publishes newly initialised barriers.
DEVICE void cluster_sync() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE void barrier_arrive_at(u32 bar, u32 rank) {
  asm volatile(
      "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there];}" ::
          "r"(bar),
      "r"(rank)
      : "memory");
}

// Writes a word in block `rank` and arrives on its barrier. The reader needs `barrier_wait_for_cluster`.
DEVICE void send_word(u32 to, u32 word, u32 bar, u32 rank) {
  asm volatile(
      "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %3; st.shared::cluster.u32 [there], %1; "
      "mapa.shared::cluster.u32 there, %2, %3; mbarrier.arrive.release.cluster.shared::cluster.b64 _, [there];}" ::"r"(
          to),
      "r"(word), "r"(bar), "r"(rank)
      : "memory");
}
DEVICE void barrier_wait_for_cluster(u32 bar, int parity) {
  asm volatile(
      "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::
          "r"(bar),
      "r"(parity)
      : "memory");
}

// Loads a box of a matrix to the same offset in each of the cluster's first `Blocks` blocks, and
// counts its bytes on the barrier of each. With one block, that is the caller.
template <int Blocks>
DEVICE void tma_load_matrix(u32 to, const TensorMap& map, u32 bar, int column, int row) {
  if constexpr (Blocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4}], [%2];" ::"r"(
            to),
        "l"(&map), "r"(bar), "r"(column), "r"(row)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, "
        "{%3,%4}], [%2], %5;" ::"r"(to),
        "l"(&map), "r"(bar), "r"(column), "r"(row), "h"((u16)((1 << Blocks) - 1))
        : "memory");
  }
}

// What lies outside the matrix is dropped.
DEVICE void tma_store_matrix(const TensorMap& map, u32 from, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2,%3}], [%1];" ::"l"(&map), "r"(from),
               "r"(column), "r"(row)
               : "memory");
}
DEVICE void commit_bulk() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

DEVICE void bulk_load(u32 to, const void* from, u32 bytes, u32 bar) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(bar)
               : "memory");
}
