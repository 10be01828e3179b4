// Launchers of the GPU kernels for bfloat16 training. They know nothing of LibTorch, so nvcc
// compiles them quickly, and the tests can run them on a CPU.
//
// A `void*` points to bfloat16 values. Tensors are contiguous, start on 16 bytes, and have fewer
// than kMostValues values. Arithmetic is in float32, and every sum is taken in a fixed order.
#pragma once

#include <cstdint>

namespace regatta::kernels {

// Kernels move this many values at once, so counts and widths are multiples of it.
inline constexpr int kPack = 8;
inline constexpr int64_t kMostValues = int64_t{1} << 34;

// The program supplies these two: the stream to launch on, and what to do if a launch fails.
void* CurrentStream();
[[noreturn]] void FailLaunch(const char* cause);

// Elementwise, on `count` values.
void GeluForward(const void* x, void* out, int64_t count);
void GeluBackward(const void* x, const void* gradient, void* x_gradient, int64_t count);
void SwiGluForward(const void* gate, const void* up, void* out, int64_t count);
void SwiGluBackward(const void* gate, const void* up, const void* gradient, void* gate_gradient,
                    void* up_gradient, int64_t count);
void AddResidual(const float* x, const void* delta, float* sum, int64_t count);

// Rotary positions: rotates [rows, heads, 2, half] by the angles of row % tokens, or back if `sign`
// is -1.
struct Rotation {
  int64_t rows;
  int tokens;
  int heads;
  int half;
  const float* cos;
  const float* sin;
};
void Rotate(const Rotation& rotation, float sign, const void* in, void* out);

// A row is `stride` long, and its first `classes` values count. Writes each row's loss, and
// replaces the row by the gradient of `weight` times that loss.
void CrossEntropy(void* logits, const int64_t* labels, float* losses, int64_t rows, int classes,
                  int stride, float weight);

// How many float32 values of `scratch` a kernel needs in order to sum over rows.
int64_t ScratchValues(int64_t rows, int width);
void SumRows(const void* x, int64_t rows, int width, float* scratch, float* sums);

// LayerNorm of float32 rows if `centred`, and otherwise RMSNorm.
inline constexpr int kWidestNorm = 4096;
struct RowNorm {
  int64_t rows;
  int width;
  bool centred;
  const float* scale;
  // Each row's statistics, which the forward pass writes.
  float* mean;
  float* inverse_deviation;
};
// With a `delta`, it first writes x + delta to `sum`. `shift` may be null.
void RowNormForward(const RowNorm& norm, const float* x, const void* delta, const float* shift,
                    float epsilon, float* sum, void* out);
struct RowNormGradients {
  float* x;
  // May be null.
  void* delta;
  float* scale;
  float* shift;
};
int64_t RowNormScratchValues(const RowNorm& norm);
// `sum_gradient` may be null.
void RowNormBackward(const RowNorm& norm, const float* sum, const void* out_gradient,
                     const float* sum_gradient, float* scratch, const RowNormGradients& into);

// BatchNorm, with one row for each pixel. The addition of a shortcut and a ReLU may follow.
struct ChannelNorm {
  int64_t rows;
  int width;
  const float* scale;
  // Each channel's statistics, which the forward pass writes.
  float* mean;
  float* inverse_deviation;
  // A bit for each value: whether ReLU let it pass. Null for no ReLU.
  uint8_t* passed;
  float* scratch;
  // Room for 3 * width values.
  float* factors;
};
// The pointers are all null if the statistics are to stay as they are.
struct RunningStatistics {
  float* mean;
  float* variance;
  int64_t* batches;
  float momentum;
};
void ChannelNormForward(const ChannelNorm& norm, const void* x, const float* shift, float epsilon,
                        const RunningStatistics& running, const void* shortcut, void* out);
struct ChannelNormGradients {
  void* x;
  // May be null.
  void* shortcut;
  float* scale;
  float* shift;
};
void ChannelNormBackward(const ChannelNorm& norm, const void* x, const void* gradient,
                         const ChannelNormGradients& into);

// Max-pooling of [images, height, width, channels] with a stride of 2. The window is 2 wide, or 3
// wide with a padding of 1.
struct Pooling {
  int images;
  int height;
  int width;
  int channels;
  int window;
  // For each output, which input of its window was the largest. The forward pass writes these.
  uint8_t* winners;

  constexpr int Pooled(int extent) const { return (extent + window - 2) / 2; }
  constexpr int64_t Pixels() const { return int64_t{images} * Pooled(height) * Pooled(width); }
};
// With a `bias`, this adds the bias after pooling, and applies ReLU.
void PoolForward(const Pooling& pooling, const void* x, const float* bias, void* out);
void PoolBackward(const Pooling& pooling, const void* gradient, void* x_gradient);
void PoolBiasBackward(const Pooling& pooling, const void* gradient, float* scratch,
                      float* bias_gradient);

}  // namespace regatta::kernels
