// The arguments, tiles and shared memory of `product.cu`. The host defines:
//
//   SPARSE        the left operand is packed; otherwise it is dense and column-major, and the result is masked
//   SLABS         64-row slabs for each of the two math warpgroups
//   COLUMNS       columns of a tile
//   CLUSTER       blocks that share the right operand's tile, one below the other
//   STAGES        steps of 64 in flight
//   BOX_COLUMNS   the result leaves in boxes of 64 rows and this many columns
//   BOXES         how many of them a warpgroup can stage
//   RIGHT_K_MAJOR the right operand is column-major
//   TRANSPOSED    the result is written column-major
//   BIAS          a vector is added along the result's contiguous dimension
//   FP8           both operands are e4m3, with a scale for each row and column. A step then covers 128 of the depth
//                 in the same bytes, and the left values come as plain rows
//   FUSION        for a transposed result (see fusion.cuh): PLAIN; KEEP the sums, and write no result; ACTIVATE them
//                 too; or DIFFERENTIATE, which multiplies them by the activation's derivative.
//                 With PARTIAL, one tile holds all the columns, and the tiles across are parts of the depth instead:
//                 each writes its float32 sums, for add_parts.cu
//   GATED         the activation is multiplied by a second layer's kept sums, whose gradient is a second result
//
//   barrier        arrivals                                                   who waits
//   stages.full    1: the loader, and the bytes of all the cluster's copies   math warps
//   stages.empty   MATH_WARPS of each block of the cluster                    the loader
//   next.full      1: the first block's claimer                               the loader and the math warps
//   next.empty     those of each block of the cluster                         the claimer
//   named 1 + g    group g                                                    group g, around its staged boxes
#pragma once
#include "common/cluster.cuh"
#include "common/ring.cuh"
#include "common/tile.cuh"
#include "generated/fusions.cuh"

struct Params {
  TensorMap left, right, out, second_out;
  const char *values, *meta;
  const u16* bias;
  const uint2* masks;
  const float *row_scales, *column_scales;  // either may be null
  uint4* kept;                              // may be null for ACTIVATE
  const uint4* kept_up;
  u32* counter;                 // zero between launches; null deals the tiles round-robin
  float* parts;                 // [part, column, row]
  int all_steps;                // that the packed form has
  int rows, columns, steps;     // an even number of steps for each tile
  int row_tiles, column_tiles;  // of a whole cluster
  int band;                     // row tiles that are finished before the next ones start, to share L2
};
#include "generated/params.cuh"

constexpr int ROWS = 128 * SLABS;
constexpr int STEP = 64;
constexpr int MATH_WARPS = 8;
constexpr int THREADS = 32 * MATH_WARPS + 128;

using PackedSlab = Tile<64, STEP / 2, STEP / 2>;
using DenseSlab = Tile<STEP, 64, 64>;
using RightByColumns = Tile<COLUMNS, STEP, STEP>;
using RightByRows = Tile<STEP, COLUMNS, 64>;

constexpr int SLAB_BYTES = SPARSE ? PackedSlab::BYTES : DenseSlab::BYTES;
constexpr int SLAB_META_BYTES = SPARSE ? (1 + FP8) * 64 * STEP / 8 : 0;
// Offsets within a stage, which starts with the right operand.
constexpr int LEFT_AT = COLUMNS * STEP * 2;
constexpr int META_AT = LEFT_AT + 2 * SLABS * SLAB_BYTES;
constexpr int STAGE_BYTES = META_AT + 2 * SLABS * SLAB_META_BYTES;
using Stages = Ring<STAGES, STAGE_BYTES>;
using NextTile = Ring<1, 16>;

// Beside its staged boxes, a warpgroup keeps a tile's bias and column scales, or each of its warps two rows of
// block masks.
constexpr int BOX_BYTES = 64 * BOX_COLUMNS * 2;
constexpr int SIDE_BYTES = (FP8 ? 6 : SPARSE ? 2 : 8) * COLUMNS;
constexpr int STAGING_AT = Stages::BYTES;
constexpr int SIDE_AT = STAGING_AT + 2 * BOXES * BOX_BYTES;
constexpr int BARRIERS_AT = SIDE_AT + 2 * SIDE_BYTES;
constexpr int NEXT_TILE_AT = BARRIERS_AT + Stages::BARRIER_BYTES;
static_assert(SHARED_BYTES == NEXT_TILE_AT + NextTile::BYTES + NextTile::BARRIER_BYTES);
static_assert(!FP8 || (SPARSE && RIGHT_K_MAJOR && (FUSION == PLAIN || FUSION == PARTIAL)));
static_assert(FUSION == PLAIN || TRANSPOSED);
static_assert(COLUMNS % BOX_COLUMNS == 0 && (TRANSPOSED || BOX_COLUMNS == 64) && (RIGHT_K_MAJOR || COLUMNS % 64 == 0));
static_assert(SPARSE || (SLABS == 1 && !TRANSPOSED && !RIGHT_K_MAJOR));
