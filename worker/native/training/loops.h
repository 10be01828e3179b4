// A task's worth of training or evaluation.
#pragma once

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "engine/order/batch_plan.h"
#include "worker/native/data/subset.h"
#include "worker/native/training/learner.h"

namespace regatta {

struct LoopControl {
  double duty_cycle = 1;
  // Called after each batch, with the task's progress from 0 to 1 and how long to rest for. An
  // error ends the loop.
  std::function<absl::Status(double progress, absl::Duration rest)> on_batch;
  // If it is set and gives true, an evaluation ends early, with the sums so far.
  std::function<bool()> cut_short = nullptr;
  // The fewest rows that a training figure may be about.
  uint32_t min_rows = 0;
};

// One shard's samples, in the order that the job gives them. Under `personalized`, the Workload has
// only the client's own samples.
struct SampleSource {
  SampleSource(const Plan& plan, const Samples& all, uint32_t shard)
      : SampleSource(plan, all, ShardSplit(plan, all.size(), all.labels), shard) {}
  // For a caller that trains several shards of one split.
  SampleSource(const Plan& plan, const Samples& all, const ShardSplit& split, uint32_t shard);

  const Samples& samples;
  SampleStream stream;
  // Where in the stream the last batch began.
  std::optional<uint64_t> last_begin;
};

// The batches that one call of Train takes, and how it takes them.
struct TrainingWork {
  SampleSource& source;
  BatchPlan plan;
  // The plan's place in the schedule.
  StepSpan steps;
  // Empty for no snapshots.
  Path snapshot_path = {};
  std::string snapshot_key = {};
  // If set, it stands in for Learner::Step.
  std::function<absl::StatusOr<at::Tensor>(const Selection& batch)> step = {};
  // If defined, the losses are added to this tensor and not to the result, so that nothing waits
  // for a GPU.
  at::Tensor unread_loss = {};
  // For a plan that ends after each step, and so waits for a GPU each time. If set, that time goes
  // into gathering the batch that is likely to be next.
  bool gather_ahead = false;
};

// Takes the plan's steps from the learner's current weights. The result has no `ref`.
absl::StatusOr<v1::TaskResult> Train(Learner& learner, TrainingWork work,
                                     const LoopControl& control);

struct EvaluationWork {
  const Samples& samples;
  v1::SampleRange range;
  // If set, it stands in for Learner::Evaluate.
  std::function<absl::StatusOr<Learner::Score>(const Selection& batch)> score = {};
};

absl::StatusOr<v1::TaskResult> Evaluate(Learner& learner, const EvaluationWork& work,
                                        const LoopControl& control);

}  // namespace regatta
