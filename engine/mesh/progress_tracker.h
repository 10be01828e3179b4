#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/job/deal.h"
#include "common/job/evaluation.h"
#include "common/job/plan.h"
#include "common/job/schedule.h"
#include "engine/order/batch_plan.h"
#include "regatta/internal/tracker.pb.h"
#include "regatta/v1/mesh.pb.h"

namespace regatta {

// How far a mesh job has got, and what its next attempt is for: training, or an evaluation. In an
// evaluation the replicas also compare digests, so one comes before each checkpoint, and has no
// test samples unless those are due. Every replica has a tracker, and changes it only on a verdict,
// so all the trackers agree without asking. It does no I/O.
//
// Invariants: each position before the cursor has been trained on once, or is owed. The lines of
// metrics cover every round since `stored_round`, and a checkpoint falls only at the end of a line.
class ProgressTracker {
 public:
  ProgressTracker(Plan plan, v1::DataSummary data, internal::TrackerState state);
  static internal::TrackerState StateAt(const v1::MeshProgress& checkpoint);

  const internal::TrackerState& state() const { return state_; }
  const v1::MeshProgress& progress() const { return state_.progress(); }
  JobCounters counters() const;
  // Whether a Replicate task can go on from here, rather than from its checkpoint.
  bool Suits(const v1::Assignment& assignment) const;

  // Whether the last round has been trained, and no sample is owed.
  bool finished() const;
  // Nothing more is trained until the coordinator has a checkpoint: the job has ended, its shards
  // are to be dealt anew, or too many lines wait to be stored.
  bool halted() const;
  // It is halted, and has nothing to evaluate or to hand over.
  bool idling() const { return halted() && !state_.evaluation_due() && !state_.checkpoint_due(); }
  bool done() const { return finished() && idling(); }
  bool WantsCheckpoint() const { return state_.checkpoint_due() || halted(); }
  bool evaluating() const { return state_.evaluation_due() || WantsCheckpoint(); }
  // Under `fsdp`: whether the shards are stored, and another set of workers is to go on from them.
  bool Disbands() const;
  // Whether `checkpoint.interval` has passed. That goes by this replica's clock, so the replicas
  // must settle it by their votes.
  bool CheckpointIsLate() const;

  // The deal of pooled training samples among all the workers in the attempt's `dealt`.
  Deal DealFor(const v1::Attempt& attempt) const {
    return DealFrom(attempt, progress().position());
  }
  Ranges ShareOf(const v1::Attempt& attempt, const std::string& worker) const;
  // The worker's batches, in a stream whose epochs have `rows` samples. Under `ddp` and `fsdp` its
  // share is one batch, whatever its size.
  BatchPlan BatchesOf(const v1::Attempt& attempt, const std::string& worker, uint64_t rows) const;
  // Under `ddp` and `fsdp`: the worker's shares of up to `steps` steps after this one, if nothing
  // changes.
  Ranges Forecast(const v1::Attempt& attempt, const std::string& worker, uint64_t rows,
                  uint64_t steps) const;
  // The steps of the round after `so_far`, in the learning rate's schedule.
  StepSpan ScheduleAt(const JobCounters& so_far, bool has_end) const;
  // Under `ddp` and `fsdp`.
  uint64_t EpochAt(const JobCounters& so_far) const;
  // The rank's test samples. Empty unless an evaluation is due. The end may lie beyond a site's
  // last sample.
  v1::SampleRange TestShareOf(const v1::Attempt& attempt, int rank) const;

  // Whether the replicas are to apply what they have summed for that verdict.
  bool Applies(const v1::Verdict& verdict) const;
  // Advances by a verdict. `elapsed` is the time since the samples were dealt. If `pooled` is
  // given, it replaces the figures in an evaluation's contributions. Gives whether the new state
  // should be checkpointed.
  bool Commit(const v1::Attempt& attempt, const v1::Verdict& verdict, absl::Duration elapsed,
              absl::Time date, const std::optional<EvaluationSums>& pooled);
  // Ends the last line of metrics here, so that this round can be stored.
  void CloseLine();
  // For a job of one replica: adds the figures that were not yet known when the last line's steps
  // committed, and the time that it took to read them.
  void AddLateFigures(double loss_sum, const v1::MetricSum& gradient_norm, absl::Duration elapsed);

 private:
  const v1::JobSpec& job() const { return plan_.job(); }
  Deal DealFrom(const v1::Attempt& attempt, const v1::DataPosition& position) const;
  // Counts the round, and decides what is due after it.
  void EndRound(uint64_t epoch_before, v1::RoundMetrics& line);
  void CountSamples(const v1::Attempt& attempt, const v1::Verdict& verdict, v1::RoundMetrics& line);
  void Advance(const v1::Attempt& attempt, v1::RoundMetrics& line);
  void NoteOmissions(const v1::Attempt& attempt, v1::RoundMetrics& line);
  // Gives whether the round is to be stored, as the best so far or as the end of an early stop.
  bool CommitEvaluation(const v1::Attempt& attempt, const v1::Verdict& verdict,
                        const std::optional<EvaluationSums>& pooled);

  Plan plan_;
  v1::DataSummary data_;
  internal::TrackerState state_;
  // The size of the closed lines of metrics, in entries. Unlike their size in bytes, that is the
  // same on every replica.
  size_t backlog_ = 0;
};

}  // namespace regatta
