// A linear layer on a few tokens, where only reading the weights takes time. Needs nothing past sm80 but for FP8.
//
// A block has 16 * ROW_TILES rows, and its WARPS warps take turns along the depth. Each thread reads its weights
// straight into the registers of `mma.sp`, as one run of 16 columns. That permutes the groups of four within a step of
// 64, so the metadata and the tokens are permuted alike. With FP8, the weights are widened and the tokens stay whole.
#include "common/fp8.cuh"
#include "common/sm80.cuh"

struct Params {
  const char *values, *meta;  // FP8 values are rows of `value_pitch` bytes
  const u16 *x, *bias;
  const float* scales;
  u16* out;
  i64 x_pitch;
  int value_pitch, rows, tokens;
  int depth;  // a multiple of 8
};
#include "generated/params.cuh"

constexpr int STEP = 64;
constexpr int AT_ONCE = 2;  // steps, which the packed form has in pairs
constexpr int SUMS = ROW_TILES * TOKEN_TILES * 4;
static_assert(SHARED_BYTES == WARPS * SUMS * 32 * 4);

template <int Selector>
DEVICE void sparse_warp_product(float* d, const u32 (&a)[4], const u32 (&b)[4], u32 meta) {
  asm volatile("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." ELEMENT "." ELEMENT
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9,%10,%11}, {%0,%1,%2,%3}, %12, %13;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(meta),
                 "n"(Selector));
}

// A thread's share of 16 rows of one step: lane t of a quad has columns 16t onwards, of two rows.
struct Weights {
  uint4 values[2];
  uint4 meta;  // the whole quad's

  DEVICE void load(const Params& p, int first_row, int step) {
    const u32 lane = lane_index();
    const i64 panel = (i64)(first_row / 128) * (2 * ceil_div(p.depth, 2 * STEP)) + step;
    meta = __ldcs((const uint4*)(p.meta + panel * 1024) + first_row % 128 / 2 + lane / 4);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane / 4;
      if constexpr (FP8) {
        const int at = 32 * step + 8 * (lane % 4);
        uint2 codes = {};
        if (row < p.rows && at < p.value_pitch) codes = __ldg((const uint2*)(p.values + (i64)row * p.value_pitch + at));
        values[half] = {codes.x, codes.y, 0, 0};
      } else {
        values[half] = __ldcs((const uint4*)(p.values + panel * 8192) + row % 128 * 4 + (lane % 4 ^ row / 2 % 4));
      }
    }
  }

  // The tokens' pairs are in the order of `load_tokens`.
  DEVICE void multiply(float (&sums)[TOKEN_TILES][4], const u32 (&tokens)[TOKEN_TILES][2][4]) const {
    auto nibbles = [](u32 word) { return word >> lane_index() % 4 * 4 & 0x000f000f; };
    const u32 positions = nibbles(meta.x) | nibbles(meta.y) << 4 | nibbles(meta.z) << 8 | nibbles(meta.w) << 12;
    const uint4 upper = FP8 ? widen(values[0].x, values[0].y, 1) : values[0];
    const uint4 lower = FP8 ? widen(values[1].x, values[1].y, 1) : values[1];
    UNROLL
    for (int tile = 0; tile < TOKEN_TILES; ++tile) {
      sparse_warp_product<0>(sums[tile], {upper.x, lower.x, upper.y, lower.y}, tokens[tile][0], positions);
      sparse_warp_product<1>(sums[tile], {upper.z, lower.z, upper.w, lower.w}, tokens[tile][1], positions);
    }
  }
};

// Product j of a step sums over groups 2j and 2j + 1 of each run of 16 columns. Lane t of a quad needs one half of
// each, from runs t / 2 and t / 2 + 2.
DEVICE void load_tokens(u32 (&to)[TOKEN_TILES][2][4], const Params& p, int step) {
  const u32 lane = lane_index();
  UNROLL
  for (int tile = 0; tile < TOKEN_TILES; ++tile) {
    const int token = 8 * tile + lane / 4;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int product = i % 2;
      const int later = i / 2;
      const int column = step * STEP + 16 * (lane % 4 / 2 + 2 * later) + 8 * product;
      uint4 eight = {};
      if (token < p.tokens && column < p.depth) eight = __ldg((const uint4*)(p.x + token * p.x_pitch + column));
      to[tile][product][later] = lane % 2 ? eight.y : eight.x;
      to[tile][product][later + 2] = lane % 2 ? eight.w : eight.z;
    }
  }
}

DEVICE void write(const Params& p, const float* all_sums, int first_row) {
  for (int i = threadIdx.x; i < SUMS * 32; i += 32 * WARPS) {
    // Neighbouring threads take neighbouring rows of one token.
    const int own_row = i % (16 * ROW_TILES);
    const int token = i / (16 * ROW_TILES);
    const int row = first_row + own_row;
    if (token >= p.tokens || row >= p.rows) continue;
    const int element = (own_row / 16 * TOKEN_TILES + token / 8) * 4 + own_row / 8 % 2 * 2 + token % 2;
    float sum = 0;
    UNROLL
    for (int warp = 0; warp < WARPS; ++warp)
      sum += all_sums[(warp * SUMS + element) * 32 + own_row % 8 * 4 + token % 8 / 2];
    if constexpr (FP8) sum *= p.scales[row];
    if (p.bias) sum += unpack(p.bias[row]).x;
    p.out[(i64)token * p.rows + row] = pack(sum, 0);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) fusedops_sparse24_narrow(const Params p) {
  extern __shared__ __align__(16) char memory[];
  const int warp = threadIdx.x / 32;
  const int first_row = blockIdx.x * 16 * ROW_TILES;
  await_previous_kernel();
  admit_next_kernel();

  float sums[ROW_TILES][TOKEN_TILES][4] = {};
  NO_UNROLL
  for (int step = AT_ONCE * warp; step * STEP < p.depth; step += AT_ONCE * WARPS) {
    Weights weights[AT_ONCE][ROW_TILES];
    UNROLL
    for (int i = 0; i < AT_ONCE * ROW_TILES; ++i) {
      weights[i / ROW_TILES][i % ROW_TILES].load(p, first_row + i % ROW_TILES * 16, step + i / ROW_TILES);
    }
    u32 tokens[AT_ONCE][TOKEN_TILES][2][4];
    UNROLL
    for (int i = 0; i < AT_ONCE; ++i) load_tokens(tokens[i], p, step + i);
    UNROLL
    for (int i = 0; i < AT_ONCE * ROW_TILES; ++i) {
      weights[i / ROW_TILES][i % ROW_TILES].multiply(sums[i % ROW_TILES], tokens[i / ROW_TILES]);
    }
  }

  float* all_sums = (float*)memory;
  UNROLL
  for (int i = 0; i < SUMS; ++i) {
    all_sums[(warp * SUMS + i) * 32 + lane_index()] = sums[i / 4 / TOKEN_TILES][i / 4 % TOKEN_TILES][i % 4];
  }
  __syncthreads();
  write(p, all_sums, first_row);
}
