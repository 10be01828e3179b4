#include "common/job/class_weights.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/output_counts.h"
#include "common/job/readings.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

absl::Status Unfit(std::string_view setting, std::string_view problem) {
  return absl::FailedPreconditionError(absl::StrCat(setting, ": ", problem));
}

absl::Status CheckMetricFits(const v1::JobSpec& job, const v1::DataSummary& data,
                             const std::string& name) {
  const bool real_labels = data.targets() > 0;
  const bool of_classes = std::ranges::count(kClassMetrics, name) > 0;
  // Under "bce", a list of labels says which of several classes a sample is of.
  if (real_labels && (name == kAccuracyMetric || (of_classes && job.loss() != "bce"))) {
    return Unfit(
        "evaluation",
        Quoted(name) + " is for classes, and the labels are numbers. Use mae, rmse or r2.");
  }
  if (!real_labels && std::ranges::count(kTargetMetrics, name) > 0) {
    return Unfit("evaluation", Quoted(name) +
                                   " is for numbers, and the labels are classes. Use "
                                   "auc, f1, precision or recall.");
  }
  if (name == "auc" && OutputsOf(job, data) > kMaxAucClasses) {
    return Unfit("evaluation",
                 absl::StrCat("auc takes at most ", kMaxAucClasses, " classes, and the data has ",
                              OutputsOf(job, data), ". Use f1."));
  }
  return absl::OkStatus();
}

}  // namespace

void JoinClassCounts(const Sites& sites, v1::DataSummary& agreed) {
  agreed.clear_class_counts();
  std::map<std::string_view, int> places;
  for (int i = 0; i < agreed.class_names_size(); ++i) places[agreed.class_names(i).key()] = i;
  auto& counts = *agreed.mutable_class_counts();
  for (const auto& [name, site] : sites) {
    for (int own = 0; own < site.class_counts_size(); ++own) {
      counts.Resize(static_cast<int>(std::min<size_t>(agreed.classes(), kMaxClasses)), 0);
      const int place = own < site.class_names_size() ? places[site.class_names(own).key()] : own;
      if (place < counts.size()) counts[place] += site.class_counts(own);
    }
  }
}

std::vector<double> ClassWeightsOf(const v1::JobSpec& job, const v1::DataSummary& data) {
  std::vector<double> weights;
  for (const google::protobuf::Value& weight : job.class_weights().list_value().values())
    weights.push_back(weight.number_value());
  if (!BalancesClasses(job)) return weights;
  const auto& counts = data.class_counts();
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  const auto present = static_cast<double>(counts.size() - std::ranges::count(counts, 0));
  // A site that joins later may have a class that the first ones lacked.
  for (const uint64_t count : counts)
    weights.push_back(count == 0 ? 1 : total / (present * static_cast<double>(count)));
  return weights;
}

void NoteOrderOfClasses(const v1::JobSpec& job, v1::DataSummary& agreed) {
  const auto one_sided = [](const std::string& name) {
    return name != "auc" && std::ranges::count(kClassMetrics, name) > 0;
  };
  const bool scored = std::ranges::any_of(job.evaluation().metrics(), one_sided);
  if (agreed.class_names_size() != 2 || !DeclaredClasses(job).empty() ||
      (!scored && !job.class_weights().has_list_value()))
    return;
  agreed.add_notes(absl::StrCat(
      scored ? "f1, precision and recall are those of" : "the second of class_weights is that of",
      " the class ", Quoted(agreed.class_names(1).spelling()), ". If you mean ",
      Quoted(agreed.class_names(0).spelling()), ", put it last in ", SourceName(job), ".classes"));
}

absl::Status CheckFiguresFit(const v1::JobSpec& job, const v1::DataSummary& data) {
  const v1::Evaluation& evaluation = job.evaluation();
  if (data.test_samples() == 0 &&
      (evaluation.has_patience() || evaluation.has_best() || !evaluation.metrics().empty())) {
    return Unfit("evaluation",
                 "its metrics, best and patience need test samples, and the job has none, or too "
                 "few for its workers' --min-rows. Give it some, or remove those settings.");
  }
  if (RunsUserCode(job)) return absl::OkStatus();
  for (const std::string& name : evaluation.metrics())
    RETURN_IF_ERROR(CheckMetricFits(job, data, name));
  RETURN_IF_ERROR(CheckMetricFits(job, data, evaluation.best().metric()));
  if (!job.has_class_weights()) return absl::OkStatus();
  if (data.targets() > 0) return Unfit("class_weights", "the labels are no classes. Remove it.");
  const size_t given = ClassWeightsOf(job, data).size();
  if (given == data.classes()) return absl::OkStatus();
  return Unfit("class_weights",
               absl::StrCat("has ", Counted(given, "weight"), ", and the data has ", data.classes(),
                            " classes. `validate --data-dir` shows their order."));
}

}  // namespace regatta
