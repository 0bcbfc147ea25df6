// The modifiers as one block of 64 queries meets them.
#pragma once
#include "fmha/forward/config.cuh"
#include "fmha/products.cuh"
#include "fmha/softmax.cuh"

// Adding an integer score to the bits of this float gives the float that is as much larger, without the conversion
// instruction, which shares a unit with the exponentials. The offset is the same for a whole row, so only its LSE sees
// it.
constexpr float INTEGER_OFFSET = 0x1.8p23f;

struct Modifiers {
  int block, diagonal;
  float slope;
  u32 row_words[2];
  DropoutHash keys;
  Scale scale;
  float of_keys = 1;
  int signs[2];  // of the scales, with INT8
  bool series_applies = false;

  DEVICE Modifiers(const Params& p, u32 job, int block) : block(block), scale{p.scale_log2, p.scale_log2} {
    if constexpr (HAS_PLACE) {
      const Target target = read_word<Target>(job + TARGET_OFFSET);
      const Place place = read_word<Place>(job + PLACE_OFFSET);
      if constexpr (ALIBI) {
        slope = p.modifiers.slope(target.batch + min(place.sequence, p.last_sequence), target.head);
        diagonal = uniform(place.diagonal) + 64 * block;
      }
      if ((FP8 || INT8) && p.q_scales) {
        const i64 sequence = target.batch + min(place.sequence, p.last_sequence);
        if constexpr (!FP8_WEIGHTS)
          of_keys = p.k_scales[sequence * p.k_scale_strides[0] + target.kv_head * p.k_scale_strides[1]];
        const float* of_rows =
            p.q_scales + sequence * p.q_scale_strides[0] + (u32)target.head / p.heads_per_scale * p.q_scale_strides[2];
        UNROLL
        for (int r = 0; r < 2; ++r) {
          const i64 row = min(target.row + 64 * block + upper_row() + 8 * r, p.schedule.q_rows - 1);
          scale.of_row[r] = of_rows[row * p.q_scale_strides[1]];
        }
      }
      if constexpr (DROPOUT) {
        const u32 row = (u32)(target.batch * p.schedule.heads + target.head) * p.schedule.q_rows + target.row +
                        64 * block + upper_row();
        UNROLL
        for (int r = 0; r < 2; ++r) row_words[r] = DropoutHash::of_queries(p.modifiers).word(row + 8 * r);
        keys = DropoutHash::of_keys(p.modifiers).from(place.first_key);
      }
    }
  }

  // Apart from their loads, so that the first product runs in between. The maximum is taken before scaling, so a
  // scale must be positive: a negative one gives its sign to the row of Q, and to the first scores `s`.
  DEVICE void combine_scales(const Params& p, const Queries& queries, Scores& s) {
    if (p.q_scales) {
      pin(scale.of_row);
      bool negative[2];
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const float combined = scale.of_row[r] * of_keys * p.scale_log2;
        negative[r] = combined < 0;
        signs[r] = negative[r] ? -1 : 1;
        scale.of_row[r] = max_keeping_nan(fabsf(combined), LEAST_SCALE);
      }
      if (FP8 && __any_sync(ALL_LANES, negative[0] | negative[1])) {
        queries.negate_fp8_rows(negative);
        UNROLL
        for (int i = 0; i < KEYS / 2; ++i) s[i] = negative[half_of(i)] ? -s[i] : s[i];
      }
    }
  }

  DEVICE void to_floats(Scores& s, Integers& x) const {
    pin(x);
    UNROLL
    for (int i = 0; i < KEYS / 2; ++i) s[i] = __int_as_float(x[i] * signs[half_of(i)] + __float_as_int(INTEGER_OFFSET));
  }

  DEVICE void to_scores(Scores& s, const Params& p, int tile, u32 k_stage) const {
    if constexpr (SOFTCAP) apply_softcap(s, p.modifiers);
    if constexpr (ALIBI) apply_alibi(s, slope, diagonal - tile * KEYS);
    if constexpr (BIAS) apply_bias<BiasTile, false, true>(s, p.modifiers.logit_scale, k_stage + KTile::BYTES, block);
  }

  // Softcap or ALiBi alone can join the exponent, in fewer steps than `to_scores` takes. A hidden score stays -inf.
  //
  // A polynomial stands in for tanh, since the special function unit is busy with the exponentials. Beyond its range
  // it outgrows tanh: a score above fails the test of the sums, and one below has too little weight to count.
  //
  // The range must end this many powers of two above the row maxima, or sums would fail that test too often.
  static constexpr float LEAST_HEADROOM = 7;
  // And this many below them, so that a score outside it has a weight of at most 2^-16.
  static constexpr float LEAST_DEPTH = 16;

  // Called whenever the row maxima have moved.
  DEVICE void update_shortcut_range(const Params& p, Softmax& softmax) {
    if constexpr (SOFTCAP) {
      const float headroom = p.series.accurate_up_to - fmaxf(softmax.row_max[0], softmax.row_max[1]);
      const float lowest = fminf(softmax.row_max[0], softmax.row_max[1]);
      series_applies =
          __all_sync(ALL_LANES, headroom >= LEAST_HEADROOM && lowest >= LEAST_DEPTH - p.series.accurate_up_to);
      if (series_applies) {
        UNROLL
        for (float& bound : softmax.bound) bound = fminf(bound, fast_exp2(headroom));
      }
    }
  }

  // Up to which sums the polynomial's weights are right.
  DEVICE float valid_sums(const Params& p, const Softmax& softmax) const {
    return fminf(fast_exp2(p.series.accurate_up_to - fmaxf(softmax.row_max[0], softmax.row_max[1])),
                 Softmax::FLOAT32_LIMIT);
  }

  DEVICE bool allows_shortcut(const Softmax& softmax, int tile) const {
    return softmax.method == Softmax::LAZY && (SOFTCAP ? series_applies : diagonal - tile * KEYS >= KEYS - 1);
  }

  DEVICE void take_shortcut(Scores& s, const Params& p, Softmax& softmax, int tile) const {
    if constexpr (ALIBI) {
      const float step = slope * p.scale_log2;
      const float distance = diagonal - tile * KEYS + upper_row() - 2 * (int)(thread_here() % 4);
      const float base[2] = {fmaf(distance, step, -softmax.row_max[0]), fmaf(distance + 8, step, -softmax.row_max[1])};
      softmax.weigh(s, [&](int i) { return fmaf(s[i], p.scale_log2, fmaf(step, -column_of(i), base[half_of(i)])); });
    } else {
      softmax.weigh(s, [&](int i) {
        const float square = s[i] * s[i];
        const float factor = fmaf(fmaf(square, p.series.quintic, p.series.cubic), square, p.series.linear);
        return fmaf(s[i], factor, -softmax.row_max[half_of(i)]);
      });
    }
  }

  DEVICE void remove_offset(Softmax& softmax) const {
    UNROLL
    for (int r = 0; r < 2; ++r) softmax.row_max[r] = fmaf(-INTEGER_OFFSET, scale.of_row[r], softmax.row_max[r]);
  }

  // Applies dropout. The epilogue scales what is kept.
  DEVICE void to_weights(Scores& s, const Params& p, int tile) const {
    each_draw<KEYS / 2>(row_words, keys.from(tile * KEYS), p.modifiers.drop_below,
                        [&](int i, bool kept) { s[i] = kept ? s[i] : 0.f; });
  }
};
