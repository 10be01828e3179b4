#pragma once

#include "absl/status/status.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// Returns a Refusal unless the result is a plausible answer to the task. `has_tensors` says whether
// an upload came with the result.
absl::Status CheckResult(const v1::JobSpec& spec, const v1::Task& task,
                         const v1::TaskResult& result, bool has_tensors);

}  // namespace regatta
