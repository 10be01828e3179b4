#pragma once

#include "absl/status/status.h"
#include "common/job/plan.h"

namespace regatta {

// Fills in every default and checks every value. InvalidArgument names the first field at fault.
// Resolving a resolved job changes nothing.
absl::Status ResolveJob(v1::JobSpec& job);

// For a resolved job that is about to be run: InvalidArgument if its aggregator could not withstand
// a bad update. It is apart from ResolveJob, which also reads the jobs of finished results.
absl::Status CheckAggregator(const Plan& plan);

}  // namespace regatta
