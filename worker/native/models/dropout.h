#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace regatta {

// Like torch.nn.functional.dropout, but with our own random numbers on a CPU. ATen draws them there
// one at a time, which takes longer than a small layer's products. On any device, the mask follows
// the device's generator.
at::Tensor Dropout(const at::Tensor& input, double probability, bool training);

// The next draw of the CPU's generator, which decides one mask.
uint64_t NextMaskSeed();
// Multiplies each value by its factor in the mask of `seed`: 0, or 1 / (1 - probability).
void ApplyMask(uint64_t seed, double probability, std::span<float> values);

}  // namespace regatta
