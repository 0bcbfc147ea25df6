// The counters from which blocks claim their jobs: one for each stream, since launches on one stream do not overlap.
#pragma once
#include "common/base.cuh"

extern "C" {
__device__ u32 fusedops_job_counters[1024];
}
