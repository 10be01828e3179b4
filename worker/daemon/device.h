#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "regatta/v1/status.pb.h"
#include "worker/daemon/driver_library.h"

namespace regatta {

v1::Device ProbeCpu();

struct DriverPlaces {
  const char* cuda = DriverLibrary::kCuda;
  const char* nvml = DriverLibrary::kNvml;
  // Of /dev, /proc and /sys.
  Path root = "/";
};

// Asks NVIDIA's driver, which creates no context, so the daemon holds no GPU memory.
// CUDA_VISIBLE_DEVICES applies. Empty without a driver or a GPU. FailedPrecondition, with the
// remedy, if there is a driver that fails or is too old for the CUDA build.
absl::StatusOr<std::vector<v1::Device>> ProbeGpus(const DriverPlaces& places = {});

// Whether the trainer's LibTorch can use GPUs.
bool BuildHasCuda();

struct Hardware {
  v1::Device cpu;
  absl::StatusOr<std::vector<v1::Device>> gpus;
  bool cuda_build = false;
};

// `wanted` is "auto", "cpu", "cuda" or "cuda:N". Where it names no GPU, workers take turns by
// `local_rank`. "auto" means the CPU only on a machine that shows no GPU: a build without CUDA, a
// faulty driver, or a card that is too old, is FailedPrecondition.
absl::StatusOr<v1::Device> ChooseDevice(const std::string& wanted, const Hardware& hardware,
                                        uint32_t local_rank);

}  // namespace regatta
