#pragma once

#include <set>
#include <vector>

#include "common/job/metric_sums.h"
#include "coordinator/core/task_group.h"

namespace regatta {

// The last step of a script's evaluation, in which one worker computes pooled metrics such as F1
// from the summed counts. Only a worker that has returned such counts has the script's function for
// doing so.
class PoolGroup final : public TaskGroup {
 public:
  // `sums` are the totals of the results in `evaluated`. Returns null if no metric is left to
  // compute.
  static std::unique_ptr<TaskGroup> For(const Progress& progress, const MetricSums& sums,
                                        const std::vector<Outcome>& evaluated,
                                        const Roster& roster);

  PoolGroup(v1::Task task, std::set<uint64_t> able)
      : task_(std::move(task)), able_(std::move(able)) {}

  void Deal(Roster& roster, const Assign& assign, absl::Time now) override;
  void Lose(const Member& /*member*/, absl::Time /*now*/) override { held_ = false; }
  int Fail(const Member& member) override;
  absl::Status Complete(const Member& member, Outcome outcome) override;
  bool Whole() const override { return !outcomes_.empty(); }
  bool Stuck() const override { return stuck_; }
  std::vector<Outcome> Outcomes() const override { return outcomes_; }

 private:
  v1::Task task_;
  // The incarnations that may take the task: those that returned counts for the largest number of
  // the wanted metrics.
  std::set<uint64_t> able_;
  bool held_ = false;
  // Whether every worker in `able_` has left.
  bool stuck_ = false;
  int failures_ = 0;
  std::vector<Outcome> outcomes_;
};

}  // namespace regatta
