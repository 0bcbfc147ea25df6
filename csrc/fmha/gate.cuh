// Of two kernels that the host queues for the same results, a word on the device says which does the work.
#pragma once
#include "common/base.cuh"

struct Gate {
  const int* gate;  // null if there is no other kernel
  int open_at, padding;

  DEVICE bool is_closed() const { return gate && *(const volatile int*)gate != open_at; }
};
