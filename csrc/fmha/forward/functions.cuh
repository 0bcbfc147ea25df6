// A tile mask, the bits of lists and a score function, as one block of 64 queries meets them.
#pragma once
#include "fmha/forward/config.cuh"
#include "fmha/products.cuh"

struct Functions {
  int block;
  bool is_masked;
  u32 words[LISTED ? 2 : STEP_TILES];
  int first_keys[STEP_TILES];
  u32 listed_rows[2];

  DEVICE Functions(const Params& p, u32 job, int block) : block(block) {
    if constexpr (LISTED) {
      const Target target = read_word<Target>(job + TARGET_OFFSET);
      UNROLL
      for (int r = 0; r < 2; ++r) {
        const int query = min(target.row + 64 * block + upper_row() + 8 * r, p.schedule.q_rows - 1);
        listed_rows[r] = p.listed.row(target.batch, query, target.kv_head) + thread_here() % GROUP_WORDS;
      }
    }
  }

  // How many keys a row has met after so many steps, if its list is spread evenly.
  DEVICE int keys_met(const Params& p, int steps, int all_steps) const {
    if constexpr (!LISTED) return steps * KEYS;
    return max((int)(steps * fminf(KEYS, __fdividef(p.listed.most_keys, all_steps))), 64);
  }

  // Once the step's K has arrived. The product with it then hides the loads.
  DEVICE void fetch(const Params& p, const Shared& shared, u32 tile) {
    if constexpr (LISTED) {
      UNROLL
      for (int r = 0; r < 2; ++r)
        words[r] = load_early(p.listed.data + (listed_rows[r] + tile * KEYS / GROUP_KEYS * GROUP_WORDS));
    }
    if constexpr (TILED) {
      const StepCells own = read_word<StepCells>(shared.step_cells(block));
      is_masked = __any_sync(ALL_LANES, own.cells[0] != FULL | own.cells[STEP_TILES - 1] != FULL);
      UNROLL
      for (int n = 0; n < STEP_TILES; ++n) {
        if (is_masked) words[n] = p.mask.own_word(own.cells[n]);
        first_keys[n] = own.tiles[n] * MASK_TILE;
      }
    }
  }

  DEVICE void to_scores(Scores& s, const Params& p, u32 job, int tile) const {
    if constexpr (SCORE) {
      const Target target = read_word<Target>(job + TARGET_OFFSET);
      const int query = target.row + 64 * block + upper_row();
      const int own = 2 * (thread_here() % 4);
      const int first_key = TILED ? first_keys[0] : tile * KEYS;
      const int later_key = TILED ? first_keys[STEP_TILES - 1] : first_key + MASK_TILE;
      static_assert(!SCORE || KEYS <= 2 * MASK_TILE);
      change_each<LONG_FUNCTION, false>(s, [&](int i, float score) {
        const int key = own + (i < 32 ? first_key : later_key) + column_of(i % 32);
        return modify_score(p.captured, target.batch, target.head, query + 8 * half_of(i), key,
                            score * p.modifiers.logit_scale);
      });
    }
  }

  template <int N>
  DEVICE void hide(float (&s)[N], u32 tile) const {
    if constexpr (LISTED) {
      const u32 first_bit = tile * KEYS % GROUP_KEYS / GROUP_WORDS;
      UNROLL
      for (int i = 0; i < N; ++i) s[i] = words[half_of(i)] >> first_bit >> (i / 4 * 2 + i % 2) & 1 ? s[i] : -INFINITY;
    }
    if constexpr (TILED && N == 32 * STEP_TILES) {
      if (is_masked) hide_by_bits(s, words);
    }
  }
};
