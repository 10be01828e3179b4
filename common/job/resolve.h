#pragma once

#include "absl/status/status.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// Fills in every default and checks every value. InvalidArgument names the first field at fault.
// Resolving a resolved job changes nothing.
absl::Status ResolveJob(v1::JobSpec& job);

}  // namespace regatta
