#include "worker/native/training/execution.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/job/plan.h"
#include "worker/daemon/precision.h"
#include "worker/native/models/cpu_operators.h"

namespace regatta {

absl::StatusOr<Execution> ChooseExecution(const v1::JobSpec& spec, const v1::Device& device) {
  Execution execution{.operators = &OwnCpuOperators()};
  ASSIGN_OR_RETURN(execution.precision, ChoosePrecision(spec.precision(), device));
  if (device.kind() != "cuda") return execution;
  const Gpu& gpu = BuildsGpu();
  const bool tuned = std::ranges::count(device.tuned_models(), KindOf(spec.model())) > 0;
  execution.device = gpu.Open(device.index());
  execution.operators = &gpu.operators(tuned);
  // A step cannot be recorded in four cases. Under fp16 the loss scale changes between steps.
  // Activation checkpointing sets the generator's state. Shards move in memory. And the check of
  // the tuned path does not cover recorded adapters.
  const bool recordable = execution.precision != "fp16" &&
                          !spec.model().activation_checkpointing() && !Plan(spec).sharded &&
                          !spec.model().has_lora();
  if (tuned && recordable) execution.recorder = &gpu;
  return execution;
}

}  // namespace regatta
