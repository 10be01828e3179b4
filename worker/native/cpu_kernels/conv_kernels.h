// A 3 by 3 convolution, ReLU and 2 by 2 max pool in one pass, on one float32 image.
//
// Forward, the convolution's output stays in registers. Backward, at most one value in each pooling
// window has a gradient, and only if ReLU let it through, so the kernels visit just those: at most
// a quarter of a dense convolution's work, for the same sums.
#pragma once

#include <cstdint>

namespace regatta {

// Every array has its channels last.
struct ConvShape {
  int64_t height = 0;
  int64_t width = 0;
  int64_t in_channels = 0;
  int64_t out_channels = 0;

  // The size of an input image that has a border of one zero on each side.
  int64_t PaddedValues() const { return (height + 2) * (width + 2) * in_channels; }
  int64_t PooledValues() const { return (height / 2) * (width / 2) * out_channels; }
  int64_t WeightValues() const { return 9 * in_channels * out_channels; }
};

// Whether this processor and shape suit the kernels.
bool ConvKernelsApply(const ConvShape& shape, bool needs_input_gradient);

// `weights` is [out / 16][3][3][in][16]. `winners` gets each window's first largest position, from
// 0 to 3, or 4 where ReLU gave zero.
void ConvForward(const ConvShape& shape, const float* padded, const float* weights,
                 const float* bias, float* pooled, uint8_t* winners);

// The arrays to which ConvBackward adds the gradients of one image.
struct ConvGradients {
  // [out][3][3][in] if `in` is a multiple of 32, else [3][3][in][out].
  float* weights;
  float* bias;
  // Padded like the input; null if it is not needed.
  float* input;
};

// `weights` is [out][3][3][in].
void ConvBackward(const ConvShape& shape, const float* padded, const float* weights,
                  const float* pooled_gradient, const uint8_t* winners, const ConvGradients& sums);

inline bool HasWideInput(const ConvShape& shape) { return shape.in_channels % 32 == 0; }

}  // namespace regatta
