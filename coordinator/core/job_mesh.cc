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
// How long a job that is to stop waits for replicas that it has lost touch with.
constexpr absl::Duration kReplicaPatience = absl::Seconds(10);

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
  // Until this generation has committed, it may yet go on from another version, unless it stops.
  const bool stopped = stop_ && report.paused();
  if (report.version().generation() != record_.generation() && !stopped) return absl::OkStatus();
  const Progress base = *progress_;
  // A peer that missed the last verdict may have stopped a step earlier, and within this one's last
  // line. That checkpoint then stands.
  if (stopped && upload != nullptr && report.round() > base.round() &&
      !CommitOfCheckpoint(spec(), base, request, upload).ok())
    return absl::OkStatus();
  Follow(WithReport(spec(), base, report), now);
  if (stop_ && stopped) stop_->round = std::max(stop_->round.value_or(0), report.round());
  // A checkpoint that was stored during its evaluation.
  const bool evaluated =
      report.round() == base.round() && base.evaluation_due() && !report.evaluation_due();
  if (!evaluated && (upload == nullptr || report.round() <= base.round())) return absl::OkStatus();
  if (storing_) return absl::UnavailableError("another checkpoint is being stored.");
  if (evaluated) {
    Send(SaveEvaluation{WithReport(spec(), base, report), spec().checkpoint().keep()});
    storing_ = true;
    return absl::OkStatus();
  }
  absl::StatusOr<Commit> commit = CommitOfCheckpoint(spec(), base, request, std::move(upload));
  if (!commit.ok()) return Reject(request.ref(), commit.status(), now);
  NameShards(commit->progress);
  for (v1::JobWorker& worker : *commit->progress.mutable_workers()) {
    worker.set_device(crew_.DeviceOf(worker.id()));
  }
  Send(*std::move(commit));
  storing_ = true;
  return absl::OkStatus();
}

void Job::Follow(Progress reported, absl::Time now) {
  if (live_ && OrderOf(reported.version()) <= OrderOf(live_->version())) return;
  NameShards(reported);
  const Progress& live = live_.emplace(std::move(reported));
  // Rounds that are trained again after a rollback do not show that a failure has passed.
  const bool further = live.round() > furthest_round_;
  furthest_round_ = std::max(furthest_round_, live.round());
  if (further) NoteAdvance();
  for (auto& [slot, member] : crew_.members()) {
    const auto worker = std::ranges::find(live.workers(), member.id, &v1::JobWorker::id);
    if (worker == live.workers().end() || worker->phase() == "left") continue;
    crew_.Measure(member.id, worker->samples_per_second(), 1, now);
    crew_.NotePrecision(member.id, Printable(worker->precision(), 16));
    if (further) member.strikes = member.shortages = 0;
  }
  const bool last = live.round() == TotalRounds(spec(), CountersOf(live));
  if (further && (last || now - last_event_ >= kEventPeriod)) {
    last_event_ = now;
    Note("committed", "", DescribeReport(spec(), live));
  }
  if (live.has_eval() && (last || last_event_ == now) &&
      std::exchange(announced_eval_, live.eval().round()) != live.eval().round()) {
    Note("evaluated", "", DescribeEvaluation(live.eval()));
  }
}

void Job::FollowQuorum(const v1::Quorum& quorum) {
  const bool same_number = quorum.generation() == record_.generation();
  if (quorum.generation() > record_.generation() ||
      (same_number && quorum.generation_id() != generation_id())) {
    // Workers heard of a generation that never reached the disk, or that a backup lacks.
    record_.set_generation(quorum.generation());
    Restart("the lighthouse knows a later generation");
  } else if (term_ && same_number && quorum.term() != *term_ && !(stop_ && stop_->had_replicas)) {
    Restart(IsSharded(spec()) ? "its workers changed, and shard the last checkpoint anew"
                              : "the mesh lost every replica that had its latest round");
  }
}

void Job::StopAfterCheckpoint(const PendingStop& stop) {
  // What a sharded mesh has trained is gone with any of its workers.
  const size_t needed = IsSharded(spec()) ? spec().workers().min() : 1;
  if (!running() || !IsMesh(spec()) || !progress_ || crew_.size() < needed || room_ > 0)
    return Stop(stop.state, stop.reason, stop.actor);
  if (!stop_) stop_ = stop;
  stop_->state = stop.state;
  stop_->reason = stop.reason;
  stop_->actor = stop.actor;
}

void Job::StopIfStored(absl::Time now) {
  if (!stop_) return;
  const bool replicas = std::ranges::any_of(crew_.members(), [](const auto& entry) {
    return entry.second.task && entry.second.task->has_replicate();
  });
  if (replicas || !stop_->since) stop_->replica_seen = now;
  const absl::Time since = stop_->since.value_or(now);
  stop_->since = since;
  stop_->had_replicas |= replicas;
  const uint64_t stored = progress_ ? progress_->round() : 0;
  const uint64_t reached = live_ ? live_->round() : stored;
  const bool done = stop_->round && stored >= std::max(reached, *stop_->round);
  const bool gone =
      !replicas && (stop_->had_replicas || now - stop_->replica_seen >= kReplicaPatience);
  const bool late = now - since >= FromProto(spec().timeouts().stall());
  if (storing_ || !(done || gone || late)) return;
  const PendingStop stop = *stop_;
  if (stored < reached)
    Note("rolled_back", "",
         absl::StrCat("no replica could store round ", reached, ". Going back to round ", stored,
                      "."));
  Stop(stop.state, stop.reason, stop.actor);
}

}  // namespace regatta
