#pragma once

#include <deque>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/core/task_group.h"

namespace regatta {

// A round of training under the `balanced` partition. Nobody's share is fixed beforehand: members
// lease short runs of the round's samples as fast as they train them, and the runs shrink towards
// the end, so that all finish together even if a speed is unknown or changes.
//
// Invariant: every sample of the round is in exactly one place: the pool, or one share.
class BalancedGroup final : public TaskGroup {
 public:
  // `task` is the Train task that every share starts from. `samples` is not empty.
  BalancedGroup(v1::Task task, const v1::SampleRange& samples, uint64_t batch_size);

  void Deal(Roster& roster, const Assign& assign, absl::Time now) override;
  void Lose(const Member& member, absl::Time /*now*/) override { Fail(member); }
  int Fail(const Member& member) override;
  absl::Status Complete(const Member& member, Outcome outcome) override;
  absl::StatusOr<v1::LeaseResponse> Lease(Roster& roster, const Member& member, uint32_t sequence,
                                          absl::Time now) override;
  bool Whole() const override { return pool_.empty() && shares_.empty(); }
  std::vector<Outcome> Outcomes() const override;

 private:
  // What one worker is training on. If the worker is lost, the share waits for it to return and go
  // on from its snapshot, until the others run out of work.
  struct Share {
    v1::Task task;
    std::string worker;
    // The incarnation of the worker that is training the share. Zero while the share waits.
    uint64_t holder = 0;
    std::vector<v1::SampleRange> ranges;
    // Whether the holder has been told that it gets no more ranges.
    bool closed = false;
    // When the holder began the last range. Unset if part of it may have been trained before.
    std::optional<absl::Time> began;
    bool resumed = false;
  };

  std::list<Share>::iterator Held(const Member& member);
  // How many samples the member should take next; zero if the round ends sooner without it.
  uint64_t LeaseSize(const Roster& roster, const Member& member, absl::Time now) const;
  // The next range for the member, out of the pool.
  std::optional<v1::SampleRange> Take(const Roster& roster, const Member& member, absl::Time now);

  v1::Task task_;
  uint64_t total_;
  uint64_t batch_size_;
  std::deque<v1::SampleRange> pool_;
  uint64_t pooled_;
  std::list<Share> shares_;
  uint64_t shares_made_ = 0;
  std::vector<Outcome> outcomes_;
};

}  // namespace regatta
