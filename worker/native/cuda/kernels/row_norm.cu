// LayerNorm and RMSNorm. A block takes a row at a time, and holds it in its threads' registers.
#include "worker/native/cuda/kernels/row_sums.h"

namespace regatta::kernels {
namespace {

constexpr int kEach = 4;
using Four = Packed<float, kEach>;

unsigned ThreadsFor(const RowNorm& norm) { return BlocksFor(norm.width / kEach, kWarp) * kWarp; }

// The number of blocks in the backward pass. Each block sums its own rows' share of the scale's and
// the shift's gradients.
unsigned BackwardBlocks(const RowNorm& norm) {
  return static_cast<unsigned>(std::min<int64_t>(norm.rows, 1024));
}

__global__ void __launch_bounds__(kWidestNorm / kEach)
    RowNormForwardKernel(RowNorm norm, const float* x, const void* delta, const float* shift,
                         float epsilon, float* sum, void* out) {
  const unsigned packs = norm.width / kEach;
  const bool active = threadIdx.x < packs;
  const int64_t place = int64_t{blockIdx.x} * packs + threadIdx.x;
  Four v = active ? Load<kEach>(x, place) : Four{};
  if (active && delta != nullptr) {
    const Four added = Load<kEach>(delta, place);
    for (int k = 0; k < kEach; ++k) v[k] += added[k];
    Store(sum, place, v);
  }
  const float mean = norm.centred ? BlockSum(v[0] + v[1] + v[2] + v[3]) / norm.width : 0;
  float squares = 0;
  for (const float value : v) squares += active ? (value - mean) * (value - mean) : 0;
  const float inverse = rsqrtf(BlockSum(squares) / norm.width + epsilon);
  if (threadIdx.x == 0) {
    norm.mean[blockIdx.x] = mean;
    norm.inverse_deviation[blockIdx.x] = inverse;
  }
  if (!active) return;
  const Four scale = Load<kEach>(norm.scale, threadIdx.x);
  const Four offset = shift != nullptr ? Load<kEach>(shift, threadIdx.x) : Four{};
  for (int k = 0; k < kEach; ++k) v[k] = (v[k] - mean) * inverse * scale[k] + offset[k];
  Store(out, place, v);
}

__global__ void __launch_bounds__(kWidestNorm / kEach)
    RowNormBackwardKernel(RowNorm norm, const float* sum, const void* out_gradient,
                          const float* sum_gradient, float* parts, RowNormGradients into) {
  const unsigned packs = norm.width / kEach;
  const bool active = threadIdx.x < packs;
  const Four scale = active ? Load<kEach>(norm.scale, threadIdx.x) : Four{};
  Four of_scale{};
  Four of_shift{};
  for (int64_t row = blockIdx.x; row < norm.rows; row += gridDim.x) {
    const int64_t place = row * packs + threadIdx.x;
    Four unit = active ? Load<kEach>(sum, place) : Four{};
    Four gradient = active ? Load<kEach>(out_gradient, place) : Four{};
    Four result = active && sum_gradient != nullptr ? Load<kEach>(sum_gradient, place) : Four{};
    const float mean = norm.mean[row];
    const float inverse = norm.inverse_deviation[row];
    float total = 0;
    float along = 0;
    for (int k = 0; k < kEach; ++k) {
      unit[k] = (unit[k] - mean) * inverse;
      of_scale[k] += gradient[k] * unit[k];
      of_shift[k] += gradient[k];
      gradient[k] *= scale[k];
      total += gradient[k];
      along += gradient[k] * unit[k];
    }
    total = norm.centred ? BlockSum(total) / norm.width : 0;
    along = BlockSum(along) / norm.width;
    if (!active) continue;
    for (int k = 0; k < kEach; ++k) result[k] += inverse * (gradient[k] - total - unit[k] * along);
    Store(into.x, place, result);
    if (into.delta != nullptr) Store(into.delta, place, result);
  }
  if (!active) return;
  Store(parts, 2 * blockIdx.x * packs + threadIdx.x, of_scale);
  Store(parts, (2 * blockIdx.x + 1) * packs + threadIdx.x, of_shift);
}

}  // namespace

void RowNormForward(const RowNorm& norm, const float* x, const void* delta, const float* shift,
                    float epsilon, float* sum, void* out) {
  Launch(RowNormForwardKernel, static_cast<unsigned>(norm.rows), ThreadsFor(norm), norm, x, delta,
         shift, epsilon, sum, out);
}

int64_t RowNormScratchValues(const RowNorm& norm) {
  return int64_t{2} * BackwardBlocks(norm) * norm.width;
}

void RowNormBackward(const RowNorm& norm, const float* sum, const void* out_gradient,
                     const float* sum_gradient, float* scratch, const RowNormGradients& into) {
  Launch(RowNormBackwardKernel, BackwardBlocks(norm), ThreadsFor(norm), norm, sum, out_gradient,
         sum_gradient, scratch, into);
  AddParts<2>(scratch, BackwardBlocks(norm), norm.width,
              [=] __device__(int column, std::array<float, 2> sums) {
                into.scale[column] = sums[0];
                into.shift[column] = sums[1];
              });
}

}  // namespace regatta::kernels
