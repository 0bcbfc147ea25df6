// Online softmax over a thread's two rows, which looks for a maximum only when it has to.
//
// Weights are exp2(score * scale - row_max), where row_max is a score of the row: its weight is 1, which 16 bits
// hold exactly. The usual softmax (`exact`) keeps the running maximum there. `lazy` keeps an earlier maximum, and the
// tile's sums show afterwards whether that was good enough:
//   sums up to `bound`          nothing more is done;
//   sums up to FLOAT32_LIMIT    the float32 weights are still good, and `catch_up` divides by the largest;
//   anything else               the scores are computed again and go through `exact`.
//
// The bound is about accuracy. A weight that dominates its row must be exactly 1, or its rounding adds
// 40% to the output's error. `choose_method` tells two kinds of warp apart:
//   flat    most rows spread their weight over many keys, so only a weight far above the rest needs care;
//   sharp   no score may pass row_max. Such a warp is lazy only after a tile that would have passed.
// Underflow needs no check: row_max never exceeds the row's largest score.
#pragma once
#include "common/fragment.cuh"

// Near the least normal float.
constexpr float LEAST_SCALE = 1e-37f;

// The maximum is taken before scaling, so these are positive.
struct Scale {
  float of_row[2];
};

// Whether any row of the warp has a new row_max.
DEVICE bool any_moved(const float (&factor)[2]) { return __any_sync(ALL_LANES, factor[0] != 1 || factor[1] != 1); }

struct Softmax {
  static constexpr float FLOAT16_LIMIT = 0x1p15f;
  static constexpr float FLOAT32_LIMIT = 0x1p100f;
  // Over n keys whose scores have a deviation of 1, a row's sum is about 1.25 * sqrt(n). With a deviation of 1.3,
  // where the lazy softmax begins to lose accuracy, it is about this times sqrt(n).
  static constexpr float LEAST_FLAT_SUM = 0.8f;
  // A flat row's bound, in units of sum / sqrt(n), which is the least that the norm of its weights can be.
  static constexpr float FLAT_BOUND = 20;
  // Below the weight of a new maximum, whatever its rounding.
  static constexpr float SHARP_BOUND = 0.99f;
  // Beyond this, the rounding of `row_max` itself could push a fused multiply-add out of range.
  static constexpr float LARGE = 0x1p22f;

  float row_max[2] = {-INFINITY, -INFINITY};
  float sum[2] = {0, 0};  // over this thread's columns only
  float part[2];          // the last tile's share of it
  float bound[2];         // for `part`
  // These say what the whole warp does with the next tile. The last two await `choose_method`.
  enum Method { EXACT, EXACT_POSITIVE, LAZY, OPEN, OPEN_AFTER_QUIET_TILE };
  Method method = OPEN;

  // Leaves in `factor` what earlier weights must be multiplied by.
  template <int N>
  DEVICE void exact(float (&s)[N], Scale scale, float (&factor)[2]) {
    finish_exact(s, begin_exact(s, scale), factor);
  }

  struct Raised {
    float row_max[2];
    Scale scale;  // what the scores still need
  };
  // The first half of `exact` has all its branches.
  template <int N>
  DEVICE Raised begin_exact(float (&s)[N], Scale scale) {
    float top[2];
    if (method == EXACT_POSITIVE) {
      UNROLL
      for (int r = 0; r < 2; ++r) top[r] = own_positive_max(s, r);
    } else {
      UNROLL
      for (int r = 0; r < 2; ++r) top[r] = own_max(s, r);
    }
    UNROLL
    for (int r = 0; r < 2; ++r) top[r] = fmaxf(row_max[r], quad_max(__fmul_rn(top[r], scale.of_row[r])));
    // Under lists, many rows see their first key only after several tiles.
    auto known = [](float x) { return LISTED && x == -INFINITY ? 0.f : x; };
    if (!are_moderate({known(top[0]), known(top[1])})) {
      UNROLL
      for (int i = 0; i < N; ++i) s[i] = __fmul_rn(s[i], scale.of_row[half_of(i)]);
      scale = {1, 1};
      method = OPEN;
    }
    return {{top[0], top[1]}, scale};
  }
  template <int N>
  DEVICE void finish_exact(float (&s)[N], const Raised& raised, float (&factor)[2]) {
    float base[2];
    UNROLL
    for (int r = 0; r < 2; ++r) {
      base[r] = raised.row_max[r] == -INFINITY ? 0.f : raised.row_max[r];
      factor[r] = fast_exp2(row_max[r] - base[r]);
      row_max[r] = raised.row_max[r];
      sum[r] *= factor[r];
    }
    exponentiate(s, raised.scale, base);
    accept();
  }

  // As `exact`, for logits in base e, which is then the base of `row_max` too.
  template <int N>
  DEVICE void natural(float (&s)[N], float (&factor)[2]) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float top = fmaxf(row_max[r], quad_max(own_max(s, r)));
      const float base = top == -INFINITY ? 0.f : top;
      factor[r] = fast_exp2((row_max[r] - base) * LOG2_E);
      row_max[r] = top;
      sum[r] *= factor[r];
      UNROLL
      for (int i = 0; i < N; ++i) {
        if (half_of(i) != r) continue;
        s[i] = fast_exp2((s[i] - base) * LOG2_E);
        sum[r] += s[i];
      }
    }
  }

  template <int N>
  DEVICE void lazy(float (&s)[N], Scale scale) {
    exponentiate(s, scale, row_max);
  }
  // As `lazy`, where `exponent(i)` has row_max taken off already.
  template <int N, class Exponent>
  DEVICE void weigh(float (&s)[N], Exponent exponent) {
    UNROLL
    for (int i = 0; i < N; ++i) {
      s[i] = fast_exp2(exponent(i));
      part[half_of(i)] = i == 0 || i == 2 ? s[i] : part[half_of(i)] + s[i];
    }
  }
  DEVICE bool within_bounds() const { return __all_sync(ALL_LANES, part[0] <= bound[0] & part[1] <= bound[1]); }
  DEVICE bool within(float limit) const { return __all_sync(ALL_LANES, part[0] <= limit & part[1] <= limit); }
  DEVICE void accept() {
    sum[0] += part[0];
    sum[1] += part[1];
  }

  // Makes the largest of the lazy weights row_max, if it has passed the old one.
  template <int N>
  DEVICE void catch_up(float (&s)[N], float (&factor)[2]) {
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const float raised = row_max[r] + __log2f(fmaxf(quad_max(own_positive_max(s, r)), 1.f));
      factor[r] = fast_exp2(row_max[r] - raised);
      row_max[r] = raised;
      sum[r] = (sum[r] + part[r]) * factor[r];
    }
    method = OPEN;
    UNROLL
    for (int i = 0; i < N; ++i) s[i] *= factor[half_of(i)];
  }

  // This also frees the registers of the bounds.
  DEVICE void forget_method() {
    method = OPEN;
    bound[0] = bound[1] = 0;
  }
  DEVICE void reopen_method() { method = within(SHARP_BOUND) ? OPEN_AFTER_QUIET_TILE : OPEN; }
  DEVICE bool method_is_open() const { return method >= OPEN; }

  // `keys` counts those so far.
  DEVICE void choose_method(int keys) {
    const bool positive = __all_sync(ALL_LANES, fminf(row_max[0], row_max[1]) > 0);
    const bool moderate = are_moderate(row_max);
    bool is_lazy = moderate;
    const float inverse_root = rsqrtf(keys);
    // A thread has a quarter of each of two rows.
    const bool own_flat = (sum[0] + sum[1]) * inverse_root >= LEAST_FLAT_SUM / 2;
    const bool flat = __popc(__ballot_sync(ALL_LANES, own_flat)) >= 32 / 2;  // most lanes
    if (flat) {
      UNROLL
      for (int r = 0; r < 2; ++r) {
        bound[r] = fminf(fmaxf(quad_sum(sum[r]) * inverse_root * FLAT_BOUND, SHARP_BOUND), FLOAT16_LIMIT);
      }
    } else {
      bound[0] = bound[1] = SHARP_BOUND;
      is_lazy &= method == OPEN_AFTER_QUIET_TILE;
    }
    method = is_lazy ? LAZY : positive && moderate ? EXACT_POSITIVE : EXACT;
  }

 private:
  static DEVICE bool are_moderate(const float (&x)[2]) {
    return __all_sync(ALL_LANES, fmaxf(fabsf(x[0]), fabsf(x[1])) < LARGE);
  }

  template <int N>
  static DEVICE float own_max(const float (&s)[N], int r) {
    float even = s[2 * r];
    float odd = s[2 * r + 1];
    UNROLL
    for (int i = 4 + 2 * r; i < N; i += 4) {
      even = fmaxf(even, s[i]);
      odd = fmaxf(odd, s[i + 1]);
    }
    return fmaxf(even, odd);
  }

  // The same if it is positive, and else something negative. Floats then order as integers do, of which Hopper
  // compares three in one instruction.
  template <int N>
  static DEVICE float own_positive_max(const float (&s)[N], int r) {
    int top[2] = {};
    UNROLL
    for (int i = 0; i < N / 4; ++i) {
      const int pair = max(__float_as_int(s[4 * i + 2 * r]), __float_as_int(s[4 * i + 2 * r + 1]));
      top[i % 2] = i < 2 ? pair : max(top[i % 2], pair);
    }
    return __int_as_float(max(top[0], top[1]));
  }

  template <int N>
  DEVICE void exponentiate(float (&s)[N], Scale scale, const float (&base)[2]) {
    weigh(s, [&](int i) { return fmaf(s[i], scale.of_row[half_of(i)], -base[half_of(i)]); });
  }
};
