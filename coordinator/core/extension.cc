#include "coordinator/core/extension.h"

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/class_weights.h"

namespace regatta {
namespace {

// Such as "strategy.fedavg.rounds".
std::string LengthSetting(const Plan& plan) {
  const bool steps = plan.steps_together() || plan.alone;
  const bool epochs = plan.epochs > 0 || (plan.alone && plan.work.epochs > 0);
  const char* unit = epochs ? "epochs" : "steps";
  return absl::StrCat("strategy.", KindOf(plan.job().strategy()), ".", steps ? unit : "rounds");
}

}  // namespace

std::string HowToExtend(const Plan& plan, const std::optional<Progress>& last) {
  if (last && last->stopped() && plan.job().privacy().differential().has_max_epsilon())
    return absl::StrCat(
        "It has spent its privacy budget",
        IsScript(plan.job()) ? ", or its script asked to stop" : "",
        R"(. A new job, with "init_from": "job:ID" in its model, has a budget of its own.)");
  if (last && last->stopped())
    return R"(Its script asked to stop, so go on in a new job, with "init_from": "job:ID" in its model.)";
  if (!last || !IsOutOfPatience(plan.job(), *last))
    return absl::StrCat("To train further, raise its length with --set ", LengthSetting(plan),
                        "=N.");
  const bool at_end = last->round() >= TotalRounds(plan, CountersOf(*last));
  return absl::StrCat(
      "It stopped early, after ", Counted(last->evaluations_without_gain(), "evaluation"),
      " without a gain. To train further, raise evaluation.patience above that, or remove it with "
      "--set evaluation.patience=null",
      at_end ? ", and raise " + LengthSetting(plan) : "", ".");
}

absl::Status CheckGoesOn(const Plan& before, const Plan& after, const Progress& stored,
                         bool must_train) {
  if (const absl::Status fit = CheckFiguresFit(after.job(), stored.data()); !fit.ok())
    return absl::InvalidArgumentError(fit.message());
  const bool was_over = stored.round() == LastRound(before, stored);
  const bool shortened = after.rounds < before.rounds || after.epochs < before.epochs;
  if (stored.round() < LastRound(after, stored) || (was_over && !must_train && !shortened))
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("with these settings the job would still end at round ", stored.round(),
                   " or before. ", HowToExtend(after, stored)));
}

}  // namespace regatta
