// Whether a job that has stored rounds can go on under changed settings.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "coordinator/core/disk_op.h"

namespace regatta {

// A sentence that tells the user how to train further a job that has succeeded, with `last` as its
// last round.
std::string HowToExtend(const Plan& plan, const std::optional<Progress>& last);

// InvalidArgument if the change would put the job's end at or before `stored`, or if the job's data
// cannot give a figure that it asks for. With `must_train`, there must be a round left.
absl::Status CheckGoesOn(const Plan& before, const Plan& after, const Progress& stored,
                         bool must_train);

}  // namespace regatta
