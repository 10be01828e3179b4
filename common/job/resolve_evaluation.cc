// The part of ResolveJob for `evaluation` and `class_weights`.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/output_counts.h"
#include "common/job/resolve_parts.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr std::array<std::string_view, 4> kBetterLow = {"loss", "perplexity", "mae", "rmse"};
constexpr std::array<std::string_view, 6> kBetterHigh = {"accuracy",  "auc",    "f1",
                                                         "precision", "recall", "r2"};

bool Among(const auto& names, std::string_view name) { return std::ranges::count(names, name) > 0; }

std::vector<std::string> ChoiceOfMetrics() {
  std::vector<std::string> names(kClassMetrics.begin(), kClassMetrics.end());
  names.insert(names.end(), kTargetMetrics.begin(), kTargetMetrics.end());
  return names;
}

void ResolveHoldout(const Section& evaluation, const v1::JobSpec& job) {
  const v1::Data& data = job.data();
  const bool own_split = data.has_builtin() || data.has_idx() || data.tokens().has_test_path() ||
                         data.text().has_test_path() || data.csv().has_test_path() ||
                         data.hdf5().has_test_path() || data.hdf5().has_test_inputs() ||
                         data.image_folder().has_test_path() ||
                         data.sample_folder().has_test_path() || data.dataset().has_test_path() ||
                         data.dataset().has_test_split();
  if (!own_split) {
    evaluation.Number("holdout", 0.2, kBelowOne);
  } else {
    evaluation.Require(!evaluation.Has("holdout"), "holdout",
                       "this data has its own test split. Remove it.");
  }
}

void ResolveMetrics(const Section& evaluation, const v1::JobSpec& job) {
  if (RunsUserCode(job) && !job.model().has_huggingface()) {
    return evaluation.Forbid({"metrics"},
                             "your own code makes its figures. Remove it, and return them from "
                             "evaluate, with regatta.Pooled for one such as F1.");
  }
  const std::vector<std::string> known = ChoiceOfMetrics();
  const bool of_text = IsLanguageModel(job) || job.model().has_huggingface();
  for (const std::string& name : job.evaluation().metrics()) {
    // Every evaluation has these, where they apply.
    if (name == kLossMetric || name == kAccuracyMetric || (of_text && name == kPerplexityMetric))
      continue;
    evaluation.Require(!of_text, "metrics",
                       absl::StrCat("a language model has no ", Quoted(name), ". Remove it."));
    evaluation.Require(Among(known, name), "metrics",
                       absl::StrCat(Quoted(name), " is not known. ", SuggestChoice(name, known)));
  }
}

void ResolveBest(const Section& best, v1::JobSpec& job) {
  best.Default("metric", kLossMetric);
  const std::string metric = job.evaluation().best().metric();
  best.Text("metric", metric, kMaxMetricNameBytes);
  if (job.model().has_huggingface())
    best.Word("metric", {kLossMetric, kAccuracyMetric, kPerplexityMetric});
  if (!RunsUserCode(job)) {
    std::vector<std::string> choices = {kLossMetric, kAccuracyMetric};
    for (const std::string& name :
         IsLanguageModel(job) ? std::vector<std::string>{kPerplexityMetric} : ChoiceOfMetrics())
      choices.push_back(name);
    best.Word("metric", choices);
    if (Among(ChoiceOfMetrics(), metric) && !Among(job.evaluation().metrics(), metric))
      job.mutable_evaluation()->add_metrics(metric);
  }
  best.Require(best.Has("mode") || Among(kBetterLow, metric) || Among(kBetterHigh, metric), "mode",
               absl::StrCat("is needed for ", Quoted(metric), R"(: "min" or "max".)"));
  best.Default("mode", Among(kBetterHigh, metric) ? "max" : "min");
  best.Word("mode", {"min", "max"});
}

}  // namespace

void ResolveEvaluation(const Section& evaluation, v1::JobSpec& job) {
  const double every = evaluation.Number("every_rounds", 1, {.high = kCount.high});
  evaluation.Check("max_batches", kCount);
  evaluation.Check("patience", kCount);
  evaluation.Require(every > 0 || !evaluation.Has("patience"), "patience",
                     "with an every_rounds of 0 there is only one evaluation. Raise that.");
  if (evaluation.Has("best")) ResolveBest(evaluation.Enter("best"), job);
  ResolveMetrics(evaluation, job);
  if (!IsScript(job) || job.model().has_huggingface()) ResolveHoldout(evaluation, job);
}

void ResolveClassWeights(const Section& root, const v1::JobSpec& job) {
  root.Require(!RunsUserCode(job) && job.loss() != "model", "class_weights",
               "your own code has the loss. Remove it, and weigh the classes there.");
  root.Require(!IsLanguageModel(job), "class_weights", "a language model has no classes.");
  const auto& weights = job.class_weights().list_value().values();
  const auto is_weight = [](const google::protobuf::Value& weight) {
    return weight.has_number_value() && weight.number_value() >= 0 && weight.number_value() <= 1e9;
  };
  const auto counts = [](const google::protobuf::Value& weight) {
    return weight.number_value() > 0;
  };
  root.Require(
      BalancesClasses(job) ||
          (std::ranges::all_of(weights, is_weight) && std::ranges::any_of(weights, counts)),
      "class_weights",
      R"(must be "balanced", or a list with a number from 0 to 1e9 for each class, such as [1, 5].)");
}

}  // namespace regatta
