#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <optional>
#include "absl/status/statusor.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

v1::Device ProbeCpu();

// Asks NVIDIA's driver, which creates no context, so the daemon holds no GPU memory. Empty without
// a driver. CUDA_VISIBLE_DEVICES applies.
std::vector<v1::Device> ProbeGpus(const char* driver = "libcuda.so.1");

struct GpuUsage {
  uint64_t memory_bytes = 0;
  // From 0 to 1, over about the last second.
  double utilization = 0;
};

// Asks NVIDIA's management library. Nothing for a CPU, or if that has no answer.
std::optional<GpuUsage> ProbeUsage(const v1::Device& device,
                                   const char* library = "libnvidia-ml.so.1");

struct Hardware {
  v1::Device cpu;
  std::vector<v1::Device> gpus;
  // Whether the trainer's LibTorch can use them.
  bool cuda_build = false;
};

// `wanted` is "auto", "cpu", "cuda" or "cuda:N". Where it names no GPU, workers take turns by
// `local_rank`.
absl::StatusOr<v1::Device> ChooseDevice(const std::string& wanted, const Hardware& hardware,
                                        uint32_t local_rank);

}  // namespace regatta
