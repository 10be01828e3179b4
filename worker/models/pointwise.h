#pragma once

#include <ATen/core/Tensor.h>

namespace regatta {

// conv2d for 1 by 1 filters and a stride of 1, with channels last. On one thread ATen multiplies
// image by image. In float32 on a CPU, this makes one product of the whole batch.
at::Tensor PointwiseConv(const at::Tensor& input, const at::Tensor& filters);

}  // namespace regatta
