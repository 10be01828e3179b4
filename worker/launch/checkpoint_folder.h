#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/tensor_file.h"
#include "regatta/internal/launch.pb.h"

namespace regatta {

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

  // FailedPrecondition if another launch is using it.
  static absl::StatusOr<CheckpointFolder> Open(const Path& out);

  // Makes the latest intact checkpoint the one to go on from, with a warning for each damaged one.
  // InvalidArgument if they are not of the job, data and starting weights in `own`.
  absl::StatusOr<std::optional<Checkpoint>> Resume(const internal::LaunchRecord& own);

  // Where the next checkpoint's tensors are to be written.
  Path Scratch() const { return folder_ / "next.part"; }
  // `lines` are those before the record's own that have not been added yet.
  absl::Status Add(internal::LaunchRecord record, const std::vector<v1::RoundMetrics>& lines);

  // Writes the model and the metrics of the latest checkpoint into `staging`.
  absl::Status Export(const Path& staging) const;

 private:
  CheckpointFolder(Path folder, File lock) : folder_(std::move(folder)), lock_(std::move(lock)) {}

  Path PathOf(uint64_t round, const char* extension) const;
  // Latest first.
  std::vector<uint64_t> Rounds() const;
  absl::StatusOr<internal::LaunchRecord> ReadRecord(uint64_t round) const;
  absl::StatusOr<TensorReader> Verify(const internal::LaunchRecord& record) const;
  void Remove(uint64_t round) const;
  void Prune() const;

  Path folder_;
  File lock_;
  internal::LaunchRecord latest_;
};

}  // namespace regatta
