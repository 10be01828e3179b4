// A few steps of a built-in model on synthetic data, to compare one way of computing with another.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "regatta/internal/check.pb.h"
#include "worker/native/models/model.h"
#include "worker/native/training/execution.h"

namespace regatta {

struct TrialModel {
  // A job that is timed: its model, data and batch as JSON members, and a description in words.
  struct Timed {
    const char* job;
    const char* description;
  };

  const char* kind;
  bool dropout;
  // The JSON members of the small job that is compared, and its learning rate. The rate is high
  // enough for a step that read stale weights to show.
  const char* compared;
  double rate;
  // Whether the gradients are handed over during the backward pass, as under `ddp`.
  bool drained = false;
  Timed on_gpu = {};
  Timed on_cpu = {};
};

std::span<const TrialModel> TrialModels();
absl::StatusOr<v1::JobSpec> ComparedJob(const TrialModel& model);

// What a trial's steps have produced, on the host.
struct TrialOutcome {
  std::vector<double> losses;
  // Each parameter's gradients over the steps, as momentum sums them, and the buffers.
  State tensors;
};

// Takes enough steps for several to be replayed, if the execution records them.
absl::StatusOr<TrialOutcome> TakeTrialSteps(const TrialModel& model, const Execution& execution);
// Relative to `baseline`. A NaN counts as infinitely far.
internal::Difference DifferenceOf(const TrialOutcome& outcome, const TrialOutcome& baseline);

// Sets the trial's speed, and what was timed.
absl::Status TimeTrial(const TrialModel& model, const Execution& execution, internal::Trial& trial);

}  // namespace regatta
