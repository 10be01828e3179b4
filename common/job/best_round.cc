#include "common/job/best_round.h"

#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"
#include "common/job/evaluation.h"

namespace regatta {
namespace {

std::string JudgedBy(const v1::EvalResult& eval) {
  return eval.judged_by().empty() ? kLossMetric : eval.judged_by();
}

// Lower is better. NaN if the evaluation lacks the figure.
double CostOf(const v1::EvalResult& eval) {
  if (eval.judged_by().empty()) return eval.loss();
  const auto figure = eval.metrics().find(eval.judged_by());
  if (figure == eval.metrics().end() || !WhyUnsound(eval).empty()) return NAN;
  return eval.higher_is_better() ? -figure->second : figure->second;
}

}  // namespace

bool IsBetter(const v1::EvalResult& eval, const v1::EvalResult& best) {
  return eval.round() > 0 && std::isfinite(CostOf(eval)) &&
         (best.round() == 0 || CostOf(eval) < CostOf(best));
}

std::string DescribeCriterion(const v1::EvalResult& eval) {
  return absl::StrCat(eval.higher_is_better() ? "highest " : "lowest ", JudgedBy(eval));
}

std::string WhyUnjudged(const v1::JobSpec& job, const v1::EvalResult& eval,
                        const v1::EvalResult& best) {
  const bool needs_best = job.evaluation().has_best() || job.evaluation().has_patience();
  if (!needs_best || eval.round() == 0 || best.round() > 0 ||
      eval.metrics().contains(JudgedBy(eval)) || !WhyUnsound(eval).empty())
    return "";
  std::set<std::string> names;
  for (const auto& [name, value] : eval.metrics()) names.insert(name);
  return absl::StrCat(
      "evaluation.best: the evaluation has no figure ", Quoted(JudgedBy(eval)),
      JudgedBy(eval) == "auc" && !IsScript(job) ? ", as its test samples are all of one class" : "",
      ". Submit it again, with evaluation.best.metric set to one of ", absl::StrJoin(names, ", "),
      ".");
}

std::string DescribeEarlyStop(const v1::JobStatus& status) {
  const std::string evaluations = Counted(status.evaluations_without_gain(), "evaluation");
  if (!status.has_best_eval()) return evaluations + " in a row had no finite figure";
  return absl::StrCat(evaluations, " in a row did not beat the ",
                      DescribeCriterion(status.best_eval()), ", of round ",
                      status.best_eval().round());
}

}  // namespace regatta
