// How many of a site's rows a job trains on, and whether its --min-rows allows that.
#pragma once

#include "absl/status/status.h"
#include "common/job/plan.h"

namespace regatta {

// The PermissionDenied error for too few rows. It does not say how many rows there are, since a
// count of one or two is a fact about those rows.
absl::Status BelowFloor(std::string_view what, uint32_t min_rows, std::string_view remedy);

// The most rows that the whole job reads, out of `rows` training rows.
double RowsDrawnOn(const Plan& plan, size_t rows);
// PermissionDenied if the job would read fewer than `min_rows` rows.
absl::Status CheckTrainingFloor(const Plan& plan, size_t rows, uint32_t min_rows);
// The same check for `ddp` and `fsdp`. There, how many of a site's `rows` the job reads depends on
// the other sites' sizes, so this runs once those are agreed. Its error is FailedPrecondition.
absl::Status CheckShareOfSteps(const Plan& plan, const v1::DataSummary& agreed, uint64_t rows,
                               uint32_t min_rows);

// Removes the gradient's norm from `result` if it covers fewer than `min_rows` rows. That can
// happen because the norm is measured in only some steps.
void WithholdGradientNorm(uint32_t min_rows, v1::TaskResult& result);

}  // namespace regatta
