#include <cfloat>
#include <cmath>

#include "worker/native/cuda/kernels/device.h"

namespace regatta::kernels {
namespace {

// With so many threads for a row, few rows are in hand at once, so each is still in the cache for
// its second pass.
constexpr int kRowThreads = 1024;

// A block for each row. The first pass finds the softmax's largest term and its sum together.
__global__ void __launch_bounds__(kRowThreads)
    CrossEntropyKernel(Bf16* logits, const int64_t* labels, float* losses, int classes, int stride,
                       float weight) {
  Bf16* values = logits + int64_t{blockIdx.x} * stride;
  void* row = values;
  const auto label = static_cast<int>(labels[blockIdx.x]);
  const auto picked = static_cast<float>(values[label]);
  const auto counted = [&](int pack) {
    Floats x = Load(row, pack);
    if ((pack + 1) * kPack <= classes) return x;
    for (int k = 0; k < kPack; ++k) x[k] = pack * kPack + k < classes ? x[k] : -INFINITY;
    return x;
  };
  float largest = -FLT_MAX;
  float sum = 0;
  for (auto pack = static_cast<int>(threadIdx.x); pack * kPack < classes; pack += kRowThreads) {
    const Floats x = counted(pack);
    float next = largest;
    for (const float value : x) next = fmaxf(next, value);
    sum *= __expf(largest - next);
    for (const float value : x) sum += __expf(value - next);
    largest = next;
  }
  const float top = OverBlock(largest, -FLT_MAX, [](float a, float b) { return fmaxf(a, b); });
  sum = BlockSum(sum * __expf(largest - top));
  if (threadIdx.x == 0) losses[blockIdx.x] = logf(sum) + top - picked;
  const float share = weight / sum;
  for (auto pack = static_cast<int>(threadIdx.x); pack * kPack < stride; pack += kRowThreads) {
    Floats x = counted(pack);
    for (int k = 0; k < kPack; ++k)
      x[k] = __expf(x[k] - top) * share - (pack * kPack + k == label ? weight : 0);
    Store(row, pack, x);
  }
}

}  // namespace

void CrossEntropy(void* logits, const int64_t* labels, float* losses, int64_t rows, int classes,
                  int stride, float weight) {
  Launch(CrossEntropyKernel, static_cast<unsigned>(rows), kRowThreads, static_cast<Bf16*>(logits),
         labels, losses, classes, stride, weight);
}

}  // namespace regatta::kernels
