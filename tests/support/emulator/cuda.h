// What CUDA C++ adds to C++, as far as our kernels use it.
#pragma once
#include <math.h>
#include <stdio.h>

#include <type_traits>

#include "threads.h"
#undef INFINITY
#undef NAN

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __CUDA_ARCH__ 900
#define __shared__ static
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __clz __builtin_clz
#define __sinf sinf
#define __cosf cosf
#define __fsqrt_rn sqrtf
#define __nv_expf expf
#define __nv_exp2f exp2f
#define __nv_logf logf
#define __nv_log2f log2f
#define __nv_log10f log10f
#define __nv_sinf sinf
#define __nv_cosf cosf
#define __nv_tanhf tanhf
#define __nv_powf powf

struct alignas(8) float2 { float x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }

constexpr float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
constexpr float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
constexpr int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
constexpr unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline void __trap() { emulator::require(false, "trap"); }
inline void __assertfail(const char* message, const char*, unsigned, const char*, size_t) {
  static char fault[512];
  snprintf(fault, sizeof(fault), "device-side assert triggered: %s", message);
  emulator::require(false, fault);
}
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= (((uint64_t)high << 32 | low) >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return chosen;
}
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

template <class T> T __ldg(const T* from) { return *from; }
template <class T> T __ldcg(const T* from) { return *from; }
template <class T> T __ldcs(const T* from) { return *from; }
template <class T> void __stcg(T* to, T value) { *to = value; }
template <class T> void __stcs(T* to, T value) { *to = value; }
template <class T> T atomicAdd(T* to, std::type_identity_t<T> value) {
  const T before = *to;
  return *to += value, before;
}
template <class T> T atomicOr(T* to, std::type_identity_t<T> bits) {
  const T before = *to;
  return *to |= bits, before;
}
inline void atomicMax(int* to, int value) { *to = max(*to, value); }
inline void __nanosleep(unsigned) { emulator::doze(); }
inline unsigned atomicInc(unsigned* to, unsigned last) {
  const unsigned before = *to;
  return *to = before >= last ? 0 : before + 1, before;
}

inline size_t __cvta_generic_to_shared(const void* p) { return (const char*)p - emulator::shared; }
inline void* __cvta_shared_to_generic(size_t address) { return emulator::shared + address; }

inline void __syncthreads() { emulator::meet(emulator::block.named[0], emulator::block.threads.size()); }
inline bool __syncthreads_or(bool vote) {
  static bool any;
  __syncthreads(), any = false, __syncthreads(), any |= vote, __syncthreads();
  return any;
}
inline void __syncwarp() { emulator::gather(0); }
template <class T> T __shfl_sync(unsigned, T x, int from) { return emulator::gather(x)(from); }
template <class T> T __shfl_xor_sync(unsigned, T x, int flip) { return emulator::gather(x)(emulator::lane() ^ flip); }
template <class T> T __shfl_up_sync(unsigned, T x, unsigned gap) {
  return emulator::gather(x)(emulator::lane() - (emulator::lane() >= gap ? gap : 0));
}
template <class T, class Combine> T reduce(T x, Combine combine) {
  const auto of = emulator::gather(x);
  T all = of(0);
  for (int i = 1; i < 32; ++i) all = combine(all, of(i));
  return all;
}
inline unsigned __reduce_add_sync(unsigned, unsigned x) { return reduce(x, [](unsigned a, unsigned b) { return a + b; }); }
inline unsigned __reduce_or_sync(unsigned, unsigned x) { return reduce(x, [](unsigned a, unsigned b) { return a | b; }); }
inline int __reduce_min_sync(unsigned, int x) { return reduce(x, min<int, int>); }
inline int __reduce_max_sync(unsigned, int x) { return reduce(x, max<int, int>); }
inline unsigned __ballot_sync(unsigned all, bool vote) { return __reduce_add_sync(all, (unsigned)vote << emulator::lane()); }
inline bool __all_sync(unsigned all, bool vote) { return __ballot_sync(all, vote) == all; }
inline bool __any_sync(unsigned all, bool vote) { return __ballot_sync(all, vote); }
