// Enough of CUDA to run the kernels of worker/native/cuda/kernels/ on a CPU. It checks their
// arithmetic, their indexing and their barriers, and says nothing of speed, streams or a GPU's
// memory model.
#pragma once

#include <c10/util/BFloat16.h>

#include <cmath>
#include <functional>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's names.
#define __global__
#define __device__
#define __launch_bounds__(threads)
// Blocks run one after the other.
#define __shared__ static

namespace regatta::kernels {

using Bf16 = c10::BFloat16;

struct dim3 {
  dim3(unsigned first = 1, unsigned second = 1) noexcept  // NOLINT(google-explicit-constructor)
      : x(first), y(second) {}
  unsigned x;
  unsigned y;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

// A block's threads take turns, each running until its next barrier.
void __syncthreads();
// Every thread of the block must call it, and not only every one of a warp.
float __shfl_xor_sync(unsigned lanes, float value, int mask);

inline float __expf(float x) { return std::exp(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

void RunGrid(dim3 blocks, unsigned threads, const std::function<void()>& kernel);

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), dim3 blocks, unsigned threads, Arguments... arguments) {
  RunGrid(blocks, threads, [=] { kernel(arguments...); });
}

}  // namespace regatta::kernels
