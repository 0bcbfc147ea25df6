// The arguments, tiles and shared memory of `product.cu`. The host defines:
//
//   SPARSE        the left operand is packed; otherwise it is dense and column-major, and the result is masked
//   SLABS         64-row slabs for each of the two math warpgroups
//   COLUMNS       columns of a tile
//   CLUSTER       blocks that share the right operand's tile, one below the other
//   STAGES        steps of 64 in flight
//   PIECE, PIECES the result leaves in pieces of 64 x PIECE, of which a warpgroup can stage PIECES
//   RIGHT_K_MAJOR the right operand is column-major
//   TRANSPOSED    the result is written column-major
//   BIAS          a vector is added along the result's contiguous dimension
#pragma once
#include "common/cluster.cuh"
#include "common/ring.cuh"
#include "common/tile.cuh"

struct Params {
  TensorMap left, right, out;
  const char *values, *meta;
  const u16* bias;
  const uint2* masks;
  int rows, columns, steps;     // an even number of steps
  int row_tiles, column_tiles;  // of a whole cluster
  int band;                     // row tiles that are finished before the next ones start, to share L2
};
#include "generated/params.cuh"

constexpr int ROWS = 128 * SLABS, STEP = 64, MATH_WARPS = 8, THREADS = 32 * MATH_WARPS + 128;

using PackedSlab = Tile<64, STEP / 2, STEP / 2>;
using DenseSlab = Tile<STEP, 64, 64>;
using RightByColumns = Tile<COLUMNS, STEP, STEP>;
using RightByRows = Tile<STEP, COLUMNS, 64>;

constexpr int SLAB_BYTES = SPARSE ? PackedSlab::BYTES : DenseSlab::BYTES, SLAB_META_BYTES = SPARSE ? 512 : 0;
// Offsets within a stage, which starts with the right operand.
constexpr int LEFT_AT = COLUMNS * STEP * 2, META_AT = LEFT_AT + 2 * SLABS * SLAB_BYTES;
constexpr int STAGE_BYTES = META_AT + 2 * SLABS * SLAB_META_BYTES;
using Stages = Ring<STAGES, STAGE_BYTES>;

// Beside its staged pieces, a warpgroup keeps a tile's bias, or each of its warps two rows of block masks.
constexpr int PIECE_BYTES = 64 * PIECE * 2, SIDE_BYTES = (SPARSE ? 2 : 8) * COLUMNS;
constexpr int STAGING_AT = Stages::BYTES, SIDE_AT = STAGING_AT + 2 * PIECES * PIECE_BYTES;
constexpr int BARRIERS_AT = SIDE_AT + 2 * SIDE_BYTES;
static_assert(SHARED_BYTES == BARRIERS_AT + Stages::BARRIER_BYTES);
static_assert(COLUMNS % PIECE == 0 && (TRANSPOSED || PIECE == 64) && (RIGHT_K_MAJOR || COLUMNS % 64 == 0));
static_assert(SPARSE || (SLABS == 1 && !TRANSPOSED && !RIGHT_K_MAJOR));

// Calls visit(first row, first column) for each tile of this block.
template <class Visit> DEVICE void for_each_tile(const Params& p, Visit visit) {
  const u32 band_tiles = p.band * p.column_tiles;
  NO_UNROLL for (u32 tile = blockIdx.x / CLUSTER; tile < p.row_tiles * p.column_tiles; tile += gridDim.x / CLUSTER) {
    const u32 top = tile / band_tiles * p.band, within = tile % band_tiles, height = min(p.band, p.row_tiles - top);
    visit(((top + within % height) * CLUSTER + blockIdx.x % CLUSTER) * ROWS, within / height * COLUMNS);
  }
}
