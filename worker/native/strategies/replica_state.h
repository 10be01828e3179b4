#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "engine/mesh/healing.h"
#include "engine/mesh/progress_tracker.h"
#include "worker/native/strategies/mesh_strategy.h"

namespace regatta {

// One version of a mesh job, or none: its tensors and its course, which only ever change together.
// It outlives tasks, so a new generation can go on from it.
class ReplicaState {
 public:
  // `lone`: the job is `ddp`, and stands for a launch's `single`.
  ReplicaState(v1::JobSpec spec, v1::DataSummary data, Learner& learner, bool lone = false);

  Learner& learner() { return learner_; }
  MeshStrategy& strategy() { return *strategy_; }
  // Null while it holds no version.
  const ProgressTracker* course() const { return course_.get(); }
  // Of the tensors that must be equal on every replica.
  uint32_t Digest() const;

  // The checkpoint of round 0, before anything is loaded. With `weights`, FailedPrecondition unless
  // they are the model's. It reads from this object.
  absl::StatusOr<Bundle> Beginning(const std::optional<Bundle>& weights);
  // It holds a course.
  void CloseLine() { course_->CloseLine(); }
  void Forget() { course_.reset(); }
  // FailedPrecondition if the tensors are not this job's.
  absl::Status Load(const Bundle& tensors, internal::TrackerState course, Group& group);
  // Every rank calls it, and those that give a path write the checkpoint there. Gives its digest.
  absl::StatusOr<uint32_t> Save(const Path& path, Group& group);
  std::vector<v1::RoundMetrics> TakeEarlierLines() { return course_->TakeEarlierLines(); }

  // A worker's batches in an attempt.
  BatchPlan PlanShare(const v1::Attempt& attempt, const std::string& worker,
                      const SampleSource& source) const;
  // Trains on the plan's batches, and adds them to `work`.
  absl::Status Train(SampleSource& source, BatchPlan plan, const LoopControl& control, Group& group,
                     v1::Contribution& work);
  // This rank's part in a review.
  absl::StatusOr<v1::Contribution> Review(const v1::Attempt& attempt, const Samples& test,
                                          const LoopControl& control, Group& group);
  // Applies the exchange of a committed attempt. Gives whether to checkpoint the new version.
  absl::StatusOr<bool> Commit(const v1::Attempt& attempt, const v1::Verdict& verdict,
                              absl::Duration elapsed);
  // A lone replica's steps commit without their loss. This waits for it, and adds it to the course.
  // It must follow the last step of each line of metrics, and come before a checkpoint.
  absl::Status SettleLoss();

  // The two ends of healing. The first shares this state's tensors. The second has `receive` fill
  // spare ones, and changes nothing unless that succeeds.
  Remedy Share() const;
  absl::Status Heal(const std::function<absl::Status(Remedy&)>& receive, Group& group);

 private:
  std::unique_ptr<MeshStrategy> MakeStrategy() const;

  v1::JobSpec spec_;
  v1::DataSummary data_;
  Learner& learner_;
  bool lone_;
  std::unique_ptr<MeshStrategy> strategy_;
  std::unique_ptr<ProgressTracker> course_;
};

}  // namespace regatta
