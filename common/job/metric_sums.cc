#include "common/job/metric_sums.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace regatta {
namespace {

bool IsMetricName(const std::string& name) {
  return !name.empty() && name.size() <= kMaxMetricNameBytes && Printable(name) == name;
}

}  // namespace

absl::Status CheckMetrics(const v1::TaskResult& result) {
  size_t counts = 0;
  for (const auto& [name, sum] : result.metrics()) {
    const auto refuse = [&figure = name](std::string_view problem) {
      return absl::InvalidArgumentError(absl::StrCat("its figure ", Quoted(figure), " ", problem));
    };
    if (!IsMetricName(name))
      return refuse(
          absl::StrCat("needs a printable name of 1 to ", kMaxMetricNameBytes, " bytes."));
    if (!std::isfinite(sum.weight()) || sum.weight() < 0)
      return refuse("has a weight that is negative or not finite.");
    if (!sum.counts().empty() && !sum.has_figure()) return refuse("has counts but no value.");
    counts += sum.counts_size();
  }
  if (result.metrics().size() <= kMaxMetrics && counts <= kMaxMetricCounts) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "it has ", Counted(result.metrics().size(), "figure"), " with ", Counted(counts, "count"),
      ", and the limits are ", kMaxMetrics, " and ", kMaxMetricCounts, "."));
}

bool AreWithinLimits(const NamedFigures& figures) {
  return figures.size() <= kMaxMetrics && std::ranges::all_of(figures, [](const auto& figure) {
           return IsMetricName(figure.first);
         });
}

absl::Status AddMetrics(const MetricSums& part, MetricSums& total) {
  for (const auto& [name, own] : part) {
    const auto [position, is_new] = total.try_emplace(name, own);
    if (is_new) continue;
    v1::MetricSum& sum = position->second;
    if (sum.counts_size() != own.counts_size() ||
        (own.counts().empty() && !(IsMean(sum) && IsMean(own)))) {
      return absl::FailedPreconditionError(absl::StrCat(
          "the figure ", Quoted(name), " cannot be pooled: it has ",
          Counted(sum.counts_size(), "count"), " on one worker, and ", own.counts_size(),
          " on another. Give it the same number of counts, above zero, whatever the samples."));
    }
    sum.set_sum(sum.sum() + own.sum());
    sum.set_weight(sum.weight() + own.weight());
    for (int i = 0; i < own.counts_size(); ++i) sum.set_counts(i, sum.counts(i) + own.counts(i));
    sum.clear_figure();
  }
  return absl::OkStatus();
}

NamedFigures FiguresOf(const MetricSums& sums) {
  NamedFigures figures;
  for (const auto& [name, sum] : sums) {
    if (sum.has_figure()) figures[name] = sum.figure();
    if (IsMean(sum) && sum.weight() > 0) figures[name] = sum.sum() / sum.weight();
  }
  return figures;
}

double LossAmong(const NamedFigures& figures) {
  const auto loss = figures.find(kLossMetric);
  return loss == figures.end() ? NAN : loss->second;
}

}  // namespace regatta
