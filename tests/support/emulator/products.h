// Number formats, and the tensor cores' products in their register and shared-memory layouts.
#pragma once
#include <array>

#include "cuda.h"

namespace emulator {

enum Format { F16, BF16, E4M3, INT8 };
constexpr Format ELEMENT_FORMAT = ELEMENT[0] == 'b' ? BF16 : F16;

static const auto halves = [] {
  std::vector<float> all;
  for (uint32_t i = 0; i < 1 << 16; ++i) all.push_back(__builtin_bit_cast(_Float16, (uint16_t)i));
  return all;
}();

static float decode(Format format, uint32_t bits) {
  if (format == INT8) return (int8_t)bits;
  if (format == BF16) return __uint_as_float(bits << 16);
  if (format == F16) return halves[bits & 0xffff];
  return (bits & 0x7f) == 0x7f ? nanf("") : 256 * halves[(bits & 0x80) << 8 | (bits & 0x7f) << 7];
}

static uint32_t encode(float x, Format format = ELEMENT_FORMAT) {
  const uint32_t bits = __float_as_uint(x);
  if (x != x) return 0x7fff;
  return format == BF16 ? (bits + 0x7fff + bits / 0x10000 % 2) >> 16 : __builtin_bit_cast(uint16_t, (_Float16)x);
}
static uint32_t encode(float low, float high, Format format = ELEMENT_FORMAT) { return encode(low, format) | encode(high, format) << 16; }
static float2 decode_pair(uint32_t bits) { return {decode(ELEMENT_FORMAT, bits), decode(ELEMENT_FORMAT, bits >> 16)}; }

// Ties go to the even code, and what is too large to the largest.
static uint32_t nearest_code(float x) {
  if (x != x) return 0x7f;
  uint32_t code = 0;
  for (float middle; code < 0x7e; ++code) {
    middle = (decode(E4M3, code) + decode(E4M3, code + 1)) / 2;
    if (fabsf(x) < middle || (fabsf(x) == middle && code % 2 == 0)) break;
  }
  return code | signbit(x) << 7;
}

// Arithmetic on the GPU gives one NaN.
static float canonical(float x) { return x != x ? __uint_as_float(0x7fffffff) : x; }

// A selector's top bit spreads the sign of its byte.
static uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t chosen = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i)
    if (selector >> 4 * i & 8) chosen = chosen & ~(255u << 8 * i) | (chosen >> (8 * i + 7) & 1) * 255 << 8 * i;
  return chosen;
}

static uint32_t swizzle(uint32_t address, uint32_t width) { return address ^ (address / 8 & width - 16); }

// The 32 bytes of a row of A or a column of B over which one instruction sums.
using Line = std::array<uint32_t, 8>;

// Nearly all of the emulator's arithmetic is here, so it goes four at a time.
struct Decoded {
  using Four = float __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16), aligned(4)));
  Four parts[8];
  int count;

  Decoded(Format format, const Line& line) : count(format >= E4M3 ? 8 : 4) {
    if (format == BF16) {
      const Words* words = (const Words*)&line;
      for (int i = 0; i < 2; ++i) parts[2 * i] = (Four)(words[i] << 16), parts[2 * i + 1] = (Four)(words[i] & 0xffff0000);
    } else if (format == F16) {
      const float* table = halves.data();
      const uint16_t* codes = (const uint16_t*)&line;
      for (int i = 0; i < 4; ++i, codes += 4) parts[i] = Four{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
    } else {
      for (int i = 0; i < 32; ++i) parts[i / 4][i % 4] = decode(format, ((const uint8_t*)&line)[i]);
    }
  }

  float dot(const Decoded& other) const {
    Four sum = {};
    for (int i = 0; i < count; ++i) sum += parts[i] * other.parts[i];
    return sum[0] + sum[1] + (sum[2] + sum[3]);
  }
};

static Line shared_line(uint64_t descriptor, bool transposed, uint32_t index) {
  const uint32_t start = descriptor % 0x4000 * 16, leading = (descriptor >> 16) % 0x4000 * 16;
  const uint32_t stride = (descriptor >> 32) % 0x4000 * 16, width = 256 >> (descriptor >> 62);
  Line line;
  if (descriptor >> 62 == 0) {  // no swizzle, which no kernel transposes
    for (int k = 0; k < 2; ++k) memcpy(&line[4 * k], shared + start + index / 8 * stride + index % 8 * 16 + k * leading, 16);
  } else if (transposed) {
    const uint32_t first = start + (2 * index >> __builtin_ctz(width)) * leading + (2 * index & width - 1);
    for (int k = 0; k < 16; ++k) memcpy((char*)&line + 2 * k, shared + swizzle(first + k / 8 * stride + k % 8 * width, width), 2);
  } else {
    for (int k = 0; k < 2; ++k) memcpy(&line[4 * k], shared + swizzle(start + index / 8 * stride + index % 8 * width + 16 * k, width), 16);
  }
  return line;
}

// The thread's two rows of A, from its quad's registers.
static std::array<Line, 2> register_rows(const uint32_t* a) {
  const auto of = gather(std::array{a[0], a[1], a[2], a[3]});
  std::array<Line, 2> rows;
  for (int half = 0; half < 2; ++half)
    for (int i = 0; i < 8; ++i) rows[half][i] = of(lane() / 4 * 4 + i % 4)[half + i / 4 * 2];
  return rows;
}

template <class Sum = float> static void mma(Format format, std::array<Sum*, 4> d, std::array<uint32_t, 4> a, std::array<uint32_t, 2> b) {
  const auto rows = register_rows(a.data());
  const auto of = gather(b);
  for (int odd = 0; odd < 2; ++odd) {
    Line column;
    for (int i = 0; i < 8; ++i) column[i] = of(4 * (lane() % 4 * 2 + odd) + i % 4)[i / 4];
    for (int half = 0; half < 2; ++half) *d[2 * half + odd] += Decoded(format, rows[half]).dot({format, column});
  }
}

// A dense row from the kept half of one, with two bits of `positions` for each kept element.
template <class Element> static Line spread(const Line& kept, int part, uint32_t positions) {
  constexpr int COUNT = 16 / sizeof(Element);
  Line row = {};
  for (int i = 0; i < COUNT; ++i) ((Element*)&row)[i / 2 * 4 + (positions >> 2 * i & 3)] = ((const Element*)&kept)[COUNT * part + i];
  return row;
}

// The positions are as for `wgmma_sparse` below.
static void sparse_mma(std::array<float*, 4> d, std::array<uint32_t, 4> a, std::array<uint32_t, 4> b, uint32_t meta, int selector) {
  const auto kept = register_rows(a.data());
  for (int part = 0; part < 2; ++part) {
    const uint32_t positions = gather(meta)(lane() / 4 * 4 + 2 * selector + part);
    const Line upper = spread<uint16_t>(kept[0], part, positions), lower = spread<uint16_t>(kept[1], part, positions >> 16);
    const int t = lane() % 4;
    mma(ELEMENT_FORMAT, d, {upper[t], lower[t], upper[t + 4], lower[t + 4]}, {b[2 * part], b[2 * part + 1]});
  }
}

// Odd warps multiply at once and even ones when they wait, so both a late fill and an early release show.
template <class Sum> static void wgmma(Format format, Sum* d, int count, std::function<Line(int)> row, uint64_t b, bool transposed, bool accumulate) {
  const Action multiply = [=] {
    const Decoded rows[2] = {{format, row(0)}, {format, row(1)}};
    for (int i = 0; i < count / 2; ++i) {
      const Decoded column(format, shared_line(b, transposed, i / 2 * 8 + lane() % 4 * 2 + i % 2));
      for (int half = 0; half < 2; ++half) {
        Sum& sum = d[i / 2 * 4 + 2 * half + i % 2];
        sum = (accumulate ? sum : 0) + rows[half].dot(column);
      }
    }
  };
  if (threadIdx.x / 32 % 2) multiply();
  else self().products.open.push_back(multiply);
}

static auto shared_rows(uint64_t a, bool transposed) {
  return [=](int half) { return shared_line(a, transposed, threadIdx.x / 32 % 4 * 16 + lane() / 4 + 8 * half); };
}

}  // namespace emulator

template <int TransposeA, int TransposeB, int N> void wgmma(float (&d)[N], uint64_t a, uint64_t b, bool accumulate) {
  emulator::wgmma(emulator::ELEMENT_FORMAT, d, N, emulator::shared_rows(a, TransposeA), b, TransposeB, accumulate);
}
template <int TransposeB, int N> void wgmma(float (&d)[N], const uint32_t* a, uint64_t b, bool accumulate) {
  const auto rows = emulator::register_rows(a);
  emulator::wgmma(emulator::ELEMENT_FORMAT, d, N, [=](int half) { return rows[half]; }, b, TransposeB, accumulate);
}
template <int N> void wgmma_bf16(float (&d)[N], uint64_t a, uint64_t b, bool accumulate) {
  emulator::wgmma(emulator::BF16, d, N, emulator::shared_rows(a, false), b, false, accumulate);
}
template <int N> void wgmma_bf16(float (&d)[N], const uint32_t* a, uint64_t b, bool accumulate) {
  const auto rows = emulator::register_rows(a);
  emulator::wgmma(emulator::BF16, d, N, [=](int half) { return rows[half]; }, b, false, accumulate);
}
template <int N> void wgmma_fp8(float (&d)[N], uint64_t a, uint64_t b, bool accumulate) {
  emulator::wgmma(emulator::E4M3, d, N, emulator::shared_rows(a, false), b, false, accumulate);
}
template <int N> void wgmma_fp8(float (&d)[N], const uint32_t* a, uint64_t b, bool accumulate) {
  const auto rows = emulator::register_rows(a);
  emulator::wgmma(emulator::E4M3, d, N, [=](int half) { return rows[half]; }, b, false, accumulate);
}
template <int N> void wgmma_int8(int (&d)[N], uint64_t a, uint64_t b, bool accumulate) {
  emulator::wgmma(emulator::INT8, d, N, emulator::shared_rows(a, false), b, false, accumulate);
}

// A quad's lanes 2 * Selector and the next hold the positions of 16 columns each: a nibble for each group of four,
// with the upper row in the low half. It runs as two dense products, one for each of those lanes.
template <int Selector, int TransposeB, int N> void wgmma_sparse(float (&d)[N], uint64_t a, uint64_t b, uint32_t meta, bool accumulate) {
  using namespace emulator;
  const auto of = gather(meta);
  const uint32_t metas[2] = {of(lane() / 4 * 4 + 2 * Selector), of(lane() / 4 * 4 + 2 * Selector + 1)};
  for (int part = 0; part < 2; ++part) {
    const auto spread_row = [a, part, positions = metas[part]](int half) {
      return spread<uint16_t>(shared_rows(a, false)(half), part, positions >> 16 * half);
    };
    const uint64_t sixteen_rows = TransposeB ? 2 * ((b >> 32) % 0x4000) : 2;
    emulator::wgmma(ELEMENT_FORMAT, d, N, spread_row, b + part * sixteen_rows, TransposeB, accumulate || part);
  }
}

// Lane t of a quad holds the positions of 32 columns: the first or second by t / 2, of the upper or lower row by t % 2.
template <int N> void wgmma_sparse_fp8(float (&d)[N], uint64_t a, uint64_t b, uint32_t meta, bool accumulate) {
  using namespace emulator;
  const auto of = gather(meta);
  for (int part = 0; part < 2; ++part) {
    const std::array positions = {of(lane() / 4 * 4 + 2 * part), of(lane() / 4 * 4 + 2 * part + 1)};
    const auto spread_row = [=](int half) { return spread<uint8_t>(shared_rows(a, false)(half), part, positions[half]); };
    emulator::wgmma(E4M3, d, N, spread_row, b + 2 * part, false, accumulate || part);
  }
}
