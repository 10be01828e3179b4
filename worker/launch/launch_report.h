// The status, progress lines and profile that a launch writes.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "engine/mesh/progress_tracker.h"
#include "regatta/internal/launch.pb.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

// The status for summary.json, as of a checkpoint. `devices` has the name of each rank's device.
v1::JobStatus StatusOfLaunch(const Plan& plan, const internal::LaunchRecord& record,
                             const std::vector<std::string>& devices);

// Lines for stderr. DescribeLaunchEvaluation is empty unless the latest round has been evaluated.
std::string DescribeLaunchProgress(const Plan& plan, const ProgressTracker& tracker);
std::string DescribeLaunchEvaluation(const v1::MeshProgress& progress);

// One rank's figures, for --profile.
struct LaunchProfile {
  // Each of these three has an entry for each round.
  std::vector<double> seconds;
  std::vector<double> waiting_seconds;
  std::vector<uint64_t> samples;
  // The peak memory with the data loaded, before the model is built.
  uint64_t idle_bytes = 0;

  void Add(absl::Duration round, absl::Duration waited, uint64_t round_samples);
  absl::Status Write(const internal::LaunchOrder& order, uint64_t peak_bytes) const;
};

}  // namespace regatta
