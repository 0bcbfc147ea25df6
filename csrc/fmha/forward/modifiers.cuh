// The extras as one block of 64 queries meets them.
#pragma once
#include "fmha/forward/products.cuh"
#include "fmha/forward/softmax.cuh"

struct Modifiers {
  int block, diagonal;
  float slope;
  u32 row_words[2];
  Stream keys;
  Scale scale;
  float of_keys = 1;
  bool within_reach = false;

  DEVICE Modifiers(const Params& p, u32 job, int block) : block(block), scale{p.scale_log2, p.scale_log2} {
    if constexpr (HAS_PLACE) {
      const Target target = read_word<Target>(job + TARGET_OFFSET);
      const Place place = read_word<Place>(job + PLACE_OFFSET);
      if constexpr (ALIBI) slope = p.modifiers.slope(target.batch + min(place.sequence, p.last_sequence), target.head), diagonal = uniform(place.diagonal) + 64 * block;
      if (FP8 && p.q_scales) {
        const i64 sequence = target.batch + min(place.sequence, p.last_sequence);
        of_keys = p.k_scales[sequence * p.k_scale_strides[0] + target.kv_head * p.k_scale_strides[1]];
        const float* of_rows = p.q_scales + sequence * p.q_scale_strides[0] + (u32)target.head / p.heads_per_scale * p.q_scale_strides[2];
        UNROLL for (int r = 0; r < 2; ++r) {
          const i64 row = min(target.row + 64 * block + upper_row() + 8 * r, p.schedule.q_rows - 1);
          scale.of_row[r] = of_rows[row * p.q_scale_strides[1]];
        }
      }
      if constexpr (DROPOUT) {
        const u32 row = (u32)(target.batch * p.schedule.heads + target.head) * p.schedule.q_rows + target.row + 64 * block + upper_row();
        UNROLL for (int r = 0; r < 2; ++r) row_words[r] = Stream::of_queries(p.modifiers).word(row + 8 * r);
        keys = Stream::of_keys(p.modifiers).from(place.first_key);
      }
    }
  }

  // Apart from their loads, so that the first product runs in between.
  DEVICE void combine_scales(const Params& p) {
    if (FP8 && p.q_scales) {
      pin(scale.of_row);
      // The maximum is taken before scaling: zero must stay positive, and a negative scale cannot work.
      UNROLL for (float& x : scale.of_row) x = x * of_keys * p.scale_log2, x = x >= 0 ? fmaxf(x, 1e-37f) : __int_as_float(0x7fffffff);
    }
  }

  DEVICE void to_scores(Scores& s, const Params& p, int tile, u32 k_stage) const {
    if constexpr (SOFTCAP) apply_softcap(s, p.modifiers);
    if constexpr (ALIBI) apply_alibi(s, slope, diagonal - tile * KEYS);
    if constexpr (BIAS) apply_bias<BiasTile, false, true>(s, p.modifiers.logit_scale, k_stage + KTile::BYTES, block);
  }

  // Softcap or ALiBi alone can join the exponent, in fewer steps than `to_scores` takes. A hidden score stays -inf.
  //
  // A polynomial stands in for tanh, since the special function unit is busy with the exponentials. Beyond its reach
  // it outgrows tanh: a score above fails the test of the sums, and one below has too little weight to count.

  // Called whenever the references have moved.
  DEVICE void review(const Params& p, Softmax& softmax) {
    if constexpr (HAS_SHORTCUT && SOFTCAP) {
      const float(&both)[2] = softmax.reference;
      const float room = p.series.accurate_up_to - fmaxf(both[0], both[1]);
      within_reach = __all_sync(ALL_LANES, room >= 7 && fminf(both[0], both[1]) >= 16 - p.series.accurate_up_to);
      if (within_reach) UNROLL for (float& bound : softmax.bound) bound = fminf(bound, fast_exp2(room));
    }
  }

  // Up to which sums the weights of a lazy tile are right.
  DEVICE float valid_sums(const Params& p, const Softmax& softmax, bool shortcut) const {
    if (!(SOFTCAP && shortcut)) return Softmax::FLOAT32_LIMIT;
    return fminf(fast_exp2(p.series.accurate_up_to - fmaxf(softmax.reference[0], softmax.reference[1])), Softmax::FLOAT32_LIMIT);
  }

  DEVICE bool allows_shortcut(const Softmax& softmax, int tile) const {
    return HAS_SHORTCUT && softmax.method == Softmax::LAZY && (SOFTCAP ? within_reach : diagonal - tile * KEYS >= KEYS - 1);
  }

  DEVICE void take_shortcut(Scores& s, const Params& p, Softmax& softmax, int tile) const {
    if constexpr (ALIBI) {
      const float step = slope * p.scale_log2, distance = diagonal - tile * KEYS + upper_row() - 2 * (int)(thread_here() % 4);
      const float base[2] = {fmaf(distance, step, -softmax.reference[0]), fmaf(distance + 8, step, -softmax.reference[1])};
      softmax.weigh(s, [&](int i) { return fmaf(s[i], p.scale_log2, fmaf(step, -column_of(i), base[half_of(i)])); });
    } else {
      softmax.weigh(s, [&](int i) {
        const float square = s[i] * s[i], factor = fmaf(fmaf(square, p.series.quintic, p.series.cubic), square, p.series.linear);
        return fmaf(s[i], factor, -softmax.reference[half_of(i)]);
      });
    }
  }

  // The epilogue scales what is kept.
  DEVICE void to_weights(Scores& s, const Params& p, int tile) const {
    if constexpr (DROPOUT)
      each_draw<KEYS / 2>(row_words, keys.from(tile * KEYS), p.modifiers.drop_below, [&](int i, bool kept) { s[i] = kept ? s[i] : 0.f; });
  }
};
