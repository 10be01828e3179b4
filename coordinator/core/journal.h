#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/core/disk_op.h"

namespace regatta {

// A job's record, how far it has got, and its log: all that it has on disk or is to have there. It
// does no I/O; what it wants stored goes to `outbox`.
//
// Invariants:
// - `progress()` is only ever what the disk reported, so a hub round shows once it is stored.
// - A generation has at most one unanswered operation that changes `progress()`.
class Journal {
 public:
  // How soon the record is saved after a lesser change, or after a failure to save it.
  static constexpr absl::Duration kSaveDelay = absl::Seconds(1);

  // `seed` is random, and new in each process.
  Journal(JobRecord record, std::optional<Progress> progress, uint64_t seed,
          std::vector<DiskOp>& outbox);

  const Plan& plan() const { return plan_; }
  const JobRecord& record() const { return record_; }
  // A change is stored by the next Save or Restore.
  JobRecord& record() { return record_; }
  uint64_t generation() const { return record_.generation(); }
  uint64_t generation_id() const;
  // Begins a new generation, and stops waiting for what the previous one asked of the disk.
  void NextGeneration();

  // The latest stored round.
  const std::optional<Progress>& progress() const { return progress_; }
  // A mesh's latest report, which is usually ahead of the latest stored round.
  const std::optional<Progress>& reported() const { return reported_; }
  void set_reported(std::optional<Progress> reported) { reported_ = std::move(reported); }
  const std::optional<Progress>& latest() const { return reported_ ? reported_ : progress_; }
  // Whether all that is left is for the job's scripts to run to their end.
  bool finishing() const {
    return progress_ && progress_->finish_due() && !progress_->evaluation_due() &&
           progress_->round() == LastRound(plan_, *progress_);
  }
  // The description of the job's data. The first members agree on it, and it is stored with round
  // 0.
  const std::optional<v1::DataSummary>& data() const { return data_; }
  void set_data(v1::DataSummary data) { data_ = std::move(data); }
  absl::Time last_checkpoint() const { return last_checkpoint_; }

  // These add to the job's log.
  void Note(std::string_view kind, std::string_view worker, std::string_view text,
            std::string_view actor = "");
  void NoteOutput(const std::string& worker, const std::vector<std::string>& lines);

  // These store the record.
  void Save();
  void SaveSoon(absl::Time now);
  void SaveIfDue(absl::Time now);
  bool save_pending() const { return save_at_ != absl::InfiniteFuture(); }

  // Asks for a Restore, Commit, SaveEvaluation, SpendBudget or SaveOutputs.
  void Store(decltype(DiskOp::action) action);
  // Whether the operation passed to Store has yet to be answered.
  bool storing() const { return storing_; }
  // Takes the disk's answer. Returns whether `op` was of a kind that Store asks for.
  bool OnDiskDone(const DiskOp& op, const DiskResult& result, absl::Time now);

  // Fills in the parts of `status` that come from the record and the latest round.
  void Describe(v1::JobStatus& status) const;

 private:
  void Send(decltype(DiskOp::action) action);
  v1::LogEntry Entry(std::string_view kind, std::string_view worker, std::string_view text) const;
  void NoteStored(const DiskOp& op, absl::Time now);

  JobRecord record_;
  Plan plan_;
  std::optional<Progress> progress_;
  std::optional<Progress> reported_;
  std::optional<v1::DataSummary> data_;
  uint64_t seed_;
  std::vector<DiskOp>& outbox_;
  bool storing_ = false;
  absl::Time save_at_ = absl::InfiniteFuture();
  absl::Time last_checkpoint_;
};

}  // namespace regatta
