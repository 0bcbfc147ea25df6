// Quantises one of q, k and v to 8 bits. A block takes 128 rows of one head, and a warp 16 of them.
//
// The host defines (see hopper/quantize.py):
//
//   DIM          the head size
//   BLOCKS       how many a multiprocessor must hold
//   STEP         FIND_CENTRE, from a sample of the rows; FIND_LARGEST, for a scale by head; or to write codes with a scale
//                BY_ROW, BY_TILE or BY_HEAD
//   INTEGER      INT8, or else FP8
//   ROTATED      the rows are first multiplied by a Hadamard matrix with scrambled signs
//   CENTRED      and then the centre is taken off
//   TRANSPOSED   each channel's codes lie together
//
// A lane holds 8 neighbouring channels of every 32, of two neighbouring rows.
#include "common/sm80.cuh"
#include "common/strided.cuh"
#include "common/element.cuh"
#include "common/warp_product.cuh"
#include "generated/quantize_steps.cuh"

struct Params {
  Strided x;
  char* codes;
  i64 code_strides[3];  // of the batch, the rows or channels, and the heads
  float* scales;        // contiguous [batch, rows or tiles or 1, heads]
  float* centres;       // [batch, heads, DIM]
  int* largest;         // [batch, heads], the bits of a float; zeroed
  int rows, heads, tiles;
  int ahead;  // each block brings to L2 the rows of the one this much later
};
#include "generated/params.cuh"

constexpr int WARPS = 8;
constexpr int TILE_ROWS = 16 * WARPS;
constexpr int CHUNKS = DIM / 32;
constexpr int OWN = 8 * CHUNKS;
constexpr float LARGEST_CODE = INTEGER ? 127 : 448;
constexpr float TINY = 1e-12f;
constexpr float NORM = !ROTATED ? 1 : DIM == 64 ? 0.125f : DIM == 128 ? 0.08838834764831845f : 0.0625f;
static_assert(DIM == 64 || DIM == 128 || DIM == 256);

using Values = float[2][OWN];

struct Place {
  int batch, head, tile;

  // The second pass over a tensor starts with what the first has left in L2.
  DEVICE Place(const Params& p, u32 block) {
    const u32 index = STEP == BY_HEAD ? gridDim.x - 1 - block : block;
    head = index % p.heads;
    tile = index / p.heads % p.tiles;
    batch = index / p.heads / p.tiles;
  }
  DEVICE int row(int r) const { return tile * TILE_ROWS + threadIdx.x / 4 * 2 + r; }
  DEVICE i64 of_all_heads(const Params& p) const { return (i64)batch * p.heads + head; }
};

DEVICE int channel(int i) { return i / 8 * 32 + threadIdx.x % 4 * 8 + i % 8; }

DEVICE void prefetch(const Params& p) {
  if (!p.ahead || blockIdx.x + p.ahead >= gridDim.x) return;
  const Place place(p, blockIdx.x + p.ahead);
  const u16* row = p.x.at(place.batch, min(place.row(threadIdx.x % 2), p.rows - 1), place.head);
  UNROLL
  for (int line = 0; line < DIM / 64; line += 2)
    prefetch_line(row + min(line + threadIdx.x / 2 % 2, DIM / 64 - 1) * 64);
}

// For word `word` of a lane's row, the signs of lane t of a quad lie at bits 15 - t and 31 - t. See `rotation` in
// formats.py.
__host__ __device__ constexpr u32 signs_of(int word) {
  u32 signs = 0;
  for (u32 n = 0; n < 8; ++n) {
    const u32 i = word / 4 * 32 + n / 2 * 8 + word % 4 * 2 + n % 2;
    signs |= (i * i * i * 0x9e3779b1 >> 16 & 1) << (15 + n % 2 * 16 - n / 2);
  }
  return signs;
}

// Tensor cores transform over the quad's lanes and the two lowest bits of the channel, and each lane does the rest.
DEVICE void rotate(Values& x, const u32 (&words)[2][OWN / 2]) {
  const u32 t = threadIdx.x % 4;
  const u32 column = lane_index() / 4;
  u32 hadamard[2][2];
  UNROLL
  for (u32 m = 0; m < 2; ++m) {
    auto entry = [&](u32 slot) {
      return (__popc(t & column / 2) + __popc(slot & (column % 2 + 2 * m))) % 2 ? -1.f : 1.f;
    };
    hadamard[m][0] = pack(entry(0), entry(1));
    hadamard[m][1] = pack(entry(2), entry(3));
  }
  UNROLL
  for (int four = 0; four < OWN / 4; ++four) {
    u32 a[4];
    UNROLL
    for (int n = 0; n < 4; ++n) a[n] = words[n % 2][2 * four + n / 2] ^ (signs_of(2 * four + n / 2) << t & 0x80008000);
    UNROLL
    for (int m = 0; m < 2; ++m) {
      float d[4] = {};
      warp_product(d, a, hadamard[m]);
      UNROLL
      for (int n = 0; n < 4; ++n) x[n / 2][4 * four + 2 * m + n % 2] = d[n];
    }
  }
  UNROLL
  for (int bit = 4; bit < OWN; bit *= 2) {
    UNROLL
    for (int i = 0; i < 2 * OWN; ++i) {
      if (i & bit) continue;
      float* row = x[i / OWN];
      const float low = row[i % OWN];
      const float high = row[i % OWN + bit];
      row[i % OWN] = low + high;
      row[i % OWN + bit] = low - high;
    }
  }
}

// Rows past the end are zeros.
DEVICE void read(Values& x, const Params& p, const Place& place) {
  u32 words[2][OWN / 2] = {};
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const int row = STEP == FIND_CENTRE ? (i64)place.row(r) * p.rows / TILE_ROWS : place.row(r);
    const uint4* from = (const uint4*)p.x.at(place.batch, row, place.head) + threadIdx.x % 4;
    UNROLL
    for (int c = 0; c < CHUNKS; ++c) {
      if (row < p.rows) (uint4&)words[r][4 * c] = __ldg(from + 4 * c);
    }
  }
  prefetch(p);
  if constexpr (ROTATED) {
    rotate(x, words);
  } else {
    UNROLL
    for (int i = 0; i < 2 * OWN; ++i) {
      const float2 pair = unpack(words[i / OWN][i % OWN / 2]);
      x[i / OWN][i % OWN] = i % 2 ? pair.y : pair.x;
    }
  }
}

DEVICE void normalise(Values& x, const Params& p, const Place& place) {
  const float* centres = p.centres + place.of_all_heads(p) * DIM;
  UNROLL
  for (int i = 0; i < OWN; i += 4) {
    float centre[4] = {};
    if constexpr (CENTRED) (float4&)centre = *(const float4*)(centres + channel(i));
    UNROLL
    for (int n = 0; n < 8; ++n) {
      float& own = x[n / 4][i + n % 4];
      own = !CENTRED ? own * NORM : place.row(n / 4) < p.rows ? fmaf(own, NORM, -centre[n % 4]) : 0.f;
    }
  }
}

DEVICE void find_centre(const Values& x, const Params& p, const Place& place) {
  __shared__ float sums[WARPS][DIM];
  UNROLL
  for (int i = 0; i < OWN; ++i) {
    float sum = x[0][i] + x[1][i];
    UNROLL
    for (int lanes = 4; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
    if (lane_index() < 4) sums[threadIdx.x / 32][channel(i)] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= DIM) return;
  float sum = 0;
  UNROLL
  for (int warp = 0; warp < WARPS; ++warp) sum += sums[warp][threadIdx.x];
  p.centres[place.of_all_heads(p) * DIM + threadIdx.x] = sum * (NORM / TILE_ROWS);
}

// As the bits of a float, which order as integers do. FP8 has a code for NaN, so a scale that several rows share
// overlooks what is not finite. INT8 has none, so there the scale becomes NaN or infinite.
DEVICE int largest_in_row(const float (&row)[OWN]) {
  float largest = 0;
  UNROLL
  for (float x : row)
    largest = max_keeping_nan(largest, INTEGER || STEP == BY_ROW || fabsf(x) < INFINITY ? fabsf(x) : 0.f);
  int bits = __float_as_int(largest) & 0x7fffffff;
  bits = max(bits, __shfl_xor_sync(ALL_LANES, bits, 1));
  return max(bits, __shfl_xor_sync(ALL_LANES, bits, 2));
}

DEVICE int largest_in_tile(const Values& x) {
  __shared__ int of_warps[WARPS];
  const int own = __reduce_max_sync(ALL_LANES, max(largest_in_row(x[0]), largest_in_row(x[1])));
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  return __reduce_max_sync(ALL_LANES, of_warps[threadIdx.x % WARPS]);
}

// The result is in the two lowest bytes.
DEVICE u32 encode(float low, float high, float inverse) {
  if constexpr (INTEGER) {
    constexpr float ROUNDER = 0x1.8p23f;
    return __byte_perm(__float_as_uint(fmaf(low, inverse, ROUNDER)), __float_as_uint(fmaf(high, inverse, ROUNDER)),
                       0x40);
  }
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(codes) : "f"(low * inverse), "f"(high * inverse));
  return codes;
}

// A tensor with scales by tile is padded to whole tiles.
DEVICE void write_rows(const Values& x, const Params& p, const Place& place, const float (&inverse)[2]) {
  UNROLL
  for (int r = 0; r < 2; ++r) {
    char* to =
        p.codes + place.batch * p.code_strides[0] + place.row(r) * p.code_strides[1] + place.head * p.code_strides[2];
    auto four = [&](int i) {
      return __byte_perm(encode(x[r][i], x[r][i + 1], inverse[r]), encode(x[r][i + 2], x[r][i + 3], inverse[r]),
                         0x5410);
    };
    if (STEP != BY_TILE && place.row(r) >= p.rows) return;
    UNROLL
    for (int i = 0; i < OWN; i += 8) *(uint2*)(to + channel(i)) = {four(i), four(i + 4)};
  }
}

DEVICE void write_channels(const Values& x, const Params& p, const Place& place, float inverse) {
  __shared__ uint4 staged[DIM][WARPS];
  UNROLL
  for (int i = 0; i < OWN; ++i) {
    ((u16*)&staged[channel(i)][(threadIdx.x / 32) ^ (channel(i) / 8 % WARPS)])[lane_index() / 4] =
        encode(x[0][i], x[1][i], inverse);
  }
  __syncthreads();
  char* to = p.codes + place.batch * p.code_strides[0] + place.head * p.code_strides[2] + place.tile * TILE_ROWS;
  UNROLL
  for (int first = 0; first < DIM; first += 32) {
    const int own = first + threadIdx.x / WARPS;
    const int chunk = threadIdx.x % WARPS;
    ((uint4*)(to + own * p.code_strides[1]))[chunk] = staged[own][chunk ^ (own / 8 % WARPS)];
  }
}

DEVICE void write_codes(const Values& x, const Params& p, const Place& place) {
  int largest[2];
  if constexpr (STEP == BY_ROW) {
    largest[0] = largest_in_row(x[0]);
    largest[1] = largest_in_row(x[1]);
  } else {
    largest[0] = largest[1] = STEP == BY_TILE ? largest_in_tile(x) : p.largest[place.of_all_heads(p)];
  }
  float inverse[2];
  UNROLL
  for (int r = 0; r < 2; ++r) {
    const float scale = __fdiv_rn(max_keeping_nan(__int_as_float(largest[r]), TINY), LARGEST_CODE);
    inverse[r] = __fdiv_rn(1, scale);
    if constexpr (STEP == BY_ROW) {
      if (place.row(r) < p.rows && threadIdx.x % 4 == 0) {
        p.scales[((i64)place.batch * p.rows + place.row(r)) * p.heads + place.head] = scale;
      }
    } else if (r == 0 && threadIdx.x == 0) {
      p.scales[STEP == BY_TILE ? ((i64)place.batch * p.tiles + place.tile) * p.heads + place.head
                               : place.of_all_heads(p)] = scale;
    }
  }
  if constexpr (TRANSPOSED) {
    write_channels(x, p, place, inverse[0]);
  } else {
    write_rows(x, p, place, inverse);
  }
}

// The launches for q, k and v overlap. Each ends only after the one before it, and waits sooner if it needs a result.
extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS)
    fusedops_fmha_quantize(const __grid_constant__ Params p) {
  admit_next_kernel();
  const Place place(p, blockIdx.x);
  Values x;
  read(x, p, place);
  if (CENTRED || STEP == BY_HEAD || blockIdx.x == gridDim.x - 1) await_previous_kernel();
  if constexpr (STEP == FIND_CENTRE) {
    find_centre(x, p, place);
  } else {
    normalise(x, p, place);
    if constexpr (STEP == FIND_LARGEST) {
      const int largest = largest_in_tile(x);
      if (threadIdx.x == 0) atomicMax(p.largest + place.of_all_heads(p), largest);
    } else {
      write_codes(x, p, place);
    }
  }
}
