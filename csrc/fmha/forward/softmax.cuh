// Online softmax over a thread's two rows, which looks for a maximum only when it has to.
//
// Weights are exp2(score * scale - reference). Any reference gives the same result as long as the
// weights stay in range, so after the first tile it is kept (`lazy`), and the tile's sums show
// afterwards whether that was right:
//   sums up to LIMIT      every weight fits 16 bits, and nothing more is done;
//   sums up to REACH      the float32 weights are still good, and `catch_up` scales them down;
//   anything else         the scores are computed again and go through `exact`.
// Underflow needs no check: the reference never exceeds the row's largest score.
#pragma once
#include "common/sm90.cuh"

struct Scale { float of_row[2]; };

struct Softmax {
  static constexpr float LIMIT = 0x1p15f, REACH = 0x1p100f;
  // Beyond this, the rounding of `reference` itself could push a fused multiply-add out of range.
  static constexpr float LARGE = 0x1p22f;

  float reference[2] = {-INFINITY, -INFINITY};
  float sum[2] = {0, 0};  // over this thread's columns only
  bool steady = false;    // in the whole warp, `lazy` may be used

  // Leaves in `factor` what earlier weights must be multiplied by.
  template <int N> DEVICE void exact(float (&s)[N], Scale scale, float (&factor)[2]) {
    float base[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float top = fmaxf(reference[r], __fmul_rn(row_max(s, r), scale.of_row[r]));
      base[r] = top == -INFINITY ? 0.f : top;
      factor[r] = fast_exp2(reference[r] - base[r]);
      reference[r] = top;
    }
    steady = __all_sync(ALL_LANES, fmaxf(fabsf(reference[0]), fabsf(reference[1])) < LARGE);
    if (!steady) {
      UNROLL for (int i = 0; i < N; ++i) s[i] = __fmul_rn(s[i], scale.of_row[half_of(i)]);
      scale = {1, 1};
    }
    float part[2];
    exponentiate(s, scale, base, part);
    UNROLL for (int r = 0; r < 2; ++r) sum[r] = sum[r] * factor[r] + part[r];
  }

  // As `exact`, for logits in base e, which is then the base of `reference` too.
  template <int N> DEVICE void natural(float (&s)[N], float (&factor)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const float top = fmaxf(reference[r], row_max(s, r)), base = top == -INFINITY ? 0.f : top;
      factor[r] = fast_exp2((reference[r] - base) * LOG2_E);
      reference[r] = top, sum[r] *= factor[r];
      UNROLL for (int i = 0; i < N; ++i)
        if (half_of(i) == r) s[i] = fast_exp2((s[i] - base) * LOG2_E), sum[r] += s[i];
    }
  }

  template <int N> DEVICE void lazy(float (&s)[N], Scale scale, float (&part)[2]) const { exponentiate(s, scale, reference, part); }
  // As `lazy`, where `exponent(i)` has the reference taken off already.
  template <int N, class Exponent> static DEVICE void weigh(float (&s)[N], float (&part)[2], Exponent exponent) {
    UNROLL for (int i = 0; i < N; ++i) {
      s[i] = fast_exp2(exponent(i));
      part[half_of(i)] = i == 0 || i == 2 ? s[i] : part[half_of(i)] + s[i];
    }
  }
  static DEVICE bool within(const float (&part)[2], float bound) { return __all_sync(ALL_LANES, part[0] + part[1] <= bound); }
  DEVICE void accept(const float (&part)[2]) { sum[0] += part[0], sum[1] += part[1]; }

  template <int N> DEVICE void catch_up(float (&s)[N], const float (&part)[2], float (&factor)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      // A part has N / 2 terms, so the largest weight stays at 1 or more.
      const float raised = reference[r] + floorf(fmaxf(__log2f(quad_max(part[r]) * (2.f / N)), 0.f));
      factor[r] = fast_exp2(reference[r] - raised);
      reference[r] = raised;
      sum[r] = (sum[r] + part[r]) * factor[r];
    }
    UNROLL for (int i = 0; i < N; ++i) s[i] *= factor[half_of(i)];
  }

 private:
  template <int N> static DEVICE float row_max(const float (&s)[N], int r) {
    float even = s[2 * r], odd = s[2 * r + 1];
    UNROLL for (int i = 4 + 2 * r; i < N; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
    return quad_max(fmaxf(even, odd));
  }

  template <int N> static DEVICE void exponentiate(float (&s)[N], Scale scale, const float (&base)[2], float (&part)[2]) {
    weigh(s, part, [&](int i) { return fmaf(s[i], scale.of_row[half_of(i)], -base[half_of(i)]); });
  }
};
