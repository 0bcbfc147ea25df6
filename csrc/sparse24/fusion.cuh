// What the products of a fused MLP do to their sums. The result's rows are hidden units, and its columns tokens.
//
// The values before the activation are kept for the backward pass as the registers hold them: 512 bytes for each strip
// of 16 rows and 16 columns, 16 for each lane. They so need no shared memory in either direction.
#pragma once
#include "common/element.cuh"
#include "sparse24/activation.cuh"
#include "sparse24/product_config.cuh"

constexpr bool READS_KEPT = FUSION == DIFFERENTIATE;
constexpr bool READS_UP = GATED && FUSION != KEEP;
constexpr int RESULTS = FUSION == KEEP || FUSION == PARTIAL ? 0 : FUSION == DIFFERENTIATE && GATED ? 2 : 1;
constexpr int SLAB_STRIPS = COLUMNS / 16;

// Where a thread's share of a tile's strips lies. Strips are numbered slab by slab.
struct StripPlaces {
  i64 first;
  int slab_pitch;
  int rows, columns;  // that exist, from the warp's first

  DEVICE StripPlaces(const Params& p, int row, int column)
      : slab_pitch(4 * ceil_div(p.columns, 16) * 32), rows(p.rows - row), columns(p.columns - column) {
    first = ((i64)(row / 16) * ceil_div(p.columns, 16) + column / 16) * 32 + thread_here() % 32;
  }

  DEVICE bool exists(int strip) const { return strip / SLAB_STRIPS * 64 < rows && strip % SLAB_STRIPS * 16 < columns; }
  template <class Pointer>
  DEVICE Pointer in(Pointer strips, int strip) const {
    return strips + (first + strip / SLAB_STRIPS * slab_pitch) + strip % SLAB_STRIPS * 32;
  }

  // Brings the warp's strips into L2, a lane for each.
  DEVICE void prefetch(const uint4* strips) const {
    static_assert(SLABS * SLAB_STRIPS <= 32);
    const int lane = thread_here() % 32;
    if (lane >= SLABS * SLAB_STRIPS || !exists(lane)) return;
    UNROLL
    for (int line = 0; line < 4; ++line) prefetch_line(in(strips, lane) - lane + 8 * line);
  }
};

// A thread's share of one strip's inputs. Result 0 is the only one, or the gradient of the kept sums; 1 is that of
// `up`.
struct Strip {
  uint4 kept = {}, up = {};

  // A wait for one load is a wait for all that are in flight, so they go in batches: as many strips as there are
  // registers for. The last result, 0, frees those of the sums as it goes.
  static constexpr int batch_from(int strip, int result) {
    const int registers = (GATED ? 204 : 196) - SLABS * COLUMNS / 2 + (result == 0 ? 4 * strip : 0);
    return larger(registers / larger(4 * READS_KEPT + 4 * (READS_UP && result == 0), 1), 1);
  }

  DEVICE void load(const Params& p, const StripPlaces& places, int strip, int result) {
    if (!places.exists(strip)) return;
    if constexpr (READS_KEPT) kept = __ldcg(places.in(p.kept, strip));
    if (READS_UP && result == 0) up = __ldcs(places.in(p.kept_up, strip));
  }

  // `sums` become those of the result.
  DEVICE void apply(const Params& p, const StripPlaces& places, int strip, int result, float (&sums)[8]) const {
    if constexpr (FUSION == KEEP || FUSION == ACTIVATE) {
      u32 words[4];
      pack(words, sums);
      if (places.exists(strip) && p.kept)
        __stcs(places.in(p.kept, strip), uint4{words[0], words[1], words[2], words[3]});
    }
    UNROLL
    for (int i = 0; i < 8; ++i) {
      if constexpr (FUSION == ACTIVATE) sums[i] = Activation(sums[i]).value;
      if constexpr (FUSION == DIFFERENTIATE) {
        const Activation activation(element(kept, i));
        sums[i] *= result == 0 ? activation.derivative : activation.value;
      }
      if (READS_UP && result == 0) sums[i] *= element(up, i);
    }
  }

 private:
  static DEVICE float element(uint4 words, int i) {
    const float2 pair = unpack(i < 2 ? words.x : i < 4 ? words.y : i < 6 ? words.z : words.w);
    return i % 2 ? pair.y : pair.x;
  }
};
