#pragma once

#include <optional>
#include <set>
#include <vector>

#include "coordinator/core/task_group.h"

namespace regatta {

// The tasks that follow a script's last round. Each ready member lets its script run to its end,
// and one of them does so as the main script. The group waits for a lost member if it was the main
// one. It also waits a while for a lost site that took part in the last round, because no other
// worker has that site's files.
//
// Invariant: at most one member holds the main task. Its result is the only outcome.
class FinishGroup final : public TaskGroup {
 public:
  FinishGroup(const v1::JobSpec& spec, const Progress& last);

  void Deal(Roster& roster, const Assign& assign, absl::Time now) override;
  void Lose(const Member& member, absl::Time /*now*/) override { Release(member); }
  int Fail(const Member& member) override { return Release(member) ? ++main_failures_ : 0; }
  absl::Status Complete(const Member& member, Outcome outcome) override;
  bool Whole() const override { return MembersAreDone() && sites_.empty(); }
  bool MayOmitRest(const Roster& /*roster*/, absl::Duration elapsed) const override {
    return MembersAreDone() && elapsed >= deadline_;
  }
  std::vector<uint32_t> Omitted() const override { return {sites_.begin(), sites_.end()}; }
  std::vector<Outcome> Outcomes() const override { return outcomes_; }

 private:
  bool MembersAreDone() const { return !outcomes_.empty() && !awaits_members_; }
  // Takes back the member's task, and returns whether it was the main task.
  bool Release(const Member& member);

  v1::Task task_;
  // The slots of the sites that have yet to finish.
  std::set<uint32_t> sites_;
  absl::Duration deadline_;
  std::optional<uint32_t> main_slot_;
  int main_failures_ = 0;
  // The incarnations of the members that have finished.
  std::set<uint64_t> finished_;
  // Whether some member had yet to finish at the last call of Deal.
  bool awaits_members_ = true;
  std::vector<Outcome> outcomes_;
};

}  // namespace regatta
