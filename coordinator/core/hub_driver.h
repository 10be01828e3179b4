#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "common/job/evaluation.h"
#include "coordinator/core/dispatcher.h"
#include "coordinator/core/masked_group.h"
#include "coordinator/core/round_driver.h"
#include "coordinator/core/task_group.h"

namespace regatta {

// Drives the work whose results come to the coordinator, one TaskGroup at a time. A hub job does
// all its work this way. A mesh job uses this driver only to get its starting weights and to let
// its scripts finish.
//
// Invariants:
// - A member holds a piece only of the open group.
// - Which group opens follows from the stored round, or from the group that has just closed.
// - A round with noise is counted on the disk before anything can open its sum.
class HubDriver final : public RoundDriver {
 public:
  HubDriver(Journal& journal, Roster& roster, Dispatcher& dispatcher)
      : plan_(journal.plan()), journal_(journal), roster_(roster), dispatcher_(dispatcher) {}

  bool Quorate(const v1::Quorum& quorum, uint32_t least) const override;
  absl::Status Advance(const Moment& moment) override;
  void Abandon() override;
  std::string_view Phase() const override;
  uint64_t RoomNeeded(uint64_t refused_bytes) const override;

  // The open group, or null. It is there whenever a member holds a piece.
  TaskGroup* group() const { return group_.get(); }
  // The updates of a round that clients are scoring.
  std::vector<Update> UnscoredUpdates() const {
    return unscored_ ? unscored_->updates : std::vector<Update>();
  }
  // Empty unless a masked sum waits for particular sites.
  std::string WaitingFor() const { return masked_ == nullptr ? "" : masked_->WaitingFor(roster_); }
  // Restarts the open group's deadline from `now`.
  void RestartDeadline(absl::Time now) { patience_from_ = now; }

 private:
  void Open(absl::Time now);
  // Asks for the group's results to be stored. If they must first be scored or pooled, it opens the
  // group that does so instead.
  absl::Status Close(absl::Time now);
  void OpenMasked(std::unique_ptr<MaskedGroup> group);
  // Whether the next work is a round of training that would exceed the job's `max_epsilon`.
  bool IsOutOfBudget() const;
  absl::Status EndForBudget(Progress progress);
  void PayForRound(const Progress& progress);
  absl::Status CloseStatistics();
  absl::Status CloseTraining(absl::Time now);
  EvaluationSums SumMaskedEvaluation(std::vector<Outcome>& outcomes);
  void NoteUnshared(const MaskedSum& sum);
  absl::Status CloseEvaluation(const Progress& progress);
  void CloseFinish(const Progress& progress);
  Commit CommitOfGroup(absl::Time now);
  void DropGroup();

  const Plan& plan_;
  Journal& journal_;
  Roster& roster_;
  Dispatcher& dispatcher_;

  std::unique_ptr<TaskGroup> group_;
  // Points to `group_` if that is a MaskedGroup, and is null otherwise.
  MaskedGroup* masked_ = nullptr;
  // Set while the open round has yet to be charged to the privacy budget. It is the value that the
  // job's `private_rounds` must reach before the round is released.
  std::optional<uint64_t> unpaid_;
  bool told_of_unshared_ = false;
  // A trained round, kept here while the open group scores its updates.
  std::optional<Commit> unscored_;
  // An evaluation's sums, kept here while a PoolGroup computes metrics from their counts.
  std::optional<EvaluationSums> unpooled_;
  absl::Time opened_;
  // The group's deadline runs from here.
  absl::Time patience_from_;
};

}  // namespace regatta
