#pragma once

#include <optional>
#include <set>
#include <vector>

#include "coordinator/core/task_group.h"

namespace regatta {

// After a script's last round: each ready member lets its script run to its end, and one of them
// does so as the main one. A member that is lost is waited for if it was the main one, and for a
// while if it is a site that had a part in the last round, as its files are its own.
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
  // Gives whether it held the main task.
  bool Release(const Member& member);

  v1::Task task_;
  // The slots of the sites that have yet to finish.
  std::set<uint32_t> sites_;
  absl::Duration deadline_;
  std::optional<uint32_t> main_slot_;
  int main_failures_ = 0;
  // By incarnation.
  std::set<uint64_t> finished_;
  // As of the last call of Deal.
  bool awaits_members_ = true;
  std::vector<Outcome> outcomes_;
};

}  // namespace regatta
