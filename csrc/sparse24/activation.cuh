// The activation of a fused MLP, and its derivative. The host defines ACTIVATION.
//
// All but the squared ReLU are x * (1 + tanh(u)) / 2 for an odd polynomial u, which takes one special instruction.
// For the exact GELU that polynomial is a fit, within 5e-5 of the function and 1.1e-4 of its derivative.
#pragma once
#include "common/base.cuh"
#include "generated/activations.cuh"

struct Activation {
  float value, derivative;

  DEVICE explicit Activation(float x) {
    if constexpr (ACTIVATION == SQUARED_RELU) {
      const float positive = max_keeping_nan(x, 0);
      value = positive * positive;
      derivative = 2 * positive;
    } else {
      // The polynomial turns back beyond 7, where the tanh has long been 1.
      const float square = fminf(x * x, 49);
      const float tanh = fast_tanh(x * polynomial(square, LINEAR, CUBIC, QUINTIC));
      const float half = 0.5f * x;
      value = fmaf(half, tanh, half);
      const float steepness = half * polynomial(square, LINEAR, 3 * CUBIC, 5 * QUINTIC);
      derivative = fmaf(steepness, fmaf(-tanh, tanh, 1), fmaf(0.5f, tanh, 0.5f));
    }
  }

 private:
  static constexpr float LINEAR = ACTIVATION == SILU ? 0.5f : ACTIVATION == GELU ? 0.79759827f : 0.79788456f;
  static constexpr float CUBIC = ACTIVATION == GELU ? 0.036905394f : 0.035677408f;
  static constexpr float QUINTIC = -0.00033161366f;

  static DEVICE float polynomial(float square, float linear, float cubic, float quintic) {
    if constexpr (ACTIVATION == SILU) return linear;
    return fmaf(ACTIVATION == GELU ? fmaf(quintic, square, cubic) : cubic, square, linear);
  }
};
