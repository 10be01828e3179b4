// How many of a site's rows a job trains on, and whether its --min-rows allows that.
#pragma once

#include "absl/status/status.h"
#include "common/job/plan.h"

namespace regatta {

// PermissionDenied. It does not say how many there are, which for one or two is a fact about those
// rows.
absl::Status BelowFloor(std::string_view what, uint32_t min_rows, std::string_view remedy);

// The most that the whole job reads of so many training rows.
double RowsDrawnOn(const Plan& plan, size_t rows);
// PermissionDenied if that is too few.
absl::Status CheckTrainingFloor(const Plan& plan, size_t rows, uint32_t min_rows);
// How many of a site's `rows` a job of joined steps reads depends on the other sites' sizes, so
// this comes once they are agreed. Its error is FailedPrecondition.
absl::Status CheckShareOfSteps(const Plan& plan, const v1::DataSummary& agreed, uint64_t rows,
                               uint32_t min_rows);

// The gradient's norm is measured in only some steps, so it may be about too few rows.
void WithholdGradientNorm(uint32_t min_rows, v1::TaskResult& result);

}  // namespace regatta
