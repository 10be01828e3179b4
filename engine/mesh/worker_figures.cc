#include "engine/mesh/worker_figures.h"

#include <algorithm>
#include <cmath>

#include "common/job/metric_sums.h"

namespace regatta {
namespace {

constexpr int kDepartedRemembered = 16;
// A speed follows a change within about this time, or this many commits.
constexpr double kSpeedSeconds = 1;
constexpr double kSpeedCommits = 20;
// The most by which a script's share may differ from its fair share, as a fraction, before the
// speeds for dealing are revised.
constexpr double kShareTolerance = 0.05;

bool KeepsShares(const Plan& plan) {
  return IsScript(plan.job()) && plan.steps_together() && IsBalanced(plan.job());
}

void ReviseDealtSpeeds(const v1::Attempt& attempt, internal::TrackerState& state) {
  auto& dealt = *state.mutable_dealt_speeds();
  double all_dealt = 0;
  double all_measured = 0;
  for (const std::string& worker : attempt.dealt()) {
    all_dealt += dealt[worker];
    all_measured += SpeedOf(state, worker);
  }
  const auto fair = [&](const std::string& worker) {
    const double due = SpeedOf(state, worker) / all_measured;
    return std::abs(dealt[worker] / all_dealt - due) <= kShareTolerance * due;
  };
  if (std::ranges::all_of(attempt.dealt(), fair)) return;
  dealt.clear();
  for (const std::string& worker : attempt.dealt()) dealt[worker] = SpeedOf(state, worker);
}

}  // namespace

double SpeedOf(const internal::TrackerState& state, const std::string& worker) {
  const auto& workers = state.progress().workers();
  const auto found = std::ranges::find(workers, worker, &v1::JobWorker::id);
  return found == workers.end() ? 0 : found->samples_per_second();
}

double DealtSpeedOf(const Plan& plan, const internal::TrackerState& state,
                    const std::string& worker) {
  if (!KeepsShares(plan)) return SpeedOf(state, worker);
  const auto found = state.dealt_speeds().find(worker);
  return found == state.dealt_speeds().end() ? 0 : found->second;
}

void CreditWorkers(const Plan& plan, const v1::Attempt& attempt, const v1::Verdict& verdict,
                   internal::TrackerState& state) {
  auto& workers = *state.mutable_progress()->mutable_workers();
  for (v1::JobWorker& worker : workers) worker.set_phase("left");
  double longest = 0;
  for (const auto& part : verdict.contributions()) longest = std::max(longest, part.busy_seconds());
  for (int rank = 0; rank < attempt.participants_size(); ++rank) {
    const v1::Contribution& part = verdict.contributions(rank);
    const std::string& id = attempt.participants(rank).replica().worker();
    const auto found = std::ranges::find(workers, id, &v1::JobWorker::id);
    v1::JobWorker& worker = found == workers.end() ? *workers.Add() : *found;
    worker.set_id(id);
    worker.set_phase("training");
    worker.set_precision(part.precision());
    worker.set_samples(worker.samples() + part.samples());
    worker.set_idle_seconds(worker.idle_seconds() + longest - part.busy_seconds());
    if (part.samples() == 0 || part.busy_seconds() <= 0) continue;
    const double speed = static_cast<double>(part.samples()) / part.busy_seconds();
    const double before = worker.samples_per_second();
    const double weight = std::clamp(longest / kSpeedSeconds, 1 / kSpeedCommits, 1.0);
    worker.set_samples_per_second(before == 0 ? speed : before + weight * (speed - before));
  }
  const size_t seats = std::max<size_t>(plan.job().workers().count(), attempt.participants_size());
  while (std::cmp_greater(workers.size(), seats + kDepartedRemembered))
    workers.erase(std::ranges::find(workers, "left", &v1::JobWorker::phase));
  if (KeepsShares(plan)) ReviseDealtSpeeds(attempt, state);
}

void AddNamedFigures(const Plan& plan, const v1::Attempt& attempt, const v1::Verdict& verdict,
                     bool late, internal::TrackerState& state) {
  bool any = false;
  for (int rank = 0; rank < attempt.participants_size(); ++rank) {
    const v1::Contribution& part = verdict.contributions(rank);
    const std::string& worker = attempt.participants(rank).replica().worker();
    for (const auto& [name, sum] : late ? part.late_metrics() : part.metrics()) {
      any = true;
      AddToMean(sum.sum(), sum.weight(), (*state.mutable_line_sums())[name]);
      if (name == kLossMetric)
        AddToMean(sum.sum(), sum.weight(), (*state.mutable_worker_losses())[worker]);
    }
  }
  if (!any) return;
  v1::MeshProgress& progress = *state.mutable_progress();
  *progress.mutable_train_metrics() =
      FiguresOf({state.line_sums().begin(), state.line_sums().end()});
  if (RunsUserCode(plan.job())) progress.set_train_loss(LossAmong(progress.train_metrics()));
  // The line has been stored already if the job was paused there.
  if (state.lines().empty()) return;
  v1::RoundMetrics& line = *state.mutable_lines()->rbegin();
  *line.mutable_train_metrics() = progress.train_metrics();
  line.set_train_loss(progress.train_loss());
  for (v1::UpdateMetrics& update : *line.mutable_updates()) {
    const auto loss = state.worker_losses().find(update.worker());
    if (loss != state.worker_losses().end())
      update.set_train_loss(loss->second.sum() / loss->second.weight());
  }
}

}  // namespace regatta
