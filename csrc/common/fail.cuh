// Stops a kernel with a device assertion, which PyTorch reports as it does its own.
#pragma once
#include "common/base.cuh"

// This is a function call, after which ptxas serialises wgmma. So only kernels without wgmma may use it.
DEVICE void fail(const char* message) { __assertfail(message, "fusedops", 0, "", 1); }
