#include "coordinator/core/job.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/evaluation.h"
#include "common/job/traits.h"
#include "coordinator/core/clients.h"
#include "coordinator/core/ledger.h"
#include "coordinator/core/plan.h"

namespace regatta {
namespace {

// Beyond the round's files, for the database and so that a job does not flap.
constexpr uint64_t kSpareRoom = 1 << 20;
// A job that kills whole workers, as running out of memory in a container does, must end too.
constexpr absl::Duration kEarlyInTask = absl::Minutes(5);
constexpr uint32_t kFewestFatalLosses = 10;

absl::Status Impossible(const JobRecord& record, std::string_view action) {
  return absl::FailedPreconditionError(absl::StrCat("job ", record.id(), " cannot be ", action,
                                                    ": its state is ", StateName(record.state()),
                                                    "."));
}

}  // namespace

Job::Job(JobRecord record, std::optional<Progress> progress, std::vector<DiskOp>& outbox)
    : record_(std::move(record)),
      progress_(std::move(progress)),
      outbox_(outbox),
      crew_(spec().workers().count(), progress_),
      owners_(spec().workers().ids().begin(), spec().workers().ids().end()) {
  if (HasOwners(spec()) && progress_) {
    owners_.assign(progress_->owners().begin(), progress_->owners().end());
  }
  if (HasOwners(spec())) owners_.resize(spec().workers().count());
  if (running()) Restart("the coordinator restarted");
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

void Job::Note(std::string_view kind, std::string_view worker, std::string_view text) {
  Send(AppendLog{{Entry(kind, worker, text)}});
}

void Job::Save() {
  save_at_ = absl::InfiniteFuture();
  Send(SaveJob{record_});
}

absl::Status Job::Pause() {
  if (queued() || running()) {
    Stop(v1::JOB_STATE_PAUSED, "a user paused it");
  } else if (record_.state() == v1::JOB_STATE_PAUSED) {
    Save();
  } else {
    return Impossible(record_, "paused");
  }
  return absl::OkStatus();
}

absl::Status Job::Resume() {
  if (record_.state() == v1::JOB_STATE_SUCCEEDED) return Impossible(record_, "resumed");
  if (!queued() && !running()) {
    record_.set_state(v1::JOB_STATE_QUEUED);
    record_.clear_reason();
    barred_.clear();
    disk_failures_ = 0;
    losses_ = 0;
    furthest_round_ = 0;
    Note("queued", "", "a user resumed it");
  }
  Save();
  return absl::OkStatus();
}

absl::Status Job::Cancel() {
  if (record_.state() == v1::JOB_STATE_SUCCEEDED || record_.state() == v1::JOB_STATE_FAILED) {
    return Impossible(record_, "cancelled");
  }
  if (record_.state() == v1::JOB_STATE_CANCELLED) {
    Save();
  } else {
    Stop(v1::JOB_STATE_CANCELLED, "a user cancelled it");
  }
  return absl::OkStatus();
}

std::vector<uint32_t> Job::OpenSlots() const {
  std::vector<uint32_t> open;
  for (uint32_t slot = 0; slot < spec().workers().count(); ++slot) {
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
  Stop(v1::JOB_STATE_QUEUED, "it has too few workers, and other jobs are waiting");
}

void Job::Seat(uint32_t slot, const v1::WorkerInfo& worker) {
  crew_.Seat(slot, worker);
  Note("joined", worker.id(), absl::StrCat("slot ", slot, ", on ", worker.device().name()));
}

void Job::Unseat(uint32_t slot, std::string_view why, absl::Time now) {
  const Member& member = crew_.members().at(slot);
  if (member.task && !member.task->has_describe()) stage_->Lose(member, now);
  Note("left", member.id, why);
  if (member.task && !member.draining && now - member.task_start < kEarlyInTask) ++losses_;
  crew_.Unseat(slot);
}

void Job::Drain(uint32_t slot) { crew_.members().at(slot).draining = true; }

void Job::DropStage() {
  stage_.reset();
  for (auto& [slot, member] : crew_.members()) {
    if (member.task && !member.task->has_describe()) member.task.reset();
  }
}

void Job::NextGeneration() {
  stage_.reset();
  unscored_.reset();
  term_.reset();
  for (auto& [slot, member] : crew_.members()) {
    if (member.task && member.task->has_replicate()) member.overtaken = member.task->ref();
    member.task.reset();
  }
  record_.set_generation(record_.generation() + 1);
  tasks_made_ = 0;
  storing_ = false;
}

void Job::Restart(std::string_view why) {
  NextGeneration();
  Note("restarted", "", absl::StrCat(why, "; generation ", record_.generation()));
  restore_at_ = absl::InfinitePast();
}

void Job::Stop(v1::JobState state, std::string_view reason) {
  const bool has_reason = state != v1::JOB_STATE_SUCCEEDED && state != v1::JOB_STATE_QUEUED;
  record_.set_state(state);
  record_.set_reason(has_reason ? reason : "");
  Note(StateName(state), "", reason);
  stage_.reset();
  unscored_.reset();
  live_.reset();
  while (crew_.size() > 0) crew_.Unseat(crew_.members().begin()->first);
  disk_full_.clear();
  room_ = 0;
  restore_at_ = absl::InfiniteFuture();
  Save();
}

bool Job::Quorate(const v1::Quorum& quorum) const {
  return crew_.size() >= spec().workers().min() && quorum.formed() &&
         quorum.generation() == record_.generation();
}

void Job::Advance(const v1::Quorum& quorum, bool may_begin, absl::Time now) {
  if (now >= save_at_) Save();
  LiftBars(now);
  if (!running()) return;
  // One lost worker says nothing about the job, so this limit is wider than for failed tasks.
  if (losses_ >= std::max(kFewestFatalLosses, kMaxTries * spec().workers().count())) {
    Stop(v1::JOB_STATE_FAILED,
         absl::StrCat(losses_,
                      " workers in a row were lost soon after starting a task. If they ran out of "
                      "memory, lower micro_batch_size or use fsdp."));
    return;
  }
  for (auto next = crew_.members().begin(); next != crew_.members().end();) {
    const Member& member = (next++)->second;
    if (member.draining && !member.task) Unseat(member.slot, "it was drained", now);
  }
  if (quorum.generation() > record_.generation()) {
    // Workers heard of a generation that never reached the disk.
    record_.set_generation(quorum.generation());
    Restart("the lighthouse knows a later generation");
  }
  if (term_ && quorum.generation() == record_.generation() && quorum.term() != *term_) {
    Restart(IsSharded(spec()) ? "its workers changed, and shard the last checkpoint anew"
                              : "the mesh lost every replica that had its latest round");
  }
  if (now >= restore_at_) {
    restore_at_ = absl::InfiniteFuture();
    storing_ = true;
    Send(Restore{record_, room_});
  }
  if (storing_ || !disk_full_.empty()) return;
  if (progress_ && progress_->round() == TotalRounds(spec(), MileageOf(*progress_)) &&
      !progress_->evaluation_due()) {
    Stop(v1::JOB_STATE_SUCCEEDED, "the last round is stored");
    return;
  }

  v1::Task describe;
  describe.mutable_describe();
  for (auto& [slot, member] : crew_.members()) {
    if (!member.ready() && !member.task) Assign(member, describe, now);
  }
  const bool quorate = Quorate(quorum);
  if (stage_ == nullptr && quorate && may_begin) OpenStage(quorum.term(), now);
  if (stage_ == nullptr) return;
  if (quorate) {
    stage_->Deal(
        crew_, [&](Member& member, const v1::Task& task) { Assign(member, task, now); }, now);
  } else {
    patience_from_ = now;
  }
  if (stage_->Whole() || (quorate && stage_->MayOmitRest(crew_, now - patience_from_))) {
    CloseStage(now);
    if (stage_ != nullptr) Advance(quorum, may_begin, now);
  }
}

void Job::OpenStage(uint64_t term, absl::Time now) {
  const auto ready = static_cast<size_t>(std::ranges::count_if(
      crew_.members(), [](const auto& entry) { return entry.second.ready(); }));
  if (ready < (data_ ? spec().workers().min() : crew_.size())) return;
  if (!data_) {
    const absl::StatusOr<v1::DataSummary> agreed = AgreeOnData(spec(), crew_);
    if (!agreed.ok()) {
      Stop(v1::JOB_STATE_FAILED, agreed.status().message());
      return;
    }
    data_ = *agreed;
  }
  stage_start_ = patience_from_ = now;
  if (!progress_) {
    stage_ = PlanInitialization();
  } else if (IsMesh(spec())) {
    stage_ = PlanMesh(*progress_, term);
    term_ = term;
  } else if (progress_->evaluation_due()) {
    stage_ = PlanEvaluation(spec(), *progress_, crew_);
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
  commit.progress.mutable_owners()->Assign(owners_.begin(), owners_.end());
  return commit;
}

void Job::CloseStage(absl::Time now) {
  if (progress_ && progress_->evaluation_due()) {
    Send(SaveEvaluation{WithEvaluation(spec(), *progress_, *stage_), spec().checkpoint().keep()});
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
  } else if (!disk_full_.empty() && std::holds_alternative<Restore>(op.action)) {
    disk_full_.clear();
    room_ = 0;
    Note("running", "", "the disk has room again");
  }
}

void Job::OnStored(const DiskOp& op, absl::Time now) {
  data_ = progress_ ? std::optional(progress_->data()) : std::nullopt;
  if (const auto* commit = std::get_if<Commit>(&op.action)) {
    // Round 0 is no progress: it is all that a disk that damages every file would ever store.
    if (commit->base) disk_failures_ = 0;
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

void Job::OnDiskError(uint64_t generation, const absl::Status& error, uint64_t file_bytes,
                      absl::Time now) {
  if (!running() || generation != record_.generation()) return;
  if (absl::IsResourceExhausted(error)) {
    if (disk_full_.empty()) {
      // Each worker's upload, and the model that they make, with up to three times as much state.
      file_bytes = std::max(file_bytes, progress_ ? progress_->file_bytes() : 0);
      const uint64_t merged = OuterOptimizerOf(spec()) != nullptr ? 4 : 1;
      // A personalized round is as large as all its uploads together.
      const uint64_t uploads = IsPersonalized(spec()) ? 1 : spec().workers().count();
      room_ = (IsMesh(spec()) ? 1 : uploads + merged) * file_bytes + kSpareRoom;
      disk_full_ = absl::StrCat("the coordinator's disk is full (", error.message(), ")");
      NextGeneration();
      Note("paused", "", disk_full_);
    }
    restore_at_ = now + kRetryPeriod;
  } else if (absl::IsInvalidArgument(error) || ++disk_failures_ >= kMaxTries) {
    Stop(v1::JOB_STATE_FAILED, error.message());
  } else {
    Restart(error.message());
  }
}

}  // namespace regatta
