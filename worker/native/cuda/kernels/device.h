// What the kernels share: launching, wide loads and stores, and sums over a block or over rows.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "worker/native/cuda/kernels/kernels.h"

// The tests' emulator defines the same names before it includes a kernel's file.
#ifdef __CUDACC__
#include <cuda_bf16.h>

namespace regatta::kernels {

using Bf16 = __nv_bfloat16;

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), dim3 blocks, unsigned threads, Arguments... arguments) {
  kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(CurrentStream())>>>(arguments...);
  if (const cudaError_t error = cudaGetLastError()) FailLaunch(cudaGetErrorString(error));
}

}  // namespace regatta::kernels
#endif

namespace regatta::kernels {

inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;

constexpr unsigned BlocksFor(int64_t count, int64_t each) {
  return static_cast<unsigned>((count + each - 1) / each);
}

// N values, aligned so that the compiler moves them in as few instructions as it can.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packed : std::array<T, N> {};
using Floats = Packed<float, kPack>;

// `pack` is an index in units of N values.
template <int N = kPack>
__device__ Packed<float, N> Load(const float* values, int64_t pack) {
  return reinterpret_cast<const Packed<float, N>*>(values)[pack];
}

template <int N = kPack>
__device__ Packed<float, N> Load(const void* values, int64_t pack) {
  const Packed<Bf16, N> narrow = static_cast<const Packed<Bf16, N>*>(values)[pack];
  Packed<float, N> wide;
  for (int k = 0; k < N; ++k) wide[k] = static_cast<float>(narrow[k]);
  return wide;
}

template <int N>
__device__ void Store(float* values, int64_t pack, const Packed<float, N>& wide) {
  reinterpret_cast<Packed<float, N>*>(values)[pack] = wide;
}

template <int N>
__device__ void Store(void* values, int64_t pack, const Packed<float, N>& wide) {
  Packed<Bf16, N> narrow;
  for (int k = 0; k < N; ++k) narrow[k] = Bf16(wide[k]);
  static_cast<Packed<Bf16, N>*>(values)[pack] = narrow;
}

// A NaN passes, as in ATen.
__device__ inline float Relu(float x) { return x < 0 ? 0 : x; }

template <typename Body>
__global__ void EachKernel(unsigned count, Body body) {
  const unsigned i = blockIdx.x * kThreads + threadIdx.x;
  if (i < count) body(i);
}

// Launches one thread for each number below `count`.
template <typename Body>
void ForEach(int64_t count, Body body) {
  Launch(EachKernel<Body>, BlocksFor(count, kThreads), kThreads, static_cast<unsigned>(count),
         body);
}

// Combines `value` over a block. Every thread of the block calls this, and gets the result. The
// block must be a whole number of warps.
template <typename Combine>
__device__ float OverBlock(float value, float neutral, Combine combine) {
  __shared__ std::array<float, kWarp> of_warps;
  const auto over_warp = [&](float x) {
    for (int step = kWarp / 2; step > 0; step /= 2) x = combine(x, __shfl_xor_sync(~0U, x, step));
    return x;
  };
  value = over_warp(value);
  const unsigned lane = threadIdx.x % kWarp;
  __syncthreads();
  if (lane == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return over_warp(lane < blockDim.x / kWarp ? of_warps[lane] : neutral);
}

__device__ inline float BlockSum(float value) {
  return OverBlock(value, 0, [](float a, float b) { return a + b; });
}

}  // namespace regatta::kernels
