// Thin wrappers of the PTX that Ampere has too. Shared memory is addressed by 32-bit offsets throughout.
#pragma once
#include "common/fragment.cuh"

DEVICE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }

DEVICE int4 load_shared(u32 address) {
  int4 v;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}
DEVICE float load_shared_float(u32 address) {
  float v;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(v) : "r"(address) : "memory");
  return v;
}
DEVICE void store_shared(u32 address, int4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}
DEVICE void store_shared(u32 address, float4 v) {
  store_shared(address, int4{__float_as_int(v.x), __float_as_int(v.y), __float_as_int(v.z), __float_as_int(v.w)});
}
DEVICE void store_shared(u32 address, float2 v) {
  asm volatile("st.shared.v2.f32 [%0], {%1,%2};" ::"r"(address), "f"(v.x), "f"(v.y) : "memory");
}
DEVICE void store_shared(u32 address, float v) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(v) : "memory");
}

DEVICE int load_shared_int(u32 address) { return __float_as_int(load_shared_float(address)); }
DEVICE void store_shared(u32 address, int v) { store_shared(address, __int_as_float(v)); }

// A record of 16 bytes.
template <class Word>
DEVICE Word read_word(u32 address) {
  return __builtin_bit_cast(Word, load_shared(address));
}
template <class Word>
DEVICE void write_word(u32 address, Word word) {
  store_shared(address, __builtin_bit_cast(int4, word));
}

DEVICE void load_matrices(u32* r, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}
DEVICE void load_matrices_transposed(u32* r, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

DEVICE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }
DEVICE void prefetch_to_l1(const void* from) { asm volatile("prefetch.global.L1 [%0];" ::"l"(from)); }

// Brings a page table to L2 while the lengths are on their way. Each thread of each block asks for a sector.
DEVICE void prefetch_table(const int* table, i64 entries, u32 thread) {
  const i64 entry = ((i64)thread * gridDim.x + blockIdx.x) * 8;
  if (entry < entries) prefetch_line(table + entry);
}

// Volatile, so that the load stays ahead of the product that hides its latency.
DEVICE u32 load_early(const u32* from) {
  u32 word;
  asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(word) : "l"(from));
  return word;
}

// What is read once leaves L2 first.
DEVICE u64 cache_policy(bool is_read_once) {
  u64 once, again;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(again));
  return is_read_once ? once : again;
}

// Copies one float, or writes a zero.
DEVICE void copy_float(u32 to, const float* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(present ? 4 : 0) : "memory");
}

// Copies `bytes`, which is 16 or 0, and fills 16 with zeros.
DEVICE void copy_chunk(u32 to, const u16* from, int bytes, u64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(bytes), "l"(policy)
               : "memory");
}
// The same under a predicate, which takes fewer instructions.
DEVICE void gather_chunk(u32 to, const void* from, bool present, u64 policy) {
  asm volatile(
      "{.reg .pred absent; setp.eq.b32 absent, %2, 0; "
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3;}" ::"r"(to),
      "l"(from), "r"(present ? 16 : 0), "l"(policy)
      : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
DEVICE void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Programmatic dependent launch: a kernel launched with that attribute may start while its
// predecessor runs, and must wait here before it touches global memory. Older cards never overlap them.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
