#include "coordinator/core/mesh_ledger.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "common/job/evaluation.h"
#include "common/tensor/stream.h"
#include "coordinator/core/ledger.h"

namespace regatta {
namespace {

constexpr size_t kMaxReportBytes = 1 << 20;
// Before this much training, the speeds still show which workers were slow to warm up.
constexpr double kSecondsBeforeAdvice = 5;

// Under an even deal, each worker's time goes with the inverse of its speed.
std::string AdviseMesh(const Plan& plan, const v1::MeshProgress& report) {
  if (report.train_seconds() < kSecondsBeforeAdvice) return "";
  std::vector<double> speeds;
  for (const v1::JobWorker& worker : report.workers()) {
    if (worker.phase() != "left" && worker.samples_per_second() > 0) {
      speeds.push_back(worker.samples_per_second());
    }
  }
  double idle_share = 0;
  for (const double speed : speeds) {
    idle_share += (1 - std::ranges::min(speeds) / speed) / static_cast<double>(speeds.size());
  }
  return Advise(plan, speeds, report.train_seconds(), idle_share);
}

}  // namespace

Progress WithReport(const Plan& plan, Progress stored, const v1::MeshProgress& report) {
  stored = WithMeshProgress(std::move(stored), report);
  stored.set_advice(AdviseMesh(plan, report));
  stored.set_finish_due(IsScript(plan.job()) && stored.round() == LastRound(plan, stored));
  return stored;
}

absl::Status CheckReport(const Plan& plan, const v1::MeshProgress& report) {
  const auto named = [](const v1::JobWorker& worker) { return CheckId(worker.id()).ok(); };
  const auto between_workers = [](const v1::MeshProgress::Heal& heal) {
    return CheckId(heal.worker()).ok() && CheckId(heal.source()).ok();
  };
  // A job may run past its planned last round only to train samples that lost workers left
  // untrained.
  const bool open_ended = plan.epochs > 0 || (plan.sync_every > 0 && !IsLocal(plan.job()));
  if ((!open_ended && report.round() > TotalRounds(plan)) ||
      std::cmp_greater(report.omissions_size(), plan.job().workers().count()) ||
      !AreWithinLimits(report.train_metrics()) || !AreWithinLimits(report.eval().metrics()) ||
      report.ByteSizeLong() > kMaxReportBytes || !std::ranges::all_of(report.workers(), named) ||
      !std::ranges::all_of(report.heals(), between_workers)) {
    return Refusal(Rejection::kInvalid, "its figures are impossible.");
  }
  return absl::OkStatus();
}

absl::StatusOr<Commit> CommitOfCheckpoint(const Plan& plan, const Progress& base,
                                          const v1::RecordRequest& request, Upload upload) {
  Commit commit{.spec = plan.job(),
                .base = base,
                .updates = {{std::move(upload)}},
                .progress = WithReport(plan, base, request.progress()),
                .metrics = {}};
  uint64_t round = base.round();
  uint64_t samples = base.samples();
  for (const v1::RoundMetrics& line : request.metrics()) {
    if (line.round() <= round) continue;
    if (!AreWithinLimits(line.train_metrics()))
      return Refusal(Rejection::kInvalid, "its figures are impossible.");
    round = line.round();
    samples += line.samples();
    commit.earlier.push_back(line);
  }
  if (round != commit.progress.round() || samples != commit.progress.samples()) {
    return Refusal(Rejection::kInvalid, "its metrics do not follow on from the last checkpoint.");
  }
  commit.metrics = std::move(commit.earlier.back());
  commit.earlier.pop_back();
  commit.progress.set_checkpoint_round(round);
  commit.progress.set_unscheduled(IsUnscheduled(plan.job(), request.progress()));
  return commit;
}

std::string DescribeReport(const Plan& plan, const Progress& live) {
  const auto present = std::ranges::count_if(
      live.workers(), [](const v1::JobWorker& worker) { return worker.phase() != "left"; });
  const std::string figures = DescribeTraining(live.train_loss(), live.train_metrics());
  return absl::StrFormat("%s %d of %d on %s: %s so far%s", plan.steps_together() ? "step" : "round",
                         live.round(), LastRound(plan, live), Counted(present, "worker"),
                         Counted(live.samples(), "sample"),
                         figures.empty() ? "" : ", training " + figures);
}

}  // namespace regatta
