#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/core/cohort.h"
#include "coordinator/core/masked_sum.h"
#include "coordinator/core/task_group.h"

namespace regatta {

// A task group for secure aggregation, whose results are summed under masks. Each site first does
// an ordinary task, and keeps the result to itself. The sites that have done so then take the steps
// of a MaskedSum, or of two sums if the total of their weights has to be known first. A site that
// misses a step has dropped out.
//
// Invariant: once too few sites are left, the group is stuck. Its keys and shares are never used
// again.
class MaskedGroup final : public TaskGroup {
 public:
  // `work` is a Describe, Train or Evaluate task, and `order` lists the slots, most preferred
  // first.
  MaskedGroup(const Plan& plan, std::string job_id, v1::Task work, std::vector<uint32_t> order);

  void Deal(Roster& roster, const Assign& assign, absl::Time now) override;
  void Lose(const Member& member, absl::Time /*now*/) override { Fail(member); }
  int Fail(const Member& member) override;
  absl::Status Complete(const Member& member, Outcome outcome) override;
  bool Whole() const override { return hopeless_ || opened() != nullptr; }
  bool Stuck() const override { return stuck_; }
  // A survivor is a site whose masked values arrived, and its outcome has its upload. A site that
  // had nothing to add has an outcome without an upload.
  std::vector<Outcome> Outcomes() const override;
  std::vector<uint32_t> Omitted() const override;

  // Whether the sites' ordinary tasks are over and the sum has begun. From then on the group needs
  // only as many sites as the threshold.
  bool summing() const { return sum_.has_value(); }
  // Null unless the sum is open. It stays null in a finished group if too few sites had anything to
  // add.
  const MaskedSum* opened() const;
  // Under differential privacy, no site is asked for its changes until the round has been charged
  // to the budget, which OnBudgetStored reports.
  bool awaits_budget() const { return sends_changes() && !budget_stored_; }
  void OnBudgetStored() { budget_stored_ = true; }
  // Whether an evaluation has only its means, because a site is missing.
  bool withholds_counts() const { return withholds_counts_; }
  // Names the sites that the group waits for, and says why. Empty if it waits for no particular
  // site.
  std::string WaitingFor(const Roster& roster) const;

 private:
  struct Site {
    // The outcome of the site's ordinary task.
    Outcome outcome;
    // The site's answer to the latest step of the sum.
    std::optional<v1::SumAnswer> answer;
  };

  bool sends_changes() const;
  // For each site that has something to add, the set of sites that it is bound to (see cohort.h).
  std::map<uint32_t, Slots> Offers() const;
  void DealWork(Roster& roster, const Assign& assign, absl::Time now);
  // Hands out the ordinary tasks. Returns whether some site has yet to finish one.
  bool AskForWork(Roster& roster, const Assign& assign);
  void DealStep(Roster& roster, const Assign& assign, absl::Time now);
  void GuardCountsOfLabels(MaskedSum::Answers& chosen, bool everyone);
  size_t AnswersNeeded() const;
  // Whether the current step has too few answers, but the sites still working on it could make up
  // the number.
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
  // When the ordinary tasks, or the current step, were first handed out.
  std::optional<absl::Time> dealt_;
  // Whether every site is asked, because those that `fraction` drew were not enough.
  bool asks_all_ = false;
  // The fewest sites whose values must arrive.
  size_t needed_ = 0;
  std::optional<MaskedSum> sum_;
  bool withholds_counts_ = false;
  bool stuck_ = false;
  bool hopeless_ = false;
};

}  // namespace regatta
