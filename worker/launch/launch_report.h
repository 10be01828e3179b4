// What a launch says of itself.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "engine/mesh/progress_tracker.h"
#include "regatta/internal/launch.pb.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

// For summary.json, as of a checkpoint. `devices` are the ranks' names for theirs.
v1::JobStatus StatusOfLaunch(const Plan& plan, const internal::LaunchRecord& record,
                             const std::vector<std::string>& devices);

// Lines for stderr. The second is empty unless the round has figures.
std::string DescribeLaunchProgress(const Plan& plan, const ProgressTracker& tracker);
std::string DescribeLaunchEvaluation(const v1::MeshProgress& progress);

// One rank's figures, for --profile.
struct LaunchProfile {
  // By round.
  std::vector<double> seconds;
  std::vector<double> waiting_seconds;
  std::vector<uint64_t> samples;
  // With the data loaded, and no model yet.
  uint64_t idle_bytes = 0;

  void Add(absl::Duration round, absl::Duration waited, uint64_t round_samples);
  absl::Status Write(const internal::LaunchOrder& order, uint64_t peak_bytes) const;
};

}  // namespace regatta
