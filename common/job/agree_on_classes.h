// How sites whose labels differ come to one list of classes.
#pragma once

#include "absl/status/status.h"
#include "common/job/encoding.h"

namespace regatta {

// Sets the class names of `agreed`, and their count. FailedPrecondition if there is more than one
// way to read the sites' labels, with what the job must declare for each.
absl::Status AgreeOnClasses(const v1::JobSpec& job, const Sites& sites, v1::DataSummary& agreed);

// FailedPrecondition unless each of a site's classes has an output.
absl::Status CheckClasses(const v1::JobSpec& job, const v1::DataSummary& agreed,
                          const v1::DataSummary& own);

}  // namespace regatta
