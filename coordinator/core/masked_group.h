#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/core/cohort.h"
#include "coordinator/core/masked_sum.h"
#include "coordinator/core/task_group.h"

namespace regatta {

// Work whose results are summed under masks. Each site first does an ordinary task, and keeps what
// comes of it. Those that have done so then take the steps of a MaskedSum, or of two if the sum of
// their weights has to be known first. A site that misses a step has dropped out.
//
// Invariant: once too few are left, the group is stuck. Its keys and shares are never used again.
class MaskedGroup final : public TaskGroup {
 public:
  // `work` is a Describe, Train or Evaluate task, and `order` has the slots as they are preferred.
  MaskedGroup(const Plan& plan, std::string job_id, v1::Task work, std::vector<uint32_t> order);

  void Deal(Roster& roster, const Assign& assign, absl::Time now) override;
  void Lose(const Member& member, absl::Time /*now*/) override { Fail(member); }
  int Fail(const Member& member) override;
  absl::Status Complete(const Member& member, Outcome outcome) override;
  bool Whole() const override { return hopeless_ || opened() != nullptr; }
  bool Stuck() const override { return stuck_; }
  // Those of the survivors have their uploads. The sites that had nothing to add have none.
  std::vector<Outcome> Outcomes() const override;
  std::vector<uint32_t> Omitted() const override;

  // Whether the sites' own tasks are over. It then needs only the threshold's number of them.
  bool summing() const { return sum_.has_value(); }
  // Null unless the sum is open. A whole group has none if too few sites had anything to add.
  const MaskedSum* opened() const;
  // Under differential privacy, no site is asked for its changes until this is answered.
  bool awaits_budget() const { return sends_changes() && !budget_stored_; }
  void OnBudgetStored() { budget_stored_ = true; }
  // Whether an evaluation has only its means, because a site is missing.
  bool withholds_counts() const { return withholds_counts_; }
  // Empty unless it waits for particular sites.
  std::string WaitingFor(const Roster& roster) const;

 private:
  struct Site {
    // Of its own task.
    Outcome outcome;
    // To the latest task or step.
    std::optional<v1::SumAnswer> answer;
  };

  bool sends_changes() const;
  // Of each site that has something to add: the survivors that it is bound to.
  std::map<uint32_t, Slots> Offers() const;
  void DealWork(Roster& roster, const Assign& assign, absl::Time now);
  // Gives whether some site has yet to do its own task.
  bool AskForWork(Roster& roster, const Assign& assign);
  void DealStep(Roster& roster, const Assign& assign, absl::Time now);
  void GuardCountsOfLabels(MaskedSum::Answers& chosen, bool everyone);
  size_t AnswersNeeded() const;
  // Whether the step in hand has too few answers, and those that still work on it could mend that.
  bool NeedsHolders() const;
  void CloseStep();
  void TakeBackTasks(Roster& roster);

  const Plan& plan_;
  std::string name_;
  v1::Task work_;
  CohortRules rules_;
  absl::Duration deadline_;
  bool weights_first_;
  bool budget_stored_;

  std::map<uint32_t, Site> sites_;
  Slots holders_;
  // When the sites' own tasks, or the step in hand, were first dealt.
  std::optional<absl::Time> dealt_;
  // The sites that `fraction` draws have not been enough.
  bool asks_all_ = false;
  // The fewest whose values must arrive.
  size_t needed_ = 0;
  std::optional<MaskedSum> sum_;
  bool withholds_counts_ = false;
  bool stuck_ = false;
  bool hopeless_ = false;
};

}  // namespace regatta
