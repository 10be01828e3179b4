// How rank 0 ends a launch, in its results folder.
#pragma once

#include <string>
#include <vector>

#include "common/results/attachments.h"
#include "worker/launch/checkpoint_folder.h"

namespace regatta {

// A script's `run.out_dir`, which is within the launch's folder of checkpoints.
inline Path ScriptFolderOf(const internal::LaunchOrder& order) {
  return std::filesystem::absolute(order.out()) / kCheckpointsFolder / "out";
}

// A digest of the data and of the starting weights.
std::string DataDigestOf(const internal::LaunchRecord& record);

// What rank 0 needs in order to write a launch's summary and results.
struct LaunchEnd {
  const internal::LaunchOrder& order;
  const Plan& plan;
  const CheckpointFolder& folder;
  ResultsFolder& results;
  // The name of each rank's device.
  const std::vector<std::string>& devices;

  // Writes the summary of a launch that has stopped early, and can go on from `record`.
  absl::Status WritePaused(const internal::LaunchRecord& record, const std::string& reason) const;
  // FailedPrecondition, with a summary that says so, if the last evaluation is NaN.
  absl::Status CheckSound() const;
  // Writes the results of the latest checkpoint and of the best one. Gives the last lines to print.
  absl::StatusOr<std::string> WriteResults(const Attachments& attachments) const;
};

}  // namespace regatta
