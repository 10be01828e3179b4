#include "common/job/row_floor.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/job/deal.h"
#include "common/job/metric_sums.h"

namespace regatta {

absl::Status BelowFloor(std::string_view what, uint32_t min_rows, std::string_view remedy) {
  return absl::PermissionDeniedError(absl::StrCat(what, " fewer than ", min_rows,
                                                  " of this site's rows. ", remedy,
                                                  ", or have the site lower its --min-rows."));
}

double RowsDrawnOn(const Plan& plan, size_t rows) {
  if (plan.work.epochs > 0 || plan.epochs > 0) return static_cast<double>(rows);
  const uint32_t shards = plan.has_owners ? 1 : plan.job().workers().count();
  return std::min(static_cast<double>(rows), static_cast<double>(plan.work.steps) *
                                                 plan.job().batch_size() * shards *
                                                 static_cast<double>(plan.rounds));
}

absl::Status CheckTrainingFloor(const Plan& plan, size_t rows, uint32_t min_rows) {
  if (rows == 0 || RowsDrawnOn(plan, rows) >= min_rows) return absl::OkStatus();
  return BelowFloor("the job would train on", min_rows,
                    "Raise data.limit or the steps, lower evaluation.holdout");
}

absl::Status CheckShareOfSteps(const Plan& plan, const v1::DataSummary& agreed, uint64_t rows,
                               uint32_t min_rows) {
  if (!IsLocal(plan.job()) || !plan.steps_together() || plan.epochs > 0 || rows == 0 ||
      SiteShare(plan.job(), agreed.train_samples(), rows, plan.rounds).begin() >= min_rows)
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      BelowFloor("the job would train on", min_rows, "Raise the steps").message());
}

void WithholdGradientNorm(uint32_t min_rows, v1::TaskResult& result) {
  const auto norm = result.metrics().find(kGradientNormMetric);
  if (norm != result.metrics().end() && norm->second.weight() < min_rows)
    result.mutable_metrics()->erase(kGradientNormMetric);
}

}  // namespace regatta
