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
  // The folder under which /dev, /proc and /sys are looked for.
  Path root = "/";
};

// Lists the GPUs by asking NVIDIA's driver. That creates no CUDA context, so the daemon holds no
// GPU memory. CUDA_VISIBLE_DEVICES applies. The list is empty without a driver or a GPU.
// FailedPrecondition, with the remedy, if there is a driver that fails or is too old for the CUDA
// build.
absl::StatusOr<std::vector<v1::Device>> ProbeGpus(const DriverPlaces& places = {});

// Whether the trainer's LibTorch can use GPUs.
bool BuildHasCuda();

struct Hardware {
  v1::Device cpu;
  absl::StatusOr<std::vector<v1::Device>> gpus;
  bool cuda_build = false;
};

// `wanted` is "auto", "cpu", "cuda" or "cuda:N". If it has no index, the GPU is `local_rank` modulo
// the number of GPUs. "auto" means the CPU only on a machine that shows no GPU: a build without
// CUDA, a faulty driver, or a card that is too old, is FailedPrecondition.
absl::StatusOr<v1::Device> ChooseDevice(const std::string& wanted, const Hardware& hardware,
                                        uint32_t local_rank);

}  // namespace regatta
