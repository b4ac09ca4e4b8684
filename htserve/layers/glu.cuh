// The activations of gated linear units: see glu.py. The macro GLU names the one that a kernel applies.
#pragma once
#include "layers/floats.cuh"

DEV float swiglu(float gate, float up) { return silu(gate) * up; }

// GELU's tanh form, since (1 + tanh(y)) / 2 = sigmoid(2 y).
DEV float geglu(float gate, float up) {
  return gate * sigmoid(1.5957691f * fmaf(0.044715f * gate, gate * gate, gate)) * up;
}

DEV float clamped_swiglu(float gate, float up) {
  gate = fminf(gate, 7.f);
  return gate * sigmoid(1.702f * gate) * (fminf(fmaxf(up, -7.f), 7.f) + 1);
}
