// An FP8 cache is multiplied in float16, which holds every code exactly and takes one instruction for a pair.
// The tensor cores' own FP8 would round the queries and the weights to 3 bits, and the sums to 14.
//
// A warpgroup widens each tile in shared memory, except a narrow job's. The math warps bring their own queries into
// float16's range.
#pragma once
#include "common/fp8.cuh"
#include "fmha/ragged/config.cuh"

// Neighbouring threads take neighbouring keys, so that the swizzle spreads them over the banks.
template <class Wide, int Dim>
DEVICE void widen_tile(u32 to, u32 from) {
  constexpr int CHUNKS = Dim / 16;
  constexpr int THREADS_PER_KEY = WARPGROUP_THREADS / KEYS;
  static_assert(!FP8_CACHE || KEYS == 64 || KEYS == 128);
  constexpr int AT_ONCE = 3;
  const u32 thread = thread_here() % WARPGROUP_THREADS;
  const u32 own = thread / KEYS;
  from += CodeTile<Dim>::offset(thread % KEYS, own);
  to += Wide::offset(thread % KEYS, 2 * own);
  auto exists = [&](int chunk) { return chunk + THREADS_PER_KEY <= CHUNKS || (chunk < CHUNKS && own == 0); };
  int4 codes[AT_ONCE];
  auto fetch = [&](int chunk) {
    if (exists(chunk)) codes[chunk / THREADS_PER_KEY % AT_ONCE] = load_shared(CodeTile<Dim>::along_row(from, chunk));
  };
  UNROLL
  for (int i = 0; i < AT_ONCE; ++i) fetch(i * THREADS_PER_KEY);
  UNROLL
  for (int chunk = 0; chunk < CHUNKS; chunk += THREADS_PER_KEY) {
    const int4 sixteen = codes[chunk / THREADS_PER_KEY % AT_ONCE];
    const int4 low = widen_to_float16(sixteen.x, sixteen.y);
    const int4 high = widen_to_float16(sixteen.z, sixteen.w);
    fetch(chunk + AT_ONCE * THREADS_PER_KEY);
    if (!exists(chunk)) break;
    store_shared(Wide::along_row(to, 2 * chunk), low);
    store_shared(Wide::along_row(to, 2 * chunk + 1), high);
  }
}

// A narrow job's warps are only told where the codes lie, and release them: see operands.cuh.
template <class Wide, int Dim, class WideRing, class CodeRing, class Also>
DEVICE void widen_stage(WideRing& wide, CodeRing& codes, bool is_narrow, Also also) {
  codes.await_full();
  wide.await_empty();
  also();
  if (!is_narrow) {
    widen_tile<Wide, Dim>(wide.buffer(), codes.buffer());
    fence_async();
  } else if (threadIdx.x % WARPGROUP_THREADS == 0) {
    store_shared(wide.buffer(), (int)codes.count);
  }
  __syncwarp();
  barrier_arrive_warp(wide.full());
  wide.advance();
  barrier_arrive_warp_if(!is_narrow, codes.empty());
  codes.advance();
}

DEVICE void widen_cache(Shared shared) {
  auto pass_on_first_key = [&] {
    if (TILED && threadIdx.x % WARPGROUP_THREADS == 0) {
      store_shared(shared.first_key(), load_shared_int(shared.first_key_of_codes()));
    }
  };
  each_job(shared.jobs, [&](QueuedJob job) {
    const bool is_narrow = ALL_NARROW || uniform(job.extent().rows) <= NARROW_ROWS;
    NO_UNROLL
    for (int left = uniform(job.extent().key_tiles); left > 0; --left) {
      widen_stage<KTile, HEAD_DIM>(shared.k, shared.k_codes, is_narrow, pass_on_first_key);
      widen_stage<VTile, VALUE_DIM>(shared.v, shared.v_codes, is_narrow, [] {});
    }
  });
}

// Each quad rewrites one of its rows of Q in float16, times the power of two that brings its largest element just
// below 2^15. It also takes the sign of `scale`. Returns the positive scale that then belongs to the row.
DEVICE float narrow_query(u32 tile, int row, float scale) {
  constexpr int CHUNKS = HEAD_DIM / 8;
  const int own = thread_here() % 4;
  float largest = 0;
  UNROLL
  for (int chunk = own; chunk < round_up(CHUNKS, 4) + own; chunk += 4) {
    const int4 words = load_shared(tile + QTile::offset(row, min(chunk, CHUNKS - 1)));
    const int pairs[4] = {words.x, words.y, words.z, words.w};
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack_as<RESULT_IS_BF16>(pairs[i]);
      largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
    }
  }
  constexpr int BIAS_OF_FLOAT = 127;
  constexpr int TOP = 14;
  const int exponent = clamp(__float_as_int(quad_max(largest)) >> 23, TOP + 1, 254) - BIAS_OF_FLOAT;
  const float power = __int_as_float((BIAS_OF_FLOAT + TOP - exponent) << 23);
  const float factor = scale < 0 ? -power : power;
  auto narrow = [&](int pair) {
    const float2 x = unpack_as<RESULT_IS_BF16>(pair);
    return (int)pack(x.x * factor, x.y * factor);
  };
  UNROLL
  for (int chunk = own; chunk < round_up(CHUNKS, 4) + own; chunk += 4) {
    if (CHUNKS % 4 && chunk >= CHUNKS) break;
    const u32 address = tile + QTile::offset(row, chunk);
    const int4 words = load_shared(address);
    store_shared(address, int4{narrow(words.x), narrow(words.y), narrow(words.z), narrow(words.w)});
  }
  return fabsf(scale) * __int_as_float((BIAS_OF_FLOAT - TOP + exponent) << 23);
}
