// Activations, the residual sum and rotary positions.
#include "worker/native/cuda/kernels/device.h"

namespace regatta::kernels {
namespace {

// GELU's tanh form is x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x)).
constexpr float kGeluLinear = 1.5957691216F;
constexpr float kGeluCubic = 0.044715F * kGeluLinear;

__device__ float Sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
__device__ float GeluGate(float x) { return Sigmoid(x * (kGeluLinear + kGeluCubic * x * x)); }

}  // namespace

void GeluForward(const void* x, void* out, int64_t count) {
  ForEach(count / kPack, [=] __device__(unsigned i) {
    Floats values = Load(x, i);
    for (float& value : values) value *= GeluGate(value);
    Store(out, i, values);
  });
}

void GeluBackward(const void* x, const void* gradient, void* x_gradient, int64_t count) {
  ForEach(count / kPack, [=] __device__(unsigned i) {
    const Floats in = Load(x, i);
    Floats result = Load(gradient, i);
    for (int k = 0; k < kPack; ++k) {
      const float open = GeluGate(in[k]);
      const float slope = kGeluLinear + 3 * kGeluCubic * in[k] * in[k];
      result[k] *= open + open * (1 - open) * in[k] * slope;
    }
    Store(x_gradient, i, result);
  });
}

void SwiGluForward(const void* gate, const void* up, void* out, int64_t count) {
  ForEach(count / kPack, [=] __device__(unsigned i) {
    const Floats gates = Load(gate, i);
    Floats result = Load(up, i);
    for (int k = 0; k < kPack; ++k) result[k] *= gates[k] * Sigmoid(gates[k]);
    Store(out, i, result);
  });
}

void SwiGluBackward(const void* gate, const void* up, const void* gradient, void* gate_gradient,
                    void* up_gradient, int64_t count) {
  ForEach(count / kPack, [=] __device__(unsigned i) {
    const Floats gates = Load(gate, i);
    Floats of_gate = Load(up, i);
    Floats of_up = Load(gradient, i);
    for (int k = 0; k < kPack; ++k) {
      const float open = Sigmoid(gates[k]);
      of_gate[k] *= of_up[k] * open * (1 + gates[k] * (1 - open));
      of_up[k] *= gates[k] * open;
    }
    Store(gate_gradient, i, of_gate);
    Store(up_gradient, i, of_up);
  });
}

void AddResidual(const float* x, const void* delta, float* sum, int64_t count) {
  ForEach(count / kPack, [=] __device__(unsigned i) {
    Floats result = Load(x, i);
    const Floats added = Load(delta, i);
    for (int k = 0; k < kPack; ++k) result[k] += added[k];
    Store(sum, i, result);
  });
}

void Rotate(const Rotation& rotation, float sign, const void* in, void* out) {
  const unsigned packs = rotation.half / kPack;
  ForEach(rotation.rows * rotation.heads * packs, [=] __device__(unsigned i) {
    const unsigned head = i / packs;
    const unsigned place = head * 2 * packs + i % packs;
    const unsigned angle = head / rotation.heads % rotation.tokens * packs + i % packs;
    const Floats cos = Load(rotation.cos, angle);
    const Floats sin = Load(rotation.sin, angle);
    Floats first = Load(in, place);
    Floats second = Load(in, place + packs);
    for (int k = 0; k < kPack; ++k) {
      const float turned = first[k] * cos[k] - sign * second[k] * sin[k];
      second[k] = second[k] * cos[k] + sign * first[k] * sin[k];
      first[k] = turned;
    }
    Store(out, place, first);
    Store(out, place + packs, second);
  });
}

}  // namespace regatta::kernels
