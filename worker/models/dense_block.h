#pragma once

#include <ATen/core/Tensor.h>

namespace regatta {

// Dropout(ReLU(Linear(input))) on [samples, width]. In float32 on a CPU it is one node of the
// graph, and makes one pass over the activations each way. A narrow `weight` is fastest
// stored transposed.
at::Tensor DenseBlock(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                      double dropout);

}  // namespace regatta
