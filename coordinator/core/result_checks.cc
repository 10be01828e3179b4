#include "coordinator/core/result_checks.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/job/agreement.h"
#include "common/job/metric_sums.h"
#include "common/job/traits.h"
#include "common/tensor/stream.h"
#include "coordinator/core/clients.h"

namespace regatta {
namespace {

// Far above any real data set, and low enough that sums and products of them cannot overflow.
constexpr uint64_t kMaxSamples = uint64_t{1} << 40;
constexpr int kMaxSampleDimensions = 16;
constexpr int kMaxNotes = 32;
constexpr uint32_t kMaxSchedulers = 256;
// Far above any real weight, and low enough that a sum of weights stays finite.
constexpr double kMaxWeightPerSample = 1e200;

// Checks the fields that only the user's own code reports.
absl::Status CheckOwnFigures(const v1::Task& task, const v1::TaskResult& result) {
  if (const absl::Status fit = CheckMetrics(result); !fit.ok())
    return Refusal(Rejection::kInvalid, fit.message());
  if (!task.has_train()) return absl::OkStatus();
  for (const auto& [name, sum] : result.metrics()) {
    if (!IsMean(sum)) return Refusal(Rejection::kInvalid, "a training figure must be a mean.");
    if (name == kLossMetric && !std::isfinite(sum.sum()))
      return Refusal(Rejection::kNonFinite, "its loss is NaN or infinite.");
  }
  const double weight = result.weight_per_sample();
  if (std::isnan(weight) || weight < 0 || weight > kMaxWeightPerSample)
    return Refusal(Rejection::kInvalid, "its weight is negative or not finite.");
  // Bounding each index also bounds the size of the union over all workers.
  if (std::cmp_greater(result.batch_schedulers_size(), kMaxSchedulers) ||
      std::ranges::any_of(result.batch_schedulers(),
                          [](uint32_t i) { return i >= kMaxSchedulers; })) {
    return Refusal(Rejection::kInvalid, absl::StrCat("a scheduler must be among the first ",
                                                     kMaxSchedulers, " attached objects."));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckResult(const v1::JobSpec& spec, const v1::Task& task,
                         const v1::TaskResult& result, bool has_tensors) {
  const bool sends_update = spec.has_privacy() ? !IsMasked(spec) : result.samples() > 0;
  if (!task.finish().main() && !task.has_sum() &&
      has_tensors != (task.has_initialize() || (task.has_train() && sends_update))) {
    return Refusal(Rejection::kInvalid,
                   has_tensors ? "it should not carry tensors." : "it carries no tensors.");
  }
  if (task.has_train() && !std::isfinite(result.loss_sum())) {
    return Refusal(Rejection::kNonFinite, "its loss is NaN or infinite.");
  }
  const v1::DataSummary& data = result.data();
  if (std::max({result.samples(), data.train_samples(), data.test_samples()}) > kMaxSamples ||
      data.shape_size() > kMaxSampleDimensions || data.ByteSizeLong() > kMaxSummaryBytes ||
      data.notes_size() > kMaxNotes ||
      result.correct() > result.samples() * LabelsPerSample(spec) ||
      !std::isfinite(result.samples_per_second())) {
    return Refusal(Rejection::kInvalid, "its figures are impossible.");
  }
  RETURN_IF_ERROR(CheckOwnFigures(task, result));
  return CheckScores(spec, task, result);
}

}  // namespace regatta
