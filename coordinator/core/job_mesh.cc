// The part of Job that follows a mesh.
#include <algorithm>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/evaluation.h"
#include "coordinator/core/job.h"
#include "coordinator/core/ledger.h"
#include "coordinator/core/mesh_ledger.h"

namespace regatta {
namespace {

// A mesh may commit hundreds of times a second.
constexpr absl::Duration kEventPeriod = absl::Seconds(2);

}  // namespace

absl::Status Job::Record(const v1::RecordRequest& request, Upload upload, absl::Time now) {
  ASSIGN_OR_RETURN(const v1::Task task, FindTask(request.ref()));
  if (!task.has_replicate() || !progress_) {
    return absl::InvalidArgumentError("only a replica has progress to record.");
  }
  const v1::MeshProgress& report = request.progress();
  if (const absl::Status sound = CheckReport(spec(), report); !sound.ok()) {
    return Reject(request.ref(), sound, now);
  }
  // Until this generation has committed, it may yet go on from another version.
  if (report.version().generation() != record_.generation()) return absl::OkStatus();
  const Progress base = *progress_;
  Follow(WithReport(spec(), base, report), now);
  if (upload == nullptr || report.round() <= base.round()) return absl::OkStatus();
  if (storing_) return absl::UnavailableError("another checkpoint is being stored.");
  absl::StatusOr<Commit> commit = CommitOfCheckpoint(spec(), base, request, std::move(upload));
  if (!commit.ok()) return Reject(request.ref(), commit.status(), now);
  commit->progress.mutable_owners()->Assign(owners_.begin(), owners_.end());
  for (v1::JobWorker& worker : *commit->progress.mutable_workers()) {
    worker.set_device(crew_.DeviceOf(worker.id()));
  }
  Send(*std::move(commit));
  storing_ = true;
  return absl::OkStatus();
}

void Job::Follow(Progress reported, absl::Time now) {
  if (live_ && OrderOf(reported.version()) <= OrderOf(live_->version())) return;
  const Progress& live = live_.emplace(std::move(reported));
  // Rounds that are trained again after a rollback do not show that a failure has passed.
  const bool further = live.round() > furthest_round_;
  furthest_round_ = std::max(furthest_round_, live.round());
  if (further) losses_ = 0;
  for (auto& [slot, member] : crew_.members()) {
    const auto worker = std::ranges::find(live.workers(), member.id, &v1::JobWorker::id);
    if (worker == live.workers().end() || worker->phase() == "left") continue;
    crew_.Measure(member.id, worker->samples_per_second(), 1, now);
    crew_.NotePrecision(member.id, Printable(worker->precision(), 16));
    if (further) member.strikes = 0;
  }
  const bool last = live.round() == TotalRounds(spec(), MileageOf(live));
  if (further && (last || now - last_event_ >= kEventPeriod)) {
    last_event_ = now;
    Note("committed", "", DescribeReport(spec(), live));
  }
  if (live.has_eval() && (last || last_event_ == now) &&
      std::exchange(announced_eval_, live.eval().round()) != live.eval().round()) {
    Note("evaluated", "", DescribeEvaluation(live.eval()));
  }
}

}  // namespace regatta
