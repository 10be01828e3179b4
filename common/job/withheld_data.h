// How a private job's sites agree on their data without telling its sizes or its statistics.
#pragma once

#include "absl/status/statusor.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// What a site says of its `own` data: only its form, with 1 for any count. FailedPrecondition if
// the job would need to hear which classes or categories the site has.
absl::StatusOr<v1::DataSummary> WithholdStatistics(const v1::JobSpec& job,
                                                   const v1::DataSummary& own);

// Under differential privacy no sum follows, so the job gives the numeric columns their scales.
// FailedPrecondition names those that it leaves out.
absl::Status ApplyGivenScales(const v1::JobSpec& job, v1::Table& table);

}  // namespace regatta
