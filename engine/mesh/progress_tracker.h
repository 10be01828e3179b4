#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/job/deal.h"
#include "regatta/internal/tracker.pb.h"
#include "regatta/v1/mesh.pb.h"

namespace regatta {

// How far a mesh job has got, and what its next attempt is for: training, or a review, in which the
// replicas compare digests and perhaps evaluate. Every replica has one, and changes it only on a
// verdict, so all agree without asking. It does no I/O.
//
// Invariants: each position before the cursor has been trained on once, or is owed. `lines` cover
// every round since `stored_round`, and a checkpoint falls only at the end of one.
class ProgressTracker {
 public:
  ProgressTracker(v1::JobSpec spec, v1::DataSummary data, internal::TrackerState state);
  static internal::TrackerState StateAt(const v1::MeshProgress& checkpoint);

  const internal::TrackerState& state() const { return state_; }
  const v1::MeshProgress& progress() const { return state_.progress(); }
  // Whether a Replicate task can go on from here, rather than from its checkpoint.
  bool Suits(const v1::Assignment& assignment) const;

  // Whether the last round has been trained, and no sample is owed.
  bool finished() const;
  // Nothing more is trained until the coordinator has a checkpoint: the job has ended, its shards
  // are to be dealt anew, or too many lines wait to be stored.
  bool halted() const;
  bool WantsCheckpoint() const { return state_.checkpoint_due() || halted(); }
  bool reviewing() const { return state_.evaluation_due() || WantsCheckpoint(); }
  // The shards are stored, and other workers are to go on from them.
  bool Disbands() const;
  // By this replica's clock, so it is a matter for a vote.
  bool CheckpointIsLate() const;

  // Of pooled training samples.
  Ranges ShareOf(const v1::Attempt& attempt, const std::string& worker) const;
  // Empty unless an evaluation is due. The end may lie beyond a site's last sample.
  v1::SampleRange TestShareOf(const v1::Attempt& attempt, int rank) const;

  // `elapsed` is the deal's time. Gives whether the new state should be checkpointed.
  bool Commit(const v1::Attempt& attempt, const v1::Verdict& verdict, absl::Duration elapsed,
              absl::Time date);
  // Ends the last line of metrics here, so that this round can be stored.
  void CloseLine();
  // For a course of one replica: loss that the last line's steps committed without, and the time
  // that it took to learn it.
  void AddLateLoss(double loss_sum, absl::Duration elapsed);
  // For a caller that stores the lines itself: all but the last, which may yet change.
  std::vector<v1::RoundMetrics> TakeEarlierLines();

 private:
  double SpeedOf(const std::string& worker) const;
  // Under `ddp` and `fsdp`.
  uint64_t EpochsDone() const;
  Deal DealFor(const v1::Attempt& attempt) const;
  void CommitRound(const v1::Attempt& attempt, const v1::Verdict& verdict, v1::RoundMetrics& line);
  void Advance(const v1::Attempt& attempt, v1::RoundMetrics& line);
  void Credit(const v1::Attempt& attempt, const v1::Verdict& verdict);
  void NoteOmissions(const v1::Attempt& attempt, v1::RoundMetrics& line);
  // Gives whether the round is the best so far.
  bool CommitReview(const v1::Attempt& attempt, const v1::Verdict& verdict);

  v1::JobSpec spec_;
  v1::DataSummary data_;
  internal::TrackerState state_;
  // The entries of the closed lines. Unlike their bytes, that is the same on every replica.
  size_t backlog_ = 0;
};

}  // namespace regatta
