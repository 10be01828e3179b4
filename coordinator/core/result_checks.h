#pragma once

#include "absl/status/status.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// A Refusal unless the result, with or without tensors, could be that of the task.
absl::Status CheckResult(const v1::JobSpec& spec, const v1::Task& task,
                         const v1::TaskResult& result, bool has_tensors);

}  // namespace regatta
