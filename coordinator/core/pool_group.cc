#include "coordinator/core/pool_group.h"

#include <algorithm>
#include <map>

#include "common/base/text.h"

namespace regatta {

std::unique_ptr<TaskGroup> PoolGroup::For(const Progress& progress, const MetricSums& sums,
                                          const std::vector<Outcome>& evaluated,
                                          const Roster& roster) {
  v1::Task task;
  task.set_model_digest(progress.digest());
  task.mutable_pool()->set_round(progress.round());
  auto& wanted = *task.mutable_pool()->mutable_sums();
  for (const auto& [name, sum] : sums) {
    if (!IsMean(sum) && !sum.has_figure()) wanted[name] = sum;
  }
  if (wanted.empty()) return nullptr;
  std::map<int64_t, std::set<std::string>> by_names_known;
  for (const Outcome& outcome : evaluated) {
    const auto known = [&](const auto& sum) {
      return outcome.result.metrics().contains(sum.first);
    };
    by_names_known[std::ranges::count_if(wanted, known)].insert(outcome.worker);
  }
  std::set<uint64_t> able;
  for (const auto& [slot, member] : roster.members()) {
    if (by_names_known.rbegin()->second.contains(member.id)) able.insert(member.incarnation);
  }
  return std::make_unique<PoolGroup>(std::move(task), std::move(able));
}

void PoolGroup::Deal(Roster& roster, const Assign& assign, absl::Time /*now*/) {
  if (held_ || Whole()) return;
  stuck_ = true;
  for (auto& [slot, member] : roster.members()) {
    if (!able_.contains(member.incarnation)) continue;
    stuck_ = false;
    if (!member.available()) continue;
    held_ = true;
    return assign(member, task_);
  }
}

int PoolGroup::Fail(const Member& /*member*/) {
  held_ = false;
  return ++failures_;
}

absl::Status PoolGroup::Complete(const Member& /*member*/, Outcome outcome) {
  const auto& given = outcome.result.metrics();
  for (const auto& [name, sum] : task_.pool().sums()) {
    if (!given.contains(name) || !given.at(name).has_figure())
      return absl::InvalidArgumentError("it lacks the figure " + Quoted(name) + ".");
  }
  held_ = false;
  outcomes_.push_back(std::move(outcome));
  return absl::OkStatus();
}

}  // namespace regatta
