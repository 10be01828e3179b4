#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace regatta {

// torch.nn.functional.dropout, with other random numbers on a CPU: ATen draws them there one at a
// time, which takes longer than a small layer's products. Both follow the device's generator.
at::Tensor Dropout(const at::Tensor& input, double probability, bool training);

// The next draw of the CPU's generator, which decides one mask.
uint64_t NextMaskSeed();
// Multiplies each value by its factor in that mask: 0, or 1 / (1 - probability).
void ApplyMask(uint64_t seed, double probability, std::span<float> values);

}  // namespace regatta
