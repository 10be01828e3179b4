#pragma once

#include <ATen/core/Tensor.h>

namespace regatta {

// max_pool2d(relu(conv2d(input, weight, bias, padding=1)), 2) for a 3 by 3 kernel, with channels
// last. In float32 on a CPU it runs the kernels of conv_kernels.h; elsewhere, ATen's.
// `format` is the layout that the next layer would like.
at::Tensor ConvBlock(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                     at::MemoryFormat format = at::MemoryFormat::ChannelsLast);

}  // namespace regatta
