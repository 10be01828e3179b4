#pragma once

#include <set>
#include <vector>

#include "common/job/metric_sums.h"
#include "coordinator/core/task_group.h"

namespace regatta {

// The end of a script's evaluation: one worker turns the summed counts into figures. Only one that
// has returned such counts has the script's function for that.
class PoolGroup final : public TaskGroup {
 public:
  // `sums` are those of `evaluated`. Null if every one has its figure already.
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
  // The incarnations that returned the most of those counts.
  std::set<uint64_t> able_;
  bool held_ = false;
  // All of those have gone.
  bool stuck_ = false;
  int failures_ = 0;
  std::vector<Outcome> outcomes_;
};

}  // namespace regatta
