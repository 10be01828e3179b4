#include "coordinator/core/job.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/evaluation.h"
#include "common/job/traits.h"
#include "coordinator/core/clients.h"
#include "coordinator/core/finish_stage.h"
#include "coordinator/core/ledger.h"
#include "coordinator/core/plan.h"
#include "coordinator/core/pool_stage.h"

namespace regatta {
namespace {

// A worker that has missed more generations than this has nothing worth keeping.
constexpr int kGenerationsRemembered = 16;
constexpr const char* kPausedByUser = "a user paused it";

absl::Status Impossible(const JobRecord& record, std::string_view action) {
  return absl::FailedPreconditionError(absl::StrCat("job ", record.id(), " cannot be ", action,
                                                    ": its state is ", StateName(record.state()),
                                                    "."));
}

}  // namespace

Job::Job(JobRecord record, std::optional<Progress> progress, uint64_t seed,
         std::vector<DiskOp>& outbox)
    : record_(std::move(record)),
      progress_(std::move(progress)),
      seed_(seed),
      outbox_(outbox),
      key_digest_(KeyDigest(record_.quorum_key())),
      crew_(SeatsOf(spec()), progress_),
      owners_(spec().workers().ids().begin(), spec().workers().ids().end()) {
  if (HasOwners(spec()) && progress_) {
    owners_.assign(progress_->owners().begin(), progress_->owners().end());
  }
  if (HasOwners(spec())) owners_.resize(spec().workers().count());
  if (progress_)
    fingerprints_.assign(progress_->fingerprints().begin(), progress_->fingerprints().end());
  if (IsLocal(spec())) fingerprints_.resize(spec().workers().count());
  if (running()) Restart("the coordinator restarted");
  if (running() && record_.has_paused_by())
    stop_ = {v1::JOB_STATE_PAUSED, kPausedByUser, record_.paused_by()};
}

uint64_t Job::generation_id() const {
  return record_.generation_ids().empty() ? 0 : *record_.generation_ids().rbegin();
}

bool Job::quiet() const {
  return !storing_ && std::ranges::none_of(crew_.members(), [](const auto& entry) {
    return entry.second.task && !entry.second.task->has_replicate();
  });
}

void Job::Send(decltype(DiskOp::action) action) {
  outbox_.push_back({id(), record_.generation(), std::move(action)});
}

v1::LogEntry Job::Entry(std::string_view kind, std::string_view worker,
                        std::string_view text) const {
  v1::LogEntry entry;
  entry.set_kind(kind);
  entry.set_worker(worker);
  entry.set_text(text);
  const std::optional<Progress>& latest = live_ ? live_ : progress_;
  entry.set_round(latest ? latest->round() : 0);
  return entry;
}

void Job::Note(std::string_view kind, std::string_view worker, std::string_view text,
               std::string_view actor) {
  v1::LogEntry entry = Entry(kind, worker, text);
  entry.set_actor(actor);
  Send(AppendLog{{std::move(entry)}});
}

void Job::Save() {
  save_at_ = absl::InfiniteFuture();
  Send(SaveJob{record_});
}

void Job::NoteSubmission() { Note("submitted", "", "a user submitted it", record_.owner()); }

absl::Status Job::Pause(const std::string& actor) {
  if (queued() || running()) {
    record_.set_paused_by(actor);
    StopAfterCheckpoint({v1::JOB_STATE_PAUSED, kPausedByUser, actor});
    if (stopping()) Save();
  } else if (record_.state() == v1::JOB_STATE_PAUSED) {
    Save();
  } else {
    return Impossible(record_, "paused");
  }
  return absl::OkStatus();
}

absl::Status Job::Resume(const std::string& actor) {
  if (record_.has_paused_by()) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", id(), " is storing a checkpoint. Resume it once it is paused."));
  }
  if (record_.state() == v1::JOB_STATE_SUCCEEDED) return Impossible(record_, "resumed");
  if (!queued() && !running()) {
    record_.set_state(v1::JOB_STATE_QUEUED);
    record_.clear_reason();
    barred_.clear();
    disk_failures_ = 0;
    NoteAdvance();
    furthest_round_ = 0;
    Note("queued", "", "a user resumed it", actor);
  }
  Save();
  return absl::OkStatus();
}

absl::Status Job::Cancel(const std::string& actor) {
  if (record_.state() == v1::JOB_STATE_SUCCEEDED || record_.state() == v1::JOB_STATE_FAILED) {
    return Impossible(record_, "cancelled");
  }
  if (record_.state() == v1::JOB_STATE_CANCELLED) {
    Save();
  } else {
    Stop(v1::JOB_STATE_CANCELLED, "a user cancelled it", actor);
  }
  return absl::OkStatus();
}

std::vector<uint32_t> Job::OpenSlots() const {
  std::vector<uint32_t> open;
  for (uint32_t slot = 0; slot < SeatsOf(spec()); ++slot) {
    if (!crew_.members().contains(slot)) open.push_back(slot);
  }
  return open;
}

void Job::Start() {
  record_.set_state(v1::JOB_STATE_RUNNING);
  Note("running", "", "the job has its workers");
  NextGeneration();
  restore_at_ = absl::InfinitePast();
}

void Job::Requeue() {
  if (stopping()) return;
  StopAfterCheckpoint(
      {v1::JOB_STATE_QUEUED, "it has too few workers, and other jobs are waiting", ""});
}

void Job::Seat(uint32_t slot, const v1::WorkerInfo& worker) {
  const std::string& device = DeviceFor(spec(), worker).name();
  crew_.Seat(slot, worker, device);
  // It was only cut off.
  lost_.erase(worker.incarnation());
  Note("joined", worker.id(), absl::StrCat("slot ", slot, ", on ", device));
}

void Job::Drain(uint32_t slot, const std::string& actor) {
  Member& member = crew_.members().at(slot);
  member.draining = true;
  member.drained_by = actor;
}

void Job::DropStage() {
  stage_.reset();
  for (auto& [slot, member] : crew_.members()) {
    if (member.task && !member.task->has_describe()) member.task.reset();
  }
}

void Job::NextGeneration() {
  stage_.reset();
  unscored_.reset();
  unpooled_.reset();
  term_.reset();
  for (auto& [slot, member] : crew_.members()) {
    if (member.task && member.task->has_replicate()) member.overtaken = member.task->ref();
    member.task.reset();
  }
  record_.set_generation(record_.generation() + 1);
  auto& ids = *record_.mutable_generation_ids();
  if (ids.size() == kGenerationsRemembered) ids.erase(ids.begin());
  ids.Add(seed_ + record_.generation());
  tasks_made_ = 0;
  if (stop_ && !IsSharded(spec())) stop_->had_replicas = false;
  storing_ = false;
}

void Job::Restart(std::string_view why) {
  NextGeneration();
  Note("restarted", "", absl::StrCat(why, "; generation ", record_.generation()));
  restore_at_ = absl::InfinitePast();
}

void Job::Stop(v1::JobState state, std::string_view reason, std::string_view actor) {
  const bool has_reason = state != v1::JOB_STATE_SUCCEEDED && state != v1::JOB_STATE_QUEUED;
  record_.set_state(state);
  record_.set_reason(has_reason ? reason : "");
  Note(StateName(state), "", reason, actor);
  if (state == v1::JOB_STATE_FAILED && progress_ && finishing() &&
      WhyUnsound(progress_->eval()).empty()) {
    absl::StrAppend(record_.mutable_reason(), reason.ends_with('.') ? "" : ".", kModelIsStored,
                    ", and `coordinator download ", id(), " --round ", progress_->round(),
                    " --out DIR` writes it.");
  }
  // So a worker that misses this, and is seated again, starts afresh like the others.
  record_.clear_generation_ids();
  record_.clear_paused_by();
  stop_.reset();
  intact_.reset();
  term_.reset();
  stage_.reset();
  unscored_.reset();
  unpooled_.reset();
  live_.reset();
  while (crew_.size() > 0) crew_.Unseat(crew_.members().begin()->first);
  shortage_.clear();
  room_ = 0;
  restore_at_ = absl::InfiniteFuture();
  Save();
}

void Job::Conclude() {
  const v1::JobStatus status = Status({});
  if (const std::string why = WhyUnsound(status.eval()); !why.empty())
    return Stop(v1::JOB_STATE_FAILED, why);
  const std::string lacks = DescribeLeftOut(status);
  Stop(v1::JOB_STATE_SUCCEEDED,
       absl::StrCat("the last round is stored", lacks.empty() ? "" : ", but ", lacks));
}

// Replicas act on the lighthouse's quorum, so for a mesh that must be ours. On the hub it is enough
// that the members have heard of this generation.
bool Job::Quorate(const v1::Quorum& quorum) const {
  const uint32_t least = least_workers();
  if (IsMesh(spec())) {
    return crew_.size() >= least && quorum.formed() &&
           quorum.generation() == record_.generation() && quorum.generation_id() == generation_id();
  }
  const auto current = [this](const auto& entry) {
    return entry.second.claimed_generation == record_.generation();
  };
  return std::cmp_greater_equal(std::ranges::count_if(crew_.members(), current), least);
}

void Job::Advance(const v1::Quorum& quorum, bool may_begin, absl::Time now) {
  if (now >= save_at_) Save();
  EndWaits(now);
  if (running()) CheckLosses();
  if (!running()) return;
  for (auto next = crew_.members().begin(); next != crew_.members().end();) {
    const Member& member = (next++)->second;
    if (member.draining && !member.task)
      Unseat(member.slot, "it was drained", now, member.drained_by);
  }
  if (IsMesh(spec())) FollowQuorum(quorum);
  if (now >= restore_at_) {
    restore_at_ = absl::InfiniteFuture();
    storing_ = true;
    Send(Restore{record_, room_, intact_});
  }
  const bool waiting = storing_ || restore_at_ != absl::InfiniteFuture();
  // A script's last lines are not run on a model that fails the job.
  if (!waiting && progress_ &&
      (IsFinal(spec(), *progress_) || (finishing() && !WhyUnsound(progress_->eval()).empty())))
    return Conclude();
  StopIfStored(now);
  if (running() && !waiting) AdvanceStage(quorum, may_begin, now);
}

void Job::AdvanceStage(const v1::Quorum& quorum, bool may_begin, absl::Time now) {
  v1::Task describe;
  describe.mutable_describe();
  for (auto& [slot, member] : crew_.members()) {
    if (!member.ready() && !member.task && !member.resting()) Assign(member, describe, now);
  }
  const bool quorate = Quorate(quorum);
  if (stage_ == nullptr && quorate && may_begin) OpenStage(quorum.term(), now);
  // Replicas that have stopped for a pause are not started again.
  if (stage_ == nullptr || (stop_ && stop_->had_replicas)) return;
  // Pooling and finishing take one worker, whoever else is there.
  if (quorate || unpooled_ || finishing()) {
    stage_->Deal(
        crew_, [&](Member& member, const v1::Task& task) { Assign(member, task, now); }, now);
  } else {
    patience_from_ = now;
  }
  if (stage_->Stuck()) {
    unpooled_.reset();
    DropStage();
    return AdvanceStage(quorum, may_begin, now);
  }
  if (stage_->Whole() || (quorate && stage_->MayOmitRest(crew_, now - patience_from_))) {
    CloseStage(now);
    if (stage_ != nullptr) AdvanceStage(quorum, may_begin, now);
  }
}

void Job::OpenStage(uint64_t term, absl::Time now) {
  const auto ready = static_cast<size_t>(std::ranges::count_if(
      crew_.members(), [](const auto& entry) { return entry.second.ready(); }));
  if (ready < (data_ ? least_workers() : crew_.size())) return;
  if (!data_) {
    const absl::StatusOr<v1::DataSummary> agreed = AgreeOnData(record_, crew_);
    if (!agreed.ok()) {
      Stop(v1::JOB_STATE_FAILED, agreed.status().message());
      return;
    }
    data_ = *agreed;
    for (const std::string& note : agreed->notes()) Note("data", "", note);
  }
  stage_start_ = patience_from_ = now;
  if (!progress_) {
    stage_ = PlanInitialization();
  } else if (IsMesh(spec())) {
    stage_ = PlanMesh(*progress_, term);
    term_ = term;
  } else if (progress_->evaluation_due()) {
    stage_ = PlanEvaluation(spec(), *progress_, crew_);
  } else if (finishing()) {
    stage_ = std::make_unique<FinishStage>(spec(), *progress_);
  } else {
    stage_ = PlanTraining(spec(), *progress_, record_.generation(), crew_);
  }
}

Commit Job::CommitOfStage(absl::Time now) {
  if (std::optional<Commit> scored = std::exchange(unscored_, std::nullopt)) {
    AddScores(stage_->Outcomes(), *scored);
    return *std::move(scored);
  }
  Commit commit = progress_
                      ? CommitOfTraining(spec(), *progress_, *stage_, crew_, now - stage_start_,
                                         now - last_checkpoint_)
                      : CommitOfInitialization(spec(), data_.value_or(v1::DataSummary()), *stage_);
  NameShards(commit.progress);
  return commit;
}

void Job::NameShards(Progress& progress) const {
  progress.mutable_owners()->Assign(owners_.begin(), owners_.end());
  progress.mutable_fingerprints()->Assign(fingerprints_.begin(), fingerprints_.end());
}

void Job::CloseEvaluation(const Progress& progress) {
  const std::vector<Outcome> outcomes = stage_->Outcomes();
  DropStage();
  std::optional<EvaluationSums> sums = std::exchange(unpooled_, std::nullopt);
  if (sums) {
    for (auto& [name, sum] : sums->metrics) {
      if (!IsMean(sum) && !sum.has_figure())
        sum.set_figure(outcomes[0].result.metrics().at(name).figure());
    }
  } else {
    sums = SumEvaluation(spec(), outcomes);
  }
  if (!sums->fit.ok()) return Stop(v1::JOB_STATE_FAILED, sums->fit.message());
  stage_ = PoolStage::Plan(progress, sums->metrics, outcomes, crew_);
  if (stage_ != nullptr) {
    unpooled_ = std::move(sums);
    return;
  }
  Send(SaveEvaluation{WithEvaluation(spec(), progress, *sums), spec().checkpoint().keep()});
  storing_ = true;
}

void Job::CloseStage(absl::Time now) {
  if (progress_ && progress_->evaluation_due()) return CloseEvaluation(*progress_);
  if (progress_ && finishing()) {
    const Outcome main = stage_->Outcomes()[0];
    SaveOutputs save{*progress_, main.upload};
    if (main.upload) save.progress.set_outputs_sender(main.incarnation);
    for (const uint32_t slot : stage_->Omitted())
      Note("left", owners_[slot], "the site was away, so its script has not run to its end");
    save.progress.set_finish_due(false);
    Send(std::move(save));
  } else if (Commit commit = CommitOfStage(now); commit.scores.empty() && NeedsScoring(commit)) {
    DropStage();
    stage_ = PlanScoring(unscored_.emplace(std::move(commit)));
    patience_from_ = now;
    return;
  } else {
    Send(std::move(commit));
  }
  storing_ = true;
  DropStage();
}

void Job::OnDiskDone(const DiskOp& op, const DiskResult& result, absl::Time now) {
  if (std::holds_alternative<AppendLog>(op.action)) return;
  if (std::holds_alternative<SaveJob>(op.action)) {
    if (!result.ok()) save_at_ = std::min(save_at_, now + kRetryPeriod);
    return;
  }
  // Operations finish in order, so even an abandoned generation's result is what the disk holds.
  if (result.ok()) {
    progress_ = *result;
    OnStored(op, now);
  }
  if (op.generation != record_.generation()) return;
  storing_ = false;
  if (!result.ok()) {
    OnDiskError(op.generation, result.status(), 0, now);
  } else if (std::holds_alternative<Restore>(op.action)) {
    if (!shortage_.empty())
      Note("running", "", room_ > 0 ? "the disk has room again" : "trying again");
    shortage_.clear();
    room_ = 0;
    intact_.reset();
  }
}

void Job::OnStored(const DiskOp& op, absl::Time now) {
  data_ = progress_ ? std::optional(progress_->data()) : std::nullopt;
  if (const auto* commit = std::get_if<Commit>(&op.action)) {
    // Round 0 is no progress: it is all that a disk that damages every file would ever store.
    if (commit->base) {
      disk_failures_ = 0;
      disk_backoff_.Reset();
    }
    if (IsCheckpoint(commit->progress)) last_checkpoint_ = now;
    if (commit->base && IsMesh(spec())) {
      Note("checkpointed", "", absl::StrCat("round ", commit->progress.round(), " is stored"));
    } else {
      Note(commit->base ? "committed" : "initialized", "", DescribeCommit(*commit));
    }
  } else if (const auto* saved = std::get_if<SaveEvaluation>(&op.action)) {
    if (saved->progress.has_eval() && saved->progress.eval().round() == saved->progress.round()) {
      Note("evaluated", "", DescribeEvaluation(saved->progress.eval()));
    }
  } else {
    last_checkpoint_ = now;
  }
}

}  // namespace regatta
