// Multiplies a dense matrix by one factor where a mask keeps it and by another elsewhere.
// A factor of zero gives zero, whatever the element.
#include "sparse24/block.cuh"

struct Params {
  Matrix x, out;
  const BlockMask* masks;
  float pruned, kept;
  int flipped;
};
#include "generated/params.cuh"

// The instructions are named, because fast math would flush subnormals.
DEVICE u32 times(u32 bits, float factor) {
  float x = __uint_as_float(BFLOAT ? bits << 16 : bits);
  if constexpr (!WIDE && !BFLOAT) asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)bits));
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(x) : "f"(factor));
  if constexpr (WIDE) {
    return __float_as_uint(x);
  } else {
    u32 rounded;
    asm("cvt.rn." ELEMENT "x2.f32 %0, 0f00000000, %1;" : "=r"(rounded) : "f"(x));
    return rounded;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) fusedops_sparse24_scale(const Params p) {
  const Place at(p.x.square_columns());
  Block block;
  block.load(p.x, at, 0);
  const BlockMask mask = BlockMask::load(p.masks, p.flipped, p.x, at);
  UNROLL
  for (int r = 0; r < 8; ++r) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const Line line = block.lines[r][half];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const float factor = mask.line(r, half) >> i & 1 ? p.kept : p.pruned;
        block.lines[r][half].set(i, __float_as_uint(factor) << 1 ? times(line.get(i), factor) : 0);
      }
    }
  }
  block.store(p.out, at);
}
