// Where a large bias covers a whole row, its float32 LSE has few digits left for the logarithm of the sum, and the
// weights that are rebuilt from it do not add up to 1. The correction is the base-2 logarithm of their sum.
#pragma once
#include "common/strided.cuh"
#include "fmha/backward/statistics.cuh"

// From here on, an LSE's rounding is larger than that of a 16-bit weight.
DEVICE bool lse_is_rounded(float lse) { return fabsf(lse) >= 0x1p14f && !isinf(lse); }

// A sum too small to come from rounding is right, under a merged LSE.
DEVICE float lse_correction(float sum, float lse) {
  constexpr float EPSILON = 0x1p-23f;
  const float found = __log2f(sum);
  return found > -fabsf(lse) * (EPSILON * LOG2_E) ? found : 0;
}

// A row's logits without tensor cores, rounded as in fmha/modifiers.cuh.
struct BiasedScores {
  // A bias this large swallows any score.
  static constexpr float SATURATED = 0x1p40f;

  Strided q, k;
  Strided bias;         // its data may be null
  const float* slopes;  // may be null
  int slope_stride;
  int heads_per_kv;
  int keys;
  int keys_ahead;      // query i sees keys up to i + keys_ahead
  int alibi_diagonal;  // and has a distance of zero from key i + alibi_diagonal
  float logit_scale;
  float tanh_scale;  // 0 without softcap

  // That of one lane of a quad.
  DEVICE float part_of_sum(int batch, int head, int row, int head_dim, float lse) const {
    const u16* biases = bias.at(batch, row, head);
    float sum = 0;
    NO_UNROLL
    for (int key = threadIdx.x % 4; key < min(keys, row + keys_ahead + 1); key += 4) {
      const float term = unpack(biases[key]).x;
      if (term == -INFINITY) continue;
      const float scored = fabsf(lse) < SATURATED ? score(batch, head, row, key, head_dim) : 0;
      sum += __expf(fmaf(scored, logit_scale, term) - lse);
    }
    return sum;
  }

 private:
  DEVICE float score(int batch, int head, int row, int key, int head_dim) const {
    const int4* query_chunks = (const int4*)q.at(batch, row, head);
    const int4* key_chunks = (const int4*)k.at(batch, key, head / heads_per_kv);
    float s = 0;
    NO_UNROLL
    for (int c = 0; c < head_dim / 8; ++c) s += dot(__ldg(query_chunks + c), __ldg(key_chunks + c));
    if (tanh_scale) asm("tanh.approx.f32 %0, %1;" : "=f"(s) : "f"(s * tanh_scale));  // as `apply_softcap`
    if (slopes) {
      const float slope = -slopes[(i64)batch * slope_stride + head] / logit_scale;
      s = fmaf(fabsf(row + alibi_diagonal - key), slope, s);
    }
    return s;
  }
};
