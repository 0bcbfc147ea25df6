// Each `asm` statement of the kernels becomes `ptx<"its text">(its operands)`.
#pragma once
#include <tuple>

#include "copies.h"

template <size_t N> struct Text {
  char letters[N];
  constexpr Text(const char (&from)[N]) { for (size_t i = 0; i < N; ++i) letters[i] = from[i]; }
  constexpr bool has(const char* part) const { return __builtin_strstr(letters, part); }
};

template <Text T, class... Operands> void ptx(Operands&&... operands) {
  using namespace emulator;
  auto all = std::tie(operands...);
#define ON(part) else if constexpr (T.has(part))
#define O(i) std::get<i>(all)
  if constexpr (T.has("barrier.cluster") || T.has("mapa")) require(false, "the emulator has no clusters");
  else if constexpr (sizeof(T) == 1 || T.has("fence") || T.has("prefetch") || T.has("griddepcontrol") || T.has("setmaxnreg") || T.has("createpolicy")) {}
  ON("%%tid.x") O(0) = threadIdx.x;
  ON("mov.b64") O(0) = (uint32_t)O(1) | (uint64_t)(uint32_t)O(2) << 32;
  ON("ex2.approx.ftz") O(0) = O(1) < -126 ? 0 : exp2f(O(1));
  ON("setp.neu.f32") O(0) = O(1) != 1 ? O(0) * O(1) : O(0);
  ON("max.NaN") O(0) = O(1) != O(1) || O(1) > O(2) ? O(1) : O(2);
  ON("fma.rn.sat") O(0) = __saturatef(fmaf(O(1), O(2), O(3))) + 0.f;
  ON("tanh.approx") O(0) = tanhf(O(1));
  ON("satfinite.e4m3x2") O(0) = nearest_code(O(1)) | nearest_code(O(2)) << 8;
  ON("mad.lo.s32") O(0) = O(1) * O(2) + O(3);
  ON("e4m3x2 %0, a") O(0) = encode(decode(E4M3, O(2)), decode(E4M3, O(2) >> 8)), O(1) = encode(decode(E4M3, O(2) >> 16), decode(E4M3, O(2) >> 24));
  ON("e4m3x2") O(0) = decode(E4M3, O(2)), O(1) = decode(E4M3, O(2) >> 8);
  ON("cvt.f32.f16 %0, a") O(0) = decode(F16, O(2)), O(1) = decode(F16, O(2) >> 16);
  ON("cvt.rn.relu") O(0) = encode(O(1) < 0 ? 0 : O(1), O(2) < 0 ? 0 : O(2));
  ON("bf16x2.f32 %0, %2, %1") O(0) = encode(O(1), O(2), BF16);
  ON("f16x2.f32 %0, %2, %1") O(0) = encode(O(1), O(2), F16);
  ON("cvt.f32.f16 %0, %1") O(0) = decode(F16, O(1));
  ON("cvt.rn.f16.f32") O(0) = __builtin_bit_cast(uint16_t, (_Float16)O(1));
  ON("cvt.rn.bf16.f32") O(0) = O(1) != O(1) ? 0x7fff : (__float_as_uint(O(1)) + 0x7fff + (__float_as_uint(O(1)) >> 16 & 1)) >> 16;
  ON("x2.f32 %0, 0f00000000") O(0) = encode(O(1));
  ON("add.rn.f32") O(0) = __float_as_uint(canonical(__uint_as_float(O(0)) + 0.f));
  ON("x2 %0, %0, %1, %2") O(0) = encode(decode_pair(O(0)).x + 0.f, decode_pair(O(0)).y + 0.f);  // times 1, plus 0
  ON("x2 %0, %1, %2, %0") O(0) = encode(decode_pair(O(1)).x * 0 + decode_pair(O(0)).x, decode_pair(O(1)).y * 0 + decode_pair(O(0)).y);
  ON("set.gt.u32") {
    const uint32_t bits = T.has("abs.") ? 0x7fff7fff : ~0u;
    const float2 a = decode_pair(O(1) & bits), b = decode_pair(O(2) & bits);
    O(0) = (a.x > b.x) * 0xffffu | (a.y > b.y) * 0xffff0000u;
  }
  ON("mul.rn.f32") O(0) = canonical(O(0) * O(1));
  ON("0, 0xaa88") O(0) = permute_bytes(O(1), 0, 0xaa88);
  ON("prmt.b32") O(0) = permute_bytes(O(1), O(2), O(3));
  ON("%1, 0, 31") O(0) = gather(O(1))(0);
  ON("0x31f") O(0) = gather(O(1))(O(2) | lane() % 4);

  ON("ld.shared.v4") std::tie(O(0), O(1), O(2), O(3)) = std::tuple_cat(*(std::array<int, 4>*)shared_at(O(4), 16));
  ON("ld.shared.u8") O(0) = *(uint8_t*)shared_at(O(1), 1);
  ON("ld.shared.f32") O(0) = *(float*)shared_at(O(1), 4);
  ON("st.shared.v4") *(int4*)shared_at(O(0), 16) = {O(1), O(2), O(3), O(4)};
  ON("st.shared.v2.f32") *(float2*)shared_at(O(0), 8) = {O(1), O(2)};
  ON("st.shared.f32") *(float*)shared_at(O(0), 4) = O(1);
  ON("ldmatrix") move_matrices(false, T.has(".trans"), O(4), O(0), O(1), O(2), O(3));
  ON("stmatrix") move_matrices(true, T.has(".trans"), operands...);
  ON("ld.global.nc.b32") O(0) = *O(1);
  ON("ld.acquire") yield(), O(0) = *O(1);
  ON("red.release") ++*O(0);
  ON("st.release") *O(0) = O(1);
  ON("red.global.add.v2.f32") O(0)[0] += O(1), O(0)[1] += O(2);
  ON("red.global.add.v4.f32") O(0)[0] += O(1), O(0)[1] += O(2), O(0)[2] += O(3), O(0)[3] += O(4);
  ON("atom.acq_rel") O(0) = *O(1), *O(1) += O(2);

  ON("@p mbarrier.arrive") { if (__syncwarp(), lane() == 0) Barrier::at(O(0)).arrive(0); }
  ON("@q mbarrier.arrive") { if (__syncwarp(), lane() == 0 && O(1)) Barrier::at(O(0)).arrive(0); }
  ON("elect.sync") __syncwarp(), O(0) = lane() == 0;
  ON("mbarrier.init") Barrier::at(O(0)) = {(uint32_t)O(1), (uint32_t)O(1)};
  ON("cp.async.mbarrier.arrive.noinc") self().copies.commit(), self().copies.wait(0), Barrier::at(O(0)).arrive(0);
  ON("mbarrier.arrive.expect_tx") Barrier::at(O(0)).arrive(O(1));
  ON("mbarrier.arrive") Barrier::at(O(0)).arrive(0);
  ON("mbarrier.try_wait.parity") wait_until([&barrier = Barrier::at(O(0)), parity = O(1)] { return barrier.phase != parity; });
  ON("mbarrier.test_wait.parity") O(0) = Barrier::at(O(1)).phase != O(2);
  ON("bar.sync") meet(block.named[O(0)], O(1));
  ON("bar.arrive") arrive(block.named[O(0)], O(1));

  ON("cp.async.bulk.tensor.5d") load_box(O(0), *(const Map*)O(1), O(2), {O(3), O(4), O(5), O(6), O(7)});
  ON("cp.async.bulk.tensor.2d.shared") load_box(O(0), *(const Map*)O(1), O(2), {O(3), O(4)});
  ON("cp.async.bulk.tensor.2d.global") store_box(*(const Map*)O(0), O(1), {O(2), O(3)});
  ON("cp.async.bulk.shared") load_bytes(O(0), O(1), O(2), O(3));
  ON("cp.async.bulk.global") self().copies.open.push_back([to = O(0), from = shared_at(O(1), O(2)), bytes = O(2)] { memcpy(to, from, bytes); }), self().copies.commit();
  ON("cp.reduce.async.bulk") self().copies.open.push_back([to = O(0), from = (float*)shared_at(O(1), O(2)), count = O(2) / 4] {
    for (uint32_t i = 0; i < count; ++i) to[i] += from[i];
  });
  ON("cp.async.ca") copy_async(O(0), O(1), 4, O(2));
  ON("cp.async.cg") copy_async(O(0), O(1), 16, O(2));
  else if constexpr (T.has("cp.async.commit_group") || T.has("cp.async.bulk.commit_group")) self().copies.commit();
  ON("cp.async.wait_group") self().copies.wait(O(0));
  else if constexpr (T.has("cp.async.wait_all") || T.has("cp.async.bulk.wait_group")) self().copies.commit(), self().copies.wait(0);

  ON("wgmma.commit_group") self().products.commit();
  ON("wgmma.wait_group") self().products.wait(O(0)), __syncwarp();
  ON("mma.sp") sparse_mma({&O(0), &O(1), &O(2), &O(3)}, {O(4), O(5), O(6), O(7)}, {O(8), O(9), O(10), O(11)}, O(12), O(13));
  ON("s32.s8.s8") mma<int>(INT8, {&O(0), &O(1), &O(2), &O(3)}, {O(4), O(5), O(6), O(7)}, {O(8), O(9)});
  ON("mma.sync") mma(T.has("e4m3") ? E4M3 : ELEMENT_FORMAT, {&O(0), &O(1), &O(2), &O(3)}, {O(4), O(5), O(6), O(7)}, {O(8), O(9)});
  else static_assert(!sizeof(T), "the emulator lacks this instruction");
#undef ON
#undef O
}
