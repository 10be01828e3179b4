#include "common/job/output_counts.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "common/job/encoding.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

using Class = v1::OutputCounts::Class;
using Quantiles = v1::OutputCounts::Quantiles;
using Target = v1::OutputCounts::Target;

// With k quantiles, the share of the scores below any value is right to 1 / 2k, however they are
// spread. So the AUC is right to 1 / k.
constexpr size_t kSiteQuantiles = 1024;
// Workers that share their data send every score, up to this many positive and this many negative
// ones over all the classes. The AUC then does not depend on who evaluated what.
constexpr size_t kPooledScores = kSiteQuantiles * kMaxAucClasses;

// The same as the default of a worker's --min-rows.
constexpr uint64_t kFewestOfClass = 10;

double Real(uint64_t count) { return static_cast<double>(count); }

bool Asks(const v1::JobSpec& job, std::string_view name) {
  return std::ranges::count(job.evaluation().metrics(), name) > 0;
}

Quantiles QuantilesOf(std::vector<float> scores, size_t most) {
  std::ranges::sort(scores);
  Quantiles quantiles;
  quantiles.set_samples(scores.size());
  const size_t count = std::min(most, scores.size());
  for (size_t i = 0; i < count; ++i)
    quantiles.add_scores(scores[(2 * i + 1) * scores.size() / (2 * count)]);
  return quantiles;
}

// The chance that a sample of the class scores above another, with ties as halves.
std::optional<double> AucOf(const Class& counts) {
  struct Point {
    float score;
    double weight;
    bool positive;
  };
  std::vector<Point> points;
  for (const bool positive : {true, false}) {
    for (const Quantiles& part : positive ? counts.positives() : counts.negatives()) {
      for (const float score : part.scores()) {
        if (std::isnan(score)) return NAN;
        points.push_back({score, Real(part.samples()) / part.scores_size(), positive});
      }
    }
  }
  std::ranges::stable_sort(points, {}, &Point::score);
  double positives = 0;
  double negatives = 0;
  double ordered_pairs = 0;
  for (auto point = points.begin(); point != points.end();) {
    double tied_positives = 0;
    double tied_negatives = 0;
    for (const float score = point->score; point != points.end() && point->score == score; ++point)
      (point->positive ? tied_positives : tied_negatives) += point->weight;
    ordered_pairs += tied_positives * (negatives + tied_negatives / 2);
    positives += tied_positives;
    negatives += tied_negatives;
  }
  if (positives == 0 || negatives == 0) return std::nullopt;
  return ordered_pairs / (positives * negatives);
}

double Share(uint64_t part, uint64_t whole) { return whole == 0 ? 0 : Real(part) / Real(whole); }

// Each figure's values: one for each class, or for each target.
std::map<std::string, std::vector<double>> ValuesOf(const v1::OutputCounts& counts) {
  std::map<std::string, std::vector<double>> values;
  for (const Class& one : counts.classes()) {
    const bool unseen = one.actual() + one.predicted() == 0;
    if (unseen && counts.classes_size() > 1 && !counts.multi_label()) continue;
    values["precision"].push_back(Share(one.hits(), one.predicted()));
    values["recall"].push_back(Share(one.hits(), one.actual()));
    values["f1"].push_back(Share(2 * one.hits(), one.actual() + one.predicted()));
    if (const std::optional<double> auc = AucOf(one)) values["auc"].push_back(*auc);
  }
  for (const Target& one : counts.targets()) {
    values["mae"].push_back(one.absolute_error() / Real(counts.samples()));
    values["rmse"].push_back(std::sqrt(one.squared_error() / Real(counts.samples())));
    const double of_constant = one.squared_error() == 0 ? 1 : 0;
    values["r2"].push_back(one.squared_deviation() == 0
                               ? of_constant
                               : 1 - one.squared_error() / one.squared_deviation());
  }
  return values;
}

// Chan's rule, which loses no digits where the mean is large beside the spread.
void AddTarget(const Target& part, double share, double samples_before, Target& total) {
  const double distance = part.mean() - total.mean();
  total.set_absolute_error(total.absolute_error() + part.absolute_error());
  total.set_squared_error(total.squared_error() + part.squared_error());
  total.set_mean(total.mean() + distance * share);
  total.set_squared_deviation(total.squared_deviation() + part.squared_deviation() +
                              distance * distance * samples_before * share);
}

}  // namespace

OutputCounter::OutputCounter(const v1::JobSpec& job, v1::Column target)
    : job_(job),
      target_(std::move(target)),
      wants_classes_(std::ranges::any_of(kClassMetrics, std::bind_front(Asks, std::cref(job)))),
      wants_scores_(Asks(job, "auc")) {}

void OutputCounter::Count(size_t index, bool actual, bool predicted, double score) {
  if (index == scores_.size()) {
    scores_.emplace_back();
    counts_.add_classes();
  }
  Class& counts = *counts_.mutable_classes(static_cast<int>(index));
  counts.set_actual(counts.actual() + (actual ? 1 : 0));
  counts.set_predicted(counts.predicted() + (predicted ? 1 : 0));
  counts.set_hits(counts.hits() + (actual && predicted ? 1 : 0));
  // A NaN cannot be sorted. The loss shows it.
  if (wants_scores_ && !std::isnan(score))
    (actual ? scores_[index].positives : scores_[index].negatives)
        .push_back(static_cast<float>(score));
}

void OutputCounter::AddClass(std::span<const float> outputs, int64_t label) {
  // PyTorch's losses ignore such a sample.
  if (label < 0) return;
  counts_.set_samples(counts_.samples() + 1);
  if (outputs.size() <= 2) {
    const double margin = outputs.back() - (outputs.size() == 2 ? double{outputs[0]} : 0.0);
    return Count(0, label == 1, margin > 0, margin);
  }
  const auto best = std::ranges::max_element(outputs);
  // Under a softmax, a class's score is the logarithm of its probability.
  double normaliser = 0;
  if (wants_scores_ && job_.loss() != "bce" && job_.loss() != "mse") {
    double others = 0;
    for (auto output = outputs.begin(); output != outputs.end(); ++output)
      others += output == best ? 0 : std::exp(double{*output} - *best);
    normaliser = *best + std::log1p(others);
  }
  for (size_t i = 0; i < outputs.size(); ++i)
    Count(i, std::cmp_equal(i, label), &outputs[i] == &*best, outputs[i] - normaliser);
}

void OutputCounter::AddTargets(std::span<const float> outputs, std::span<const double> targets) {
  const double before = Real(counts_.samples());
  counts_.set_samples(counts_.samples() + 1);
  counts_.set_multi_label(wants_classes_);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (wants_classes_) Count(i, targets[i] >= 0.5, outputs[i] > 0, outputs[i]);
    const double predicted = job_.loss() == "bce" ? 1 / (1 + std::exp(-double{outputs[i]}))
                                                  : outputs[i] * SpreadOf(target_) + target_.mean();
    Target one;
    one.set_absolute_error(std::abs(predicted - targets[i]));
    one.set_squared_error(one.absolute_error() * one.absolute_error());
    one.set_mean(targets[i]);
    if (before == 0) counts_.add_targets();
    AddTarget(one, 1 / (before + 1), before, *counts_.mutable_targets(static_cast<int>(i)));
  }
}

v1::OutputCounts OutputCounter::Finish() && {
  for (int i = 0; wants_scores_ && i < counts_.classes_size(); ++i) {
    const size_t most = IsLocal(job_) ? kSiteQuantiles : kPooledScores / scores_.size();
    *counts_.mutable_classes(i)->add_positives() =
        QuantilesOf(std::move(scores_[i].positives), most);
    *counts_.mutable_classes(i)->add_negatives() =
        QuantilesOf(std::move(scores_[i].negatives), most);
  }
  return std::move(counts_);
}

absl::Status AddCounts(const v1::OutputCounts& part, v1::OutputCounts& total) {
  if (part.samples() == 0) return absl::OkStatus();
  if (total.samples() == 0) {
    total = part;
    return absl::OkStatus();
  }
  if (part.classes_size() != total.classes_size() || part.targets_size() != total.targets_size())
    return absl::FailedPreconditionError("the workers' models have other numbers of outputs.");
  for (int i = 0; i < part.classes_size(); ++i) {
    const Class& own = part.classes(i);
    Class& sum = *total.mutable_classes(i);
    sum.set_actual(sum.actual() + own.actual());
    sum.set_predicted(sum.predicted() + own.predicted());
    sum.set_hits(sum.hits() + own.hits());
    sum.mutable_positives()->MergeFrom(own.positives());
    sum.mutable_negatives()->MergeFrom(own.negatives());
  }
  const double before = Real(total.samples());
  total.set_samples(total.samples() + part.samples());
  for (int i = 0; i < part.targets_size(); ++i) {
    AddTarget(part.targets(i), Share(part.samples(), total.samples()), before,
              *total.mutable_targets(i));
  }
  return absl::OkStatus();
}

bool HasScarceClass(const v1::OutputCounts& counts) {
  const auto scarce = [](uint64_t samples) { return samples > 0 && samples < kFewestOfClass; };
  return std::ranges::any_of(counts.classes(), [&](const Class& one) {
    return scarce(one.actual()) || scarce(counts.samples() - one.actual());
  });
}

void AddFigures(const v1::JobSpec& job, const v1::OutputCounts& counts, NamedFigures& figures) {
  if (counts.samples() == 0) return;
  for (const auto& [name, values] : ValuesOf(counts)) {
    if (!Asks(job, name)) continue;
    double sum = 0;
    for (const double value : values) sum += value;
    figures[name] = sum / Real(values.size());
  }
}

}  // namespace regatta
