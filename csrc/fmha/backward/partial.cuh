// With DQ_IN_PLACE, a tile of dQ's sum over the earlier key tiles waits in global memory for the next one.
//
// Rounding it to the element type would add a fifth to dQ's error, and float32 costs up to 20% in time. So it waits
// as 16-bit fixed point, with a scale for each of a thread's two rows. A thread reads back only what it wrote itself.
#pragma once
#include "common/sm90.cuh"

template <int N>
struct Partial {
  // A warpgroup stores the values of all its threads, two words at a time, and then their scales.
  static constexpr int WORDS = WARPGROUP_THREADS * (N / 2 + 1);
  // The scale is the largest size, cut to bfloat16, so a value may be 1% above it.
  static constexpr float STEPS = 32000;
  // Adding this to a number of steps leaves it, plus 2^15, in the low half of a float's bits.
  static constexpr float SHIFT = 0x1p23f + 0x1p15f;

  // Selectors for `__byte_perm`: the low or the high halves of two words, or one half under the other's high one.
  static constexpr u32 LOWS = 0x5410;
  static constexpr u32 HIGHS = 0x7632;
  static constexpr u32 LOW_AND_HIGH = 0x7610;

  u32 pairs[N / 2];
  u32 scales;

  DEVICE void load(const u32* from, u32 thread) {
    UNROLL
    for (int c = 0; c < N / 2; c += 2) {
      const uint2 words = __ldcg((const uint2*)from + c * 64 + thread);
      pairs[c] = words.x;
      pairs[c + 1] = words.y;
    }
    scales = __ldcg(from + 64 * N + thread);
  }

  DEVICE void add_to(float (&d)[N]) const {
    UNROLL
    for (int i = 0; i < N; ++i) {
      const float shifted =
          __uint_as_float(__byte_perm(pairs[i / 2], __float_as_uint(0x1p23f), i % 2 ? HIGHS : LOW_AND_HIGH));
      d[i] = fmaf(shifted - SHIFT, scale(scales, half_of(i)) * (1 / STEPS), d[i]);
    }
  }

  static DEVICE void store(u32* to, u32 thread, const float (&d)[N]) {
    // The floor keeps STEPS / scale finite.
    float largest[2] = {0x1p-110f, 0x1p-110f};
    UNROLL
    for (int i = 0; i < N; ++i) largest[half_of(i)] = max_keeping_nan(largest[half_of(i)], fabsf(d[i]));
    const u32 scales = __byte_perm(__float_as_uint(largest[0]), __float_as_uint(largest[1]), HIGHS);
    auto pair = [&](int i) {
      const float factor = __fdividef(STEPS, scale(scales, half_of(i)));
      return __byte_perm(__float_as_uint(fmaf(d[i], factor, SHIFT)), __float_as_uint(fmaf(d[i + 1], factor, SHIFT)),
                         LOWS);
    };
    UNROLL
    for (int c = 0; c < N / 2; c += 2) __stcg((uint2*)to + c * 64 + thread, uint2{pair(2 * c), pair(2 * c + 2)});
    __stcg(to + 64 * N + thread, scales);
  }

 private:
  static DEVICE float scale(u32 scales, int half) { return __uint_as_float(half ? scales & 0xffff0000 : scales << 16); }
};
