// Sums over the rows of a matrix, in two launches: blocks sum parts of the rows, and then the parts
// are added up. Atomic additions would need only one, but give other bytes at each run.
#pragma once

#include "worker/native/cuda/kernels/device.h"

namespace regatta::kernels {

// A block's threads stand in kDepth rows of kAcross.
inline constexpr int kAcross = 8;
inline constexpr int kDepth = kThreads / kAcross;
inline constexpr int kBlockColumns = kAcross * kPack;

// Enough blocks to fill a large GPU, as long as each thread has a few rows.
constexpr unsigned PartsFor(int64_t rows, int width) {
  constexpr unsigned kBlocks = 528;
  return std::min(BlocksFor(kBlocks, BlocksFor(width, kBlockColumns)), BlocksFor(rows, 4 * kDepth));
}

template <int N, typename Terms>
__global__ void SumPartsKernel(int64_t rows, int width, float* parts, Terms terms) {
  __shared__ std::array<std::array<float, kBlockColumns + 1>, kDepth> shared;
  const unsigned across = threadIdx.x % kAcross;
  const unsigned down = threadIdx.x / kAcross;
  const int packs = width / kPack;
  const auto column_pack = static_cast<int>(blockIdx.x * kAcross + across);
  std::array<Floats, N> sums{};
  if (column_pack < packs) {
#pragma unroll 4
    for (int64_t row = blockIdx.y * kDepth + down; row < rows; row += gridDim.y * kDepth)
      terms(row * packs + column_pack, column_pack, sums);
  }
  const auto column = static_cast<int>(blockIdx.x * kBlockColumns + threadIdx.x);
  for (int n = 0; n < N; ++n) {
    __syncthreads();
    for (int k = 0; k < kPack; ++k) shared[down][across * kPack + k] = sums[n][k];
    __syncthreads();
    if (threadIdx.x >= kBlockColumns || column >= width) continue;
    float total = 0;
    for (int row = 0; row < kDepth; ++row) total += shared[row][threadIdx.x];
    parts[(blockIdx.y * N + n) * width + column] = total;
  }
}

template <int N, typename Finish>
__global__ void AddPartsKernel(const float* parts, unsigned count, int width, Finish finish) {
  __shared__ std::array<std::array<float, N>, kThreads> shared;
  const auto column = static_cast<int>(blockIdx.x * kAcross + threadIdx.x % kAcross);
  std::array<float, N> sums{};
#pragma unroll 8
  for (unsigned part = threadIdx.x / kAcross; part < count; part += kDepth) {
    for (int n = 0; n < N; ++n) sums[n] += parts[(part * N + n) * width + column];
  }
  shared[threadIdx.x] = sums;
  __syncthreads();
  if (threadIdx.x >= kAcross) return;
  for (int down = 1; down < kDepth; ++down) {
    for (int n = 0; n < N; ++n) sums[n] += shared[down * kAcross + threadIdx.x][n];
  }
  finish(column, sums);
}

// `parts` is [count, N, width]. Calls finish(column, its N sums) for each column.
template <int N, typename Finish>
void AddParts(const float* parts, unsigned count, int width, Finish finish) {
  Launch(AddPartsKernel<N, Finish>, width / kAcross, kThreads, parts, count, width, finish);
}

// Takes N sums of each column. terms(pack, its place in the row, sums) adds one pack's terms to the
// sums of that pack's columns. `finish` is as for AddParts.
template <int N, typename Terms, typename Finish>
void SumOverRows(int64_t rows, int width, float* scratch, Terms terms, Finish finish) {
  const unsigned parts = PartsFor(rows, width);
  Launch(SumPartsKernel<N, Terms>, dim3(BlocksFor(width, kBlockColumns), parts), kThreads, rows,
         width, scratch, terms);
  AddParts<N>(scratch, parts, width, finish);
}

}  // namespace regatta::kernels
