#pragma once

#include "engine/mesh/archive.h"
#include "worker/launch/checkpoint_folder.h"

namespace regatta {

// Puts a launch's checkpoints into its folder, while training waits.
class LaunchArchive final : public Archive {
 public:
  // Only rank 0 has a folder, and stores anything. `record` and `start` are what the launch begins
  // with.
  LaunchArchive(CheckpointFolder* folder, internal::LaunchRecord record, TensorSource start)
      : folder_(folder), record_(std::move(record)), start_(std::move(start)) {}

  absl::StatusOr<TensorSource> Fetch() override { return std::exchange(start_, {}); }
  // A launch reports only to its user, and the rank prints that progress itself.
  void Report(const v1::MeshProgress& /*progress*/) override {}

  absl::Status Amend(const internal::TrackerState& state) override {
    if (!record_.tracker().evaluation_due() || state.evaluation_due()) return absl::OkStatus();
    *record_.mutable_tracker() = state;
    return folder_->AddEvaluation(record_);
  }

  absl::Status Store(const internal::TrackerState& state, TensorSource /*tensors*/) override {
    *record_.mutable_tracker() = state;
    return folder_->Add(record_);
  }

  Path spool() const override { return folder_ == nullptr ? Path() : folder_->Scratch(); }

  ArchiveStanding standing() const override {
    const uint64_t round = record_.tracker().progress().round();
    return {.stored_round = round, .offered_round = round};
  }

 private:
  CheckpointFolder* folder_;
  // The record of the latest checkpoint.
  internal::LaunchRecord record_;
  TensorSource start_;
};

}  // namespace regatta
