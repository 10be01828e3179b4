#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "regatta/v1/job.pb.h"
#include "regatta/v1/status.pb.h"
#include "worker/native/training/gpu.h"

namespace regatta {

// Where and how a job's steps are computed.
struct Execution {
  at::Device device = at::kCPU;
  // "fp32", "bf16" or "fp16".
  std::string precision = "fp32";
  const Operators* operators = &AtenOperators();
  // Records the steps for replay. Null if each is launched anew.
  const Gpu* recorder = nullptr;
};

// A GPU takes the tuned path only for the device's `tuned_models`. FailedPrecondition if it lacks
// the job's precision.
absl::StatusOr<Execution> ChooseExecution(const v1::JobSpec& spec, const v1::Device& device);

}  // namespace regatta
