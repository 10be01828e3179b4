// Named figures, as sums that workers' parts are added to.
#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// The figures that have fields of their own too.
inline constexpr const char* kLossMetric = "loss";
inline constexpr const char* kAccuracyMetric = "accuracy";
inline constexpr const char* kPerplexityMetric = "perplexity";

// The training figures that Regatta adds by itself.
inline constexpr const char* kRateMetric = "lr";
inline constexpr const char* kGradientNormMetric = "grad_norm";

// The limits that hub.proto gives for TaskResult's `metrics`.
inline constexpr size_t kMaxMetrics = 256;
inline constexpr size_t kMaxMetricNameBytes = 64;
inline constexpr size_t kMaxMetricCounts = 65536;

using MetricSums = std::map<std::string, v1::MetricSum>;
using NamedFigures = google::protobuf::Map<std::string, double>;

inline bool IsMean(const v1::MetricSum& sum) { return sum.counts().empty() && !sum.has_figure(); }

// Adds terms that come to `sum` and weigh `weight`.
inline void AddToMean(double sum, double weight, v1::MetricSum& mean) {
  mean.set_sum(mean.sum() + sum);
  mean.set_weight(mean.weight() + weight);
}

// InvalidArgument unless the result's metrics are within the limits, and all counts come with a
// figure.
absl::Status CheckMetrics(const v1::TaskResult& result);

// Whether the figures are within the limits on their number and their names.
bool AreWithinLimits(const NamedFigures& figures);

// Adds `part` to `total`. Counts that have been added to others lose their figure, which must be
// worked out again. FailedPrecondition if a name is a mean in only one of the two, or if its lists
// of counts differ in length.
absl::Status AddMetrics(const MetricSums& part, MetricSums& total);

// The value of each sum. It leaves out means that have no weight, and counts that have no figure.
NamedFigures FiguresOf(const MetricSums& sums);

// The figure named "loss". NaN if there is none.
double LossAmong(const NamedFigures& figures);

}  // namespace regatta
