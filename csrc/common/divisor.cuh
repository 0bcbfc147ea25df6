// Divides in two multiplications, where `/` takes a chain of about twenty instructions. The host makes it.
#pragma once
#include "common/base.cuh"

struct Divisor {
  u64 inverse;  // (2^64 - 1) / value
  u32 value;

  // This is exact for n below 2^32 - 1.
  DEVICE u32 quotient(u32 n) const {
    const u64 high = (n + 1) * (inverse >> 32);
    const u64 low = (n + 1) * (inverse & 0xffffffff);
    return (high + (low >> 32)) >> 32;
  }
  DEVICE u32 remainder(u32 n) const { return n - quotient(n) * value; }
};
