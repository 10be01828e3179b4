#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

// What a job's `precision` means on one device: "fp32", "bf16" or "fp16". GPUs have bf16 from
// compute capability 8.0 on, so under "auto" a T4 trains in fp32 beside an A100 in bf16. A CPU
// trains in fp32 unless told otherwise.
inline absl::StatusOr<std::string> ChoosePrecision(const std::string& wanted,
                                                   const v1::Device& device) {
  double capability = 0;
  const bool gpu = device.kind() == "cuda";
  const bool native_bf16 =
      gpu && absl::SimpleAtod(device.compute_capability(), &capability) && capability >= 8;
  if (wanted == "auto") return native_bf16 ? "bf16" : "fp32";
  if (wanted == "bf16" && gpu && !native_bf16) {
    return absl::FailedPreconditionError(device.name() +
                                         R"( has no bf16. Set "precision" to "auto" or "fp16".)");
  }
  return wanted;
}

}  // namespace regatta
