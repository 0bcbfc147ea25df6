// What happens to the scores of one block of 64 rows between the first product and the softmax.
#pragma once
#include "fmha/jobs/edges.cuh"
#include "fmha/ragged/widen.cuh"
#include "fmha/softmax.cuh"

// The thread's row `r` of a block. One after the job's last stands for that last.
template <class Share>
DEVICE Row own_row(const Params& p, QueuedJob job, int block, int r) {
  return Row(p.schedule, job.target(), min(64 * block + Share::row(r), job.extent().rows - 1));
}

// What depends on the score alone: the scales of an FP8 cache, and softcap.
template <class Share>
struct Modifiers {
  static constexpr int N = Share::OWN_KEYS / 2;
  // The scales join the exponent, unless something else needs the real scores first.
  static constexpr bool SCALES_FIRST = FP8_CACHE && (SOFTCAP || ALIBI || BASE_E);
  Scale scale;
  float of_row[2];

  // With an FP8 cache, this rewrites the block's queries, which must have arrived.
  DEVICE Modifiers(const Params& p, QueuedJob job, int block, u32 queries) : scale{p.scale_log2, p.scale_log2} {
    if constexpr (FP8_CACHE) {
      const Target target = job.target();
      const int sequence = min(target.sequence, p.last_sequence);
      const float of_keys = p.k_scales.at(sequence, 0, target.kv_head);
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const Row row = own_row<Share>(p, job, block, r);
        of_row[r] = of_keys * p.q_scales.at(sequence, target.q_start + row.token, row.head);
      }
      UNROLL
      for (int r = 0; r < 2; ++r) {
        of_row[r] = narrow_query(queries, upper_row() + 8 * r, of_row[r]);
        if constexpr (!SCALES_FIRST) scale.of_row[r] = max_keeping_nan(of_row[r] * p.scale_log2, LEAST_SCALE);
      }
      fence_async();
      __syncwarp();
    }
  }

  DEVICE void to_scores(float (&s)[N], const Params& p, int, u32) const {
    if constexpr (SCALES_FIRST) {
      UNROLL
      for (int i = 0; i < N; ++i) s[i] *= of_row[half_of(i)];
    }
    if constexpr (SOFTCAP) apply_softcap(s, p.modifiers);
  }
};

// What depends on the positions: ALiBi, a bias, a score function, and the bits of a mask.
template <class Share>
struct Functions {
  static constexpr int N = Share::OWN_KEYS / 2;
  static constexpr int WORDS = ceil_div(Share::OWN_KEYS, 32);
  int block;
  bool has_rows;  // in this warp
  int first_key;
  float slopes[2], diagonals[2];
  const u32* mask_rows[2];
  const u32* bias_rows[2];
  u32 words[2][WORDS];
  u32 bias[N / 2];

  DEVICE Functions(const Params& p, QueuedJob job, int block) : block(block) {
    const Target target = job.target();
    has_rows = 64 * block + Share::first_row() < job.extent().rows;
    UNROLL
    for (int r = 0; r < 2; ++r) {
      const Row row = own_row<Share>(p, job, block, r);
      if constexpr (ALIBI) {
        slopes[r] = p.modifiers.slope(min(target.sequence, p.last_sequence), row.head);
        diagonals[r] = row.token + job.source().surplus - (TILED ? 0 : job.source().first_key);
      }
      if constexpr (TILED) {
        const Visibility& visibility = p.visibility;
        const int group = p.schedule.group.value;
        const bool by_head = visibility.rows > p.results.q_rows;
        const int index = by_head ? (row.token - target.kv_head) * group + row.head : row.token;
        mask_rows[r] = visibility.of_row(visibility.mask(row.batch, target.kv_head), index);
      }
      if constexpr (BIAS) bias_rows[r] = (const u32*)p.bias.data + p.bias.offset(row.batch, row.head, row.token) / 2;
    }
  }

  DEVICE int keys_met(const Params&, int steps, int) const { return steps * KEYS; }

  // Once the step's K has arrived. The product with it then hides the loads.
  DEVICE void fetch(const Params& p, const Shared& shared, int) {
    if constexpr (TILED) {
      first_key = load_shared_int(shared.first_key()) + Share::first_key();
      UNROLL
      for (int i = 0; i < 2 * WORDS; ++i) words[i % 2][i / 2] = load_early(mask_rows[i % 2] + first_key / 32 + i / 2);
    }
    if constexpr (BIAS) {
      const int own = first_key + 2 * (thread_here() % 4);
      UNROLL
      for (int i = 0; i < N / 2; ++i) bias[i] = 0;
      if (has_rows) {
        UNROLL
        for (int i = 0; i < N / 2; ++i) {
          const u32 key = own + column_of(2 * i);
          if (key < p.kv_rows) bias[i] = __ldg(bias_rows[i % 2] + key / 2);
        }
        // The next tile most often follows this one.
        const u32 next = min(first_key + KEYS + (int)(thread_here() % 4) * (Share::OWN_KEYS / 4), p.kv_rows - 1);
        UNROLL
        for (int r = 0; r < 2; ++r) prefetch_to_l1(bias_rows[r] + next / 2);
      }
    }
  }

  DEVICE void to_scores(float (&s)[N], const Params& p, u32 job_address, int tile) const {
    const QueuedJob job{job_address};
    const int own = (TILED ? first_key : tile * KEYS + Share::first_key()) + 2 * (thread_here() % 4);
    if constexpr (ALIBI) {
      const float distance[2] = {diagonals[0] - own, diagonals[1] - own};
      UNROLL
      for (int i = 0; i < N; ++i) {
        s[i] = fmaf(fabsf(distance[half_of(i)] - column_of(i)), slopes[half_of(i)], s[i]);
      }
    }
    if constexpr (BIAS) {
      UNROLL
      for (int i = 0; i < N; ++i) {
        const float2 pair = unpack_as<RESULT_IS_BF16>(bias[i / 2]);
        s[i] = fmaf(s[i], p.modifiers.logit_scale, i % 2 ? pair.y : pair.x);
      }
    }
    if constexpr (SCORE) {
      if (!has_rows) return;
      const Row upper = own_row<Share>(p, job, block, 0);
      const Row lower = own_row<Share>(p, job, block, 1);
      const int first = own + (TILED ? 0 : job.source().first_key);
      change_each<LONG_FUNCTION, false>(s, [&](int i, float score) {
        const Row row = half_of(i) ? lower : upper;
        return modify_score(p.captured, row.batch, row.head, row.token, min(first + column_of(i), p.kv_rows - 1),
                            score * p.modifiers.logit_scale);
      });
    }
  }

  // Selects and never adds, since a hidden score may be NaN.
  DEVICE void hide(float (&s)[N], int) const {
    if constexpr (!TILED) return;
    const int own = Share::first_key() % 32 + 2 * (thread_here() % 4);
    UNROLL
    for (int i = 0; i < N; ++i) {
      s[i] = words[half_of(i)][column_of(i) / 32] >> own >> column_of(i) % 32 & 1 ? s[i] : -INFINITY;
    }
  }
};
