#pragma once

#include <vector>

#include "common/rpc/metrics.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

// `jobs` are the queued and the running ones; a job's series end with it.
void AddClusterMetrics(const std::vector<v1::JobStatus>& jobs,
                       const std::vector<v1::WorkerStatus>& workers, Metrics& metrics);

}  // namespace regatta
