// The extras as one block of 64 queries meets them.
#pragma once
#include "fmha/forward/products.cuh"

struct Modifiers {
  int block, diagonal;
  float slope;
  u32 row_words[2];
  Stream keys;

  DEVICE Modifiers(const Params& p, u32 job, int block) : block(block) {
    if constexpr (ALIBI || DROPOUT) {
      const Target target = read_word<Target>(job + TARGET_OFFSET);
      const Place place = read_word<Place>(job + PLACE_OFFSET);
      if constexpr (ALIBI) slope = p.extras.slope(target.batch + place.sequence, target.head), diagonal = uniform(place.diagonal) + 64 * block;
      if constexpr (DROPOUT) {
        const u32 row = (u32)(target.batch * p.schedule.heads + target.head) * p.schedule.q_rows + target.row + 64 * block + upper_row();
        UNROLL for (int r = 0; r < 2; ++r) row_words[r] = Stream::of_queries(p.extras).word(row + 8 * r);
        keys = Stream::of_keys(p.extras).from(place.first_key);
      }
    }
  }

  DEVICE void to_scores(Scores& s, const Params& p, int tile, u32 k_stage) const {
    if constexpr (SOFTCAP) apply_softcap(s, p.extras);
    if constexpr (ALIBI) apply_alibi(s, slope, diagonal - tile * KEYS);
    if constexpr (BIAS) apply_bias<BiasTile, false, true>(s, p.extras.unit, k_stage + KTile::BYTES, block);
  }

  // The epilogue scales what is kept.
  DEVICE void to_weights(Scores& s, const Params& p, int tile) const {
    if constexpr (DROPOUT)
      each_draw<KEYS / 2>(row_words, keys.from(tile * KEYS), p.extras.drop_below, [&](int i, bool kept) { s[i] = kept ? s[i] : 0.f; });
  }
};
