#pragma once

#include <map>
#include <vector>

#include "absl/time/time.h"
#include "common/rpc/metrics.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

struct Census {
  std::map<v1::JobState, size_t> counts;
  // The queued and the running jobs, oldest first.
  std::vector<v1::JobStatus> jobs;
  std::vector<v1::WorkerStatus> workers;
};

// `now` is the wall-clock time.
void AddClusterMetrics(const Census& census, absl::Time now, Metrics& metrics);

}  // namespace regatta
