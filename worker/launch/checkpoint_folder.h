#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/results/results_folder.h"
#include "common/tensor/tensor_file.h"
#include "regatta/internal/launch.pb.h"

namespace regatta {

// Two launches are of one job if the second may go on from the first, given the same data.
Claimant ClaimantOf(const internal::LaunchOrder& order);

// The checkpoints of a launch, in `checkpoints/` of its results folder. Only rank 0 has one.
//
// Invariant: round-N.record is published after round-N.safetensors and after its part of the log
// are on disk, so a crash at any moment leaves the checkpoint before it whole.
class CheckpointFolder {
 public:
  struct Checkpoint {
    internal::LaunchRecord record;
    TensorReader tensors;
  };

  // The caller holds the results folder. InvalidArgument if the checkpoints there are no launch's.
  static absl::StatusOr<CheckpointFolder> Open(const Path& out);

  // As ResultsFolder::CheckOwner. If the folder has another job's checkpoints, it also says how
  // that job differs, since the user may have meant to go on from them.
  static absl::Status CheckOwner(const internal::LaunchOrder& order);

  // The description that the checkpoints have, if they are of this job. Otherwise it is empty.
  v1::DataSummary DataOf(const v1::JobSpec& job) const;
  // Makes the latest intact checkpoint the one to go on from, with a warning for each damaged one.
  // InvalidArgument if they are not of the job, data and starting weights in `own`, unless it may
  // `overwrite` them.
  absl::StatusOr<std::optional<Checkpoint>> Resume(const internal::LaunchRecord& own,
                                                   bool overwrite);

  // Where the next checkpoint's tensors are to be written.
  Path Scratch() const { return folder_ / "next.part"; }
  // `lines` are those before the record's own that have not been added yet.
  absl::Status Add(internal::LaunchRecord record, const std::vector<v1::RoundMetrics>& lines);

  const internal::LaunchRecord& latest() const { return latest_; }
  // The checkpoint with the lowest evaluation loss, if any was evaluated.
  std::optional<internal::LaunchRecord> Best() const;
  bool empty() const { return Rounds().empty(); }
  // Writes a checkpoint's model and metrics into `staging`.
  absl::Status Export(const internal::LaunchRecord& record, const Path& staging) const;

 private:
  explicit CheckpointFolder(Path folder) : folder_(std::move(folder)) {}

  Path PathOf(uint64_t round, const char* extension) const;
  // Latest first.
  std::vector<uint64_t> Rounds() const;
  absl::StatusOr<internal::LaunchRecord> ReadRecord(uint64_t round) const;
  absl::StatusOr<TensorReader> Verify(const internal::LaunchRecord& record) const;
  void Remove(uint64_t round) const;
  void Prune() const;

  Path folder_;
  internal::LaunchRecord latest_;
};

}  // namespace regatta
