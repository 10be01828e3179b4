#include "coordinator/core/mesh_driver.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/evaluation.h"
#include "coordinator/core/mesh_ledger.h"

namespace regatta {
namespace {

// The least time between two logged commits, since a mesh may commit hundreds of times a second.
constexpr absl::Duration kEventPeriod = absl::Seconds(2);
// How long a job that is to stop waits for replicas that it has lost touch with.
constexpr absl::Duration kReplicaPatience = absl::Seconds(10);

// Null unless the worker had a part in the round.
const v1::JobWorker* FindParticipant(const Progress& round, const std::string& id) {
  const auto worker = std::ranges::find(round.workers(), id, &v1::JobWorker::id);
  return worker == round.workers().end() || worker->phase() == "left" ? nullptr : &*worker;
}

// Records the sites that took part in the last round. The job waits a while for their scripts to
// run to their end.
void NameLastSites(Progress& last) {
  last.clear_trained_shards();
  for (int slot = 0; slot < last.owners_size(); ++slot) {
    if (FindParticipant(last, last.owners(slot)) != nullptr) last.add_trained_shards(slot);
  }
}

}  // namespace

// Replicas act on the lighthouse's quorum, so it must be of the job's current generation.
bool MeshDriver::Quorate(const v1::Quorum& quorum, uint32_t least) const {
  return roster_.size() >= least && quorum.formed() &&
         quorum.generation() == journal_.generation() &&
         quorum.generation_id() == journal_.generation_id();
}

absl::Status MeshDriver::Advance(const Moment& moment) {
  const std::optional<Progress>& checkpoint = journal_.progress();
  if (!replicate_ && moment.may_begin && checkpoint) {
    v1::Task& task = replicate_.emplace();
    task.set_model_digest(checkpoint->digest());
    task.mutable_replicate()->set_term(moment.term);
    *task.mutable_replicate()->mutable_checkpoint() = ToMeshProgress(*checkpoint);
  }
  // Replicas that have stopped for a pause are not started again.
  if (!replicate_ || !moment.quorate || ReplicasAreStopping()) return absl::OkStatus();
  const v1::Task& task = *replicate_;
  for (Member* member : roster_.Available()) dispatcher_.Assign(*member, task, moment.now);
  return absl::OkStatus();
}

void MeshDriver::Abandon() {
  replicate_.reset();
  trained_ = false;
  if (wait_ && !plan_.sharded) wait_->had_replicas = false;
}

uint64_t MeshDriver::RoomNeeded(uint64_t refused_bytes) const {
  const std::optional<Progress>& checkpoint = journal_.progress();
  return std::max(refused_bytes, checkpoint ? checkpoint->file_bytes() : 0);
}

std::optional<std::string_view> MeshDriver::FollowQuorum(const v1::Quorum& quorum) {
  const bool same_number = quorum.generation() == journal_.generation();
  if (quorum.generation() > journal_.generation() ||
      (same_number && quorum.generation_id() != journal_.generation_id())) {
    // Workers heard of a generation that never reached the disk, or that a backup lacks.
    journal_.record().set_generation(quorum.generation());
    return "the lighthouse knows a later generation";
  }
  const bool new_term =
      replicate_ && same_number && quorum.term() != replicate_->replicate().term();
  if (!new_term || trained_ || ReplicasAreStopping()) return std::nullopt;
  return plan_.sharded ? "its workers changed, so they go back to the last checkpoint"
                       : "the mesh lost every replica that had its latest round";
}

absl::Status MeshDriver::Record(const v1::RecordRequest& request, Upload upload, absl::Time now) {
  const v1::MeshProgress& report = request.progress();
  RETURN_IF_ERROR(CheckReport(plan_, report));
  // Until this generation has committed a round, the mesh may still go on from another version. So
  // ignore a report of an earlier generation's version, unless the replica has stopped there.
  const bool paused = wait_ && report.paused();
  if (report.version().generation() != journal_.generation() && !paused) return absl::OkStatus();
  const Progress base = journal_.progress().value_or(Progress());
  // A peer that missed the last verdict may have stored a checkpoint one step earlier, in the
  // middle of this report's last line of metrics. The peer's checkpoint then stands.
  if (paused && upload != nullptr && report.round() > base.round() &&
      !CommitOfCheckpoint(plan_, base, request, upload).ok())
    return absl::OkStatus();
  NoteHeals(report);
  Follow(WithReport(plan_, base, report), now);
  if (wait_ && paused) wait_->round = std::max(wait_->round.value_or(0), report.round());
  // Whether this report brings the evaluation of a checkpoint that was stored before its evaluation
  // had ended.
  const bool evaluated =
      report.round() == base.round() && base.evaluation_due() && !report.evaluation_due();
  if (!evaluated && (upload == nullptr || report.round() <= base.round())) return absl::OkStatus();
  if (journal_.storing()) return absl::UnavailableError("another checkpoint is being stored.");
  if (!evaluated) return StoreCheckpoint(base, request, std::move(upload));
  SaveEvaluation save{WithReport(plan_, base, report), plan_.job().checkpoint().keep()};
  trained_ = save.progress.finish_due();
  journal_.Store(std::move(save));
  return absl::OkStatus();
}

absl::Status MeshDriver::StoreCheckpoint(const Progress& base, const v1::RecordRequest& request,
                                         Upload upload) {
  ASSIGN_OR_RETURN(Commit commit, CommitOfCheckpoint(plan_, base, request, std::move(upload)));
  Progress& next = commit.progress;
  roster_.NameShards(next);
  for (v1::JobWorker& worker : *next.mutable_workers()) {
    worker.set_device(roster_.DeviceOf(worker.id()));
  }
  if (next.finish_due()) NameLastSites(next);
  trained_ = next.finish_due() && !next.evaluation_due();
  journal_.Store(std::move(commit));
  return absl::OkStatus();
}

void MeshDriver::NoteHeals(const v1::MeshProgress& report) {
  const std::optional<Progress>& known = journal_.latest();
  for (const v1::MeshProgress::Heal& heal : report.heals()) {
    if (known && OrderOf(heal.version()) > OrderOf(known->version()))
      journal_.Note("healed", heal.worker(), "it took the state of " + heal.source());
  }
}

void MeshDriver::Follow(Progress reported, absl::Time now) {
  const std::optional<Progress>& before = journal_.reported();
  if (before && OrderOf(reported.version()) <= OrderOf(before->version())) return;
  roster_.NameShards(reported);
  journal_.set_reported(reported);
  // Rounds that are trained again after a rollback do not show that a failure has passed.
  const bool further = reported.round() > furthest_round_;
  furthest_round_ = std::max(furthest_round_, reported.round());
  if (further) roster_.NoteAdvance();
  for (auto& [slot, member] : roster_.members()) {
    const v1::JobWorker* worker = FindParticipant(reported, member.id);
    if (worker == nullptr) continue;
    roster_.Measure(member.id, worker->samples_per_second(), 1, now);
    roster_.NotePrecision(member.id, Printable(worker->precision(), 16));
    if (further) member.strikes = member.shortages = 0;
  }
  const bool last = reported.round() == LastRound(plan_, reported);
  if (further && (last || now - last_event_ >= kEventPeriod)) {
    last_event_ = now;
    journal_.Note("committed", "", DescribeReport(plan_, reported));
  }
  if (reported.has_eval() && (last || last_event_ == now) &&
      announced_eval_ != reported.eval().round()) {
    announced_eval_ = reported.eval().round();
    journal_.Note("evaluated", "", DescribeEvaluation(reported.eval()));
  }
}

void MeshDriver::DismissReplicas() {
  Abandon();
  journal_.set_reported(std::nullopt);
  for (auto& [slot, member] : roster_.members()) {
    if (member.replicates()) member.task.reset();
  }
}

bool MeshDriver::CanCheckpoint() const {
  // What a sharded mesh has trained is gone with any of its workers.
  const size_t needed = plan_.sharded ? plan_.job().workers().min() : 1;
  return journal_.progress() && roster_.size() >= needed;
}

void MeshDriver::AwaitCheckpoint() {
  if (!wait_) wait_ = CheckpointWait();
}

bool MeshDriver::EndWait(absl::Time now) {
  if (!wait_) return true;
  CheckpointWait& wait = *wait_;
  const bool replicas = std::ranges::any_of(
      roster_.members(), [](const auto& entry) { return entry.second.replicates(); });
  if (replicas || !wait.since) wait.replica_seen = now;
  const absl::Time since = wait.since.value_or(now);
  wait.since = since;
  wait.had_replicas |= replicas;
  const auto round_of = [](const std::optional<Progress>& progress) {
    return progress ? progress->round() : 0;
  };
  const uint64_t stored = round_of(journal_.progress());
  const uint64_t reached = round_of(journal_.latest());
  const bool done = wait.round && stored >= std::max(reached, *wait.round);
  const bool gone = !replicas && (wait.had_replicas || now - wait.replica_seen >= kReplicaPatience);
  const bool late = now - since >= FromProto(plan_.job().timeouts().stall());
  if (journal_.storing() || !(done || gone || late)) return false;
  if (stored < reached) {
    journal_.Note("rolled_back", "",
                  absl::StrCat("no replica could store round ", reached, ". Going back to round ",
                               stored, "."));
  }
  return true;
}

void MeshDriver::OnStopped() {
  DismissReplicas();
  wait_.reset();
}

}  // namespace regatta
