// The two products of a narrow job, for one warp's slice of each tile's keys.
#pragma once
#include "fmha/ragged/scores.cuh"
// The products need the tiles that come with that.
#include "fmha/products.cuh"
#include "fmha/warp_products.cuh"

using SliceScores = float[ByKeys::OWN_KEYS / 2];

struct PlainOperands {
  const Rows<QTile, HEAD_DIM, true> queries;

  DEVICE explicit PlainOperands(u32 tile) : queries(tile) {}

  DEVICE void add_scores_of(SliceScores& s, const Shared& shared) const {
    const u32 keys = shared.k.buffer() + ByKeys::first_key() * KTile::ROW_BYTES;
    add_scores<KTile>(s, queries.registers, keys, thread_here() % 32);
  }
  DEVICE void add_values_of(Output& o, const SliceScores& s, const Shared& shared) const {
    add_values<VTile>(o, s, shared.v.buffer() + ByKeys::first_key() * VTile::ROW_BYTES, thread_here() % 32);
  }
  static DEVICE void put_in_order(Output&) {}
};

// Only one warp reads a key, so it widens FP8 in its registers. The stage of K or V then only names that of the codes.
//
// A thread gets four neighbouring channels of every 16, where a product counts two and, 8 further, two more. So the
// queries are read in that order too, and the output leaves in it.
struct CodedOperands {
  static constexpr int KEY_STEPS = ByKeys::OWN_KEYS / 16;
  u32 queries[4 * ceil_div(HEAD_DIM, 16)];

  DEVICE explicit CodedOperands(u32 tile) {
    const u32 own = thread_here() % 4;
    UNROLL
    for (int i = 0; i < HEAD_DIM / 4; ++i) {
      const u32 chunk = tile + QTile::offset(upper_row() + 8 * (i % 2), i / 4 * 2 + own / 2);
      queries[i] = load_shared_int(chunk + own % 2 * 8 + i / 2 % 2 * 4);
    }
  }

  DEVICE void add_scores_of(SliceScores& s, const Shared& shared) const {
    each_chunk<HEAD_DIM, false>(shared.k_codes, shared.k.buffer(), [&](int chunk, int step, u32 first, u32 second) {
      const int4 keys = widen_to_float16(first, second);
      const u32 b[4] = {(u32)keys.x, (u32)keys.y, (u32)keys.z, (u32)keys.w};
      warp_product(s + 8 * step, queries + 4 * chunk, b);
      warp_product(s + 8 * step + 4, queries + 4 * chunk, b + 2);
    });
  }

  // A register has two channels of two keys. One product takes the even channels, and one the odd.
  DEVICE void add_values_of(Output& o, const SliceScores& s, const Shared& shared) const {
    u32 weights[4 * KEY_STEPS];
    pack(weights, s);
    each_chunk<VALUE_DIM, true>(shared.v_codes, shared.v.buffer(), [&](int chunk, int step, u32 first, u32 second) {
      const int4 values = widen_to_float16(__byte_perm(first, second, 0x6420), __byte_perm(first, second, 0x7531));
      const u32 b[4] = {(u32)values.x, (u32)values.y, (u32)values.z, (u32)values.w};
      warp_product(o + 8 * chunk, weights + 4 * step, b);
      warp_product(o + 8 * chunk + 4, weights + 4 * step, b + 2);
    });
  }

  // Of a chunk's eight pairs of channels, lane t of a quad has 2t and 2t + 1, and needs t and t + 4.
  static DEVICE void put_in_order(Output& o) {
    const u32 lane = thread_here() % 32;
    const bool is_odd = lane % 2;
    const bool is_upper = lane / 2 % 2;
    const u32 source = lane / 4 * 4 + 2 * is_odd + is_upper;
    UNROLL
    for (int i = 0; i < VALUE_DIM / 2; i += 8) {
      UNROLL
      for (int r = 0; r < 2; ++r) {
        float* own = o + i + 2 * r;
        const float pairs[2][2] = {{own[0], own[4]}, {own[1], own[5]}};
        UNROLL
        for (int n = 0; n < 2; ++n) {
          const float first = __shfl_sync(ALL_LANES, is_upper ? pairs[1][n] : pairs[0][n], source);
          const float second = __shfl_sync(ALL_LANES, is_upper ? pairs[0][n] : pairs[1][n], source ^ 2);
          own[n] = is_odd ? second : first;
          own[4 + n] = is_odd ? first : second;
        }
      }
    }
  }

 private:
  // Calls visit(chunk, step, first, second) for 16 channels of 16 keys, with a register for each 8 of those. Then it
  // releases the codes, whose place in their ring is in `stage`.
  template <int Dim, bool Transposed, class CodeRing, class Visit>
  static DEVICE void each_chunk(CodeRing codes, u32 stage, Visit visit) {
    codes.count = load_shared_int(stage);
    const u32 lane = thread_here() % 32;
    const u32 own = codes.buffer() + CodeTile<Dim>::offset(ByKeys::first_key() + lane % 16, lane / 16);
    UNROLL
    for (int chunk = 0; chunk < Dim / 16; chunk += 2) {
      UNROLL
      for (int step = 0; step < KEY_STEPS; ++step) {
        const u32 address = CodeTile<Dim>::along_row(own, chunk) + 16 * step * CodeTile<Dim>::ROW_BYTES;
        u32 words[4];
        (Transposed ? load_matrices_transposed : load_matrices)(words, address);
        visit(chunk, step, words[0], words[1]);
        if (chunk + 1 < Dim / 16) visit(chunk + 1, step, words[2], words[3]);
      }
    }
    codes.release();
  }
};
