#include "coordinator/core/job.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/agreement.h"
#include "common/job/evaluation.h"
#include "common/job/job_change.h"
#include "common/job/privacy_budget.h"
#include "common/tensor/stream.h"
#include "coordinator/core/extension.h"
#include "coordinator/core/next_tasks.h"
#include "coordinator/core/result_checks.h"

namespace regatta {
namespace {

constexpr const char* kPausedByUser = "a user paused it";
constexpr absl::Duration kDiskRetryPeriod = absl::Seconds(1);
constexpr uint64_t kMostPrivateRounds = uint64_t{1} << 40;
constexpr int kMaxDiskFailures = 3;
// The most of a job's running time that a kill of the coordinator makes it forget.
constexpr absl::Duration kTimesSavePeriod = absl::Seconds(30);
// Free space to wait for beyond the round's files. It is for the database, and keeps a job from
// pausing and resuming over and over.
constexpr uint64_t kSpareRoom = 1 << 20;

absl::Status Impossible(const JobRecord& record, std::string_view action) {
  return absl::FailedPreconditionError(absl::StrCat("job ", record.id(), " cannot be ", action,
                                                    ": its state is ", StateName(record.state()),
                                                    "."));
}

}  // namespace

Job::Job(JobRecord record, std::optional<Progress> progress, uint64_t seed, const absl::Time& date,
         std::vector<DiskOp>& outbox)
    : journal_(std::move(record), std::move(progress), seed, outbox),
      date_(date),
      roster_(journal_.plan(), journal_.progress()),
      mesh_(plan().mesh ? std::make_unique<MeshDriver>(journal_, roster_, dispatcher_) : nullptr),
      key_digest_(KeyDigest(journal_.record().quorum_key())),
      disk_backoff_(kDiskRetryPeriod, absl::Seconds(30)) {
  if (!running()) return;
  const std::optional<Progress>& stored = journal_.progress();
  const absl::Time seen = stored ? FromProto(stored->commit_time()) : date;
  RestartAfterFailure(
      "the coordinator restarted",
      std::max(absl::ZeroDuration(),
               date - std::max(seen, FromProto(journal_.record().times().running_since()))));
  if (!journal_.record().has_paused_by()) return;
  stop_ = {v1::JOB_STATE_PAUSED, kPausedByUser, journal_.record().paused_by()};
  if (mesh_ != nullptr) mesh_->AwaitCheckpoint();
}

const RoundDriver& Job::rounds() const {
  if (in_mesh()) return *mesh_;
  return hub_;
}

bool Job::quiet() const {
  return !journal_.storing() && std::ranges::none_of(roster_.members(), [](const auto& entry) {
    return entry.second.task && !entry.second.replicates();
  });
}

bool Job::has_draining_replica() const {
  return std::ranges::any_of(roster_.members(), [](const auto& entry) {
    return entry.second.replicates() && entry.second.draining;
  });
}

// Users' requests.

void Job::NoteSubmission() {
  journal_.Note("submitted", "", "a user submitted it", record().owner());
}

absl::Status Job::Pause(const std::string& actor) {
  if (queued() || running()) {
    journal_.record().set_paused_by(actor);
    StopAfterCheckpoint({v1::JOB_STATE_PAUSED, kPausedByUser, actor});
    if (stopping()) journal_.Save();
  } else if (record().state() == v1::JOB_STATE_PAUSED) {
    journal_.Save();
  } else {
    return Impossible(record(), "paused");
  }
  return absl::OkStatus();
}

absl::Status Job::Resume(const std::string& actor) {
  if (record().has_paused_by()) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", id(), " is storing a checkpoint. Resume it once it is paused."));
  }
  const std::optional<Progress>& stored = progress();
  if (record().state() == v1::JOB_STATE_SUCCEEDED &&
      (!stored || record().revision() == 0 || IsFinal(plan(), *stored))) {
    return absl::FailedPreconditionError(
        absl::StrCat(Impossible(record(), "resumed").message(), " ", HowToExtend(plan(), stored)));
  }
  if (!queued() && !running()) {
    if (spec().has_time_limit() && pace_.TimeUsed() >= FromProto(spec().time_limit()))
      pace_.RestartLimit();
    journal_.record().mutable_times()->clear_end_time();
    journal_.record().set_state(v1::JOB_STATE_QUEUED);
    journal_.record().clear_reason();
    roster_.Pardon();
    disk_failures_ = 0;
    if (mesh_ != nullptr) mesh_->OnResumed();
    journal_.Note("queued", "", "a user resumed it", actor);
  }
  journal_.Save();
  return absl::OkStatus();
}

absl::Status Job::Cancel(const std::string& actor) {
  if (record().state() == v1::JOB_STATE_SUCCEEDED || record().state() == v1::JOB_STATE_FAILED) {
    return Impossible(record(), "cancelled");
  }
  if (record().state() == v1::JOB_STATE_CANCELLED) {
    journal_.Save();
  } else {
    Stop(v1::JOB_STATE_CANCELLED, "a user cancelled it", actor);
  }
  return absl::OkStatus();
}

absl::Status Job::CheckChange(const v1::JobSpec& changed, bool resume) const {
  const std::vector<SettingChange> changes = ChangesBetween(spec(), changed);
  const auto deep = std::ranges::find_if_not(changes, &SettingChange::OfQueue);
  if (resume && record().has_paused_by())
    return absl::FailedPreconditionError("job " + id() +
                                         " is storing a checkpoint. Change it once it is paused.");
  if (deep != changes.end() && running()) {
    return absl::FailedPreconditionError(absl::StrCat(
        deep->path, ": cannot change while the job runs. Pause it first, with `coordinator pause ",
        id(), "`."));
  }
  if (deep != changes.end() && journal_.storing())
    return absl::UnavailableError("job " + id() + " is still storing its last round.");
  const std::optional<Progress>& stored = progress();
  RETURN_IF_ERROR(CheckChanges(Plan(spec()), changed, /*begun=*/stored.has_value()));
  if (!stored) return absl::OkStatus();
  return CheckGoesOn(plan(), Plan(changed), *stored,
                     /*must_train=*/record().state() == v1::JOB_STATE_SUCCEEDED &&
                         (deep != changes.end() || (resume && changes.empty())));
}

void Job::NoteChange(const v1::JobSpec& changed, std::string_view text, const std::string& actor) {
  *journal_.record().mutable_spec() = changed;
  if (!text.empty()) journal_.Note("changed", "", text, actor);
}

// Starting and stopping.

void Job::Start() {
  internal::RunTimes& times = *journal_.record().mutable_times();
  *times.mutable_running_since() = ToProto(date_);
  if (!times.has_start_time()) *times.mutable_start_time() = times.running_since();
  journal_.record().set_state(v1::JOB_STATE_RUNNING);
  journal_.Note("running", "", "the job has its workers");
  NextGeneration();
  recovery_.at = absl::InfinitePast();
}

void Job::Requeue() {
  if (stopping()) return;
  StopAfterCheckpoint(
      {v1::JOB_STATE_QUEUED, "it has too few workers, and other jobs are waiting", ""});
}

void Job::Seat(uint32_t slot, const v1::WorkerInfo& worker) {
  const std::string& device = DeviceFor(spec(), worker).name();
  roster_.Seat(slot, worker, device);
  journal_.Note("joined", worker.id(), absl::StrCat("slot ", slot, ", on ", device));
}

void Job::Unseat(uint32_t slot, std::string_view why, absl::Time now, std::string_view actor) {
  Member& member = roster_.members().at(slot);
  roster_.NoteDeparture(member, now);
  if (!member.draining) pace_.OnFailure();
  Release(member, now);
  journal_.Note("left", member.id, why, actor);
  roster_.Unseat(slot);
}

void Job::Drain(uint32_t slot, const std::string& actor) {
  Member& member = roster_.members().at(slot);
  member.draining = true;
  member.drained_by = actor;
}

void Job::NextGeneration() {
  hub_.Abandon();
  if (mesh_ != nullptr) mesh_->Abandon();
  dispatcher_.RecallAll();
  journal_.NextGeneration();
}

void Job::Restart(std::string_view why) {
  NextGeneration();
  journal_.Note("restarted", "", absl::StrCat(why, "; generation ", journal_.generation()));
  recovery_.at = absl::InfinitePast();
}

void Job::RestartAfterFailure(std::string_view why, absl::Duration unseen) {
  pace_.OnFailure(unseen);
  Restart(why);
}

void Job::Stop(v1::JobState state, std::string_view reason, std::string_view actor) {
  JobRecord& record = journal_.record();
  pace_.Stop();
  if (HasEnded(state)) *record.mutable_times()->mutable_end_time() = ToProto(date_);
  const bool has_reason = state != v1::JOB_STATE_SUCCEEDED && state != v1::JOB_STATE_QUEUED;
  record.set_state(state);
  record.set_reason(has_reason ? reason : "");
  journal_.Note(StateName(state), "", reason, actor);
  const std::optional<Progress>& stored = progress();
  if (state == v1::JOB_STATE_FAILED && stored && journal_.finishing() &&
      WhyUnsound(stored->eval()).empty()) {
    absl::StrAppend(record.mutable_reason(), reason.ends_with('.') ? "" : ".", kModelIsStored,
                    ", and `coordinator download ", id(), " --round ", stored->round(),
                    " --out DIR` writes it.");
  }
  // Without these ids, a worker that misses the stop and is seated again starts afresh, like the
  // others.
  record.clear_generation_ids();
  record.clear_paused_by();
  stop_.reset();
  recovery_ = Recovery();
  hub_.Abandon();
  if (mesh_ != nullptr) mesh_->OnStopped();
  while (roster_.size() > 0) roster_.Unseat(roster_.members().begin()->first);
  journal_.Save();
}

void Job::StopAfterCheckpoint(PendingStop stop) {
  if (!running() || !in_mesh() || !mesh_->CanCheckpoint() || recovery_.room > 0)
    return Stop(stop.state, stop.reason, stop.actor);
  stop_ = std::move(stop);
  mesh_->AwaitCheckpoint();
}

void Job::StopIfStored(absl::Time now) {
  if (!stop_) return;
  const PendingStop stop = *stop_;
  if (in_mesh() ? mesh_->EndWait(now) : !journal_.storing())
    Stop(stop.state, stop.reason, stop.actor);
}

void Job::KeepTime(absl::Time now) {
  const std::optional<Progress>& reached = journal_.latest();
  const Pace::Mark mark = reached ? Pace::Mark{reached->round(), reached->samples()} : Pace::Mark();
  const absl::Duration limit =
      spec().has_time_limit() ? FromProto(spec().time_limit()) : absl::InfiniteDuration();
  if (pace_.Observe(mark, now) || now - times_saved_ >= std::min(kTimesSavePeriod, limit / 10)) {
    times_saved_ = now;
    journal_.SaveSoon(now);
  }
  // A job that has trained its last round may finish, even past its time limit.
  if (pace_.TimeUsed() < limit || stopping() ||
      (reached && reached->round() == LastRound(plan(), *reached)))
    return;
  StopAfterCheckpoint(
      {v1::JOB_STATE_CANCELLED, "it reached its time_limit of " + absl::FormatDuration(limit), ""});
}

void Job::Conclude() {
  const v1::JobStatus status = Status({});
  if (const std::string why = WhyUnsound(status.eval()); !why.empty())
    return Stop(v1::JOB_STATE_FAILED, why);
  const std::string lacks = DescribeLeftOut(status);
  if (status.has_privacy()) journal_.Note("privacy", "", DescribeSpent(status.privacy()));
  if (status.stopped_early()) journal_.Note("stopped_early", "", DescribeEarlyStop(status));
  Stop(v1::JOB_STATE_SUCCEEDED,
       absl::StrCat("the last round is stored", lacks.empty() ? "" : ", but ", lacks));
}

// Running.

void Job::Advance(const v1::Quorum& quorum, bool may_begin, absl::Time now) {
  journal_.SaveIfDue(now);
  roster_.EndWaits(now);
  if (running()) KeepTime(now);
  if (!running()) return;
  if (const std::optional<Progress>& reached = journal_.latest()) {
    const std::string why = WhyUnjudged(spec(), reached->eval(), reached->best_eval());
    if (!why.empty()) return Stop(v1::JOB_STATE_FAILED, why);
  }
  if (const absl::Status losses = roster_.CheckLosses(); !losses.ok())
    return Stop(v1::JOB_STATE_FAILED, losses.message());
  for (auto next = roster_.members().begin(); next != roster_.members().end();) {
    const Member& member = (next++)->second;
    if (member.draining && !member.task)
      Unseat(member.slot, "it was drained", now, member.drained_by);
  }
  if (const auto why = in_mesh() ? mesh_->FollowQuorum(quorum) : std::nullopt) Restart(*why);
  if (now >= recovery_.at) {
    recovery_.at = absl::InfiniteFuture();
    journal_.Store(Restore{record(), recovery_.room, recovery_.intact});
  }
  const bool waiting = journal_.storing() || recovery_.at != absl::InfiniteFuture();
  // A script's last lines are not run on a model that fails the job.
  if (const std::optional<Progress>& stored = progress();
      !waiting && stored &&
      (IsFinal(plan(), *stored) || (journal_.finishing() && !WhyUnsound(stored->eval()).empty())))
    return Conclude();
  RequeueIfRefused();
  StopIfStored(now);
  if (!running() || waiting) return;
  if (const absl::Status driven = Drive(quorum, may_begin, now); !driven.ok())
    Stop(v1::JOB_STATE_FAILED, driven.message());
}

absl::Status Job::Drive(const v1::Quorum& quorum, bool may_begin, absl::Time now) {
  v1::Task describe;
  describe.mutable_describe();
  for (auto& [slot, member] : roster_.members()) {
    if (!member.ready() && !member.task && !member.resting())
      dispatcher_.Assign(member, describe, now);
  }
  RoundDriver::Moment moment{.now = now, .term = quorum.term(), .quorate = Quorate(quorum)};
  if (moment.quorate && may_begin) {
    ASSIGN_OR_RETURN(moment.may_begin, GatherMembers());
  }
  // The starting weights come through the hub in any job.
  return in_mesh() && progress() ? mesh_->Advance(moment) : hub_.Advance(moment);
}

absl::StatusOr<bool> Job::GatherMembers() {
  const auto ready = static_cast<size_t>(std::ranges::count_if(
      roster_.members(), [](const auto& entry) { return entry.second.ready(); }));
  if (journal_.data()) return ready >= least_workers();
  if (ready < roster_.size()) return false;
  ASSIGN_OR_RETURN(v1::DataSummary agreed, AgreeOnData(record(), roster_));
  for (const std::string& note : agreed.notes()) journal_.Note("data", "", note);
  journal_.set_data(std::move(agreed));
  return true;
}

// The disk's answers.

void Job::OnDiskDone(const DiskOp& op, const DiskResult& result, absl::Time now) {
  if (!journal_.OnDiskDone(op, result, now)) return;
  if (!result.ok()) return OnDiskError(op.generation, result.status(), 0, now);
  // Storing round 0 does not reset the count of failures. A disk that damages every file would
  // otherwise store round 0 again and again.
  if (const auto* commit = std::get_if<Commit>(&op.action); commit != nullptr && commit->base) {
    disk_failures_ = 0;
    disk_backoff_.Reset();
  }
  if (mesh_ != nullptr && journal_.finishing()) mesh_->DismissReplicas();
  if (op.generation != journal_.generation() || !std::holds_alternative<Restore>(op.action)) return;
  if (!recovery_.shortage.empty())
    journal_.Note("running", "", recovery_.room > 0 ? "the disk has room again" : "trying again");
  recovery_.shortage.clear();
  recovery_.room = 0;
  recovery_.intact.reset();
}

void Job::OnDiskError(uint64_t generation, const absl::Status& error, uint64_t refused_bytes,
                      absl::Time now) {
  if (!running() || generation != journal_.generation()) return;
  if (absl::IsResourceExhausted(error)) {
    if (recovery_.room == 0) {
      recovery_.room = rounds().RoomNeeded(refused_bytes) + kSpareRoom;
      recovery_.shortage = absl::StrCat("the coordinator's disk is full (", error.message(), ")");
      NextGeneration();
      journal_.Note("paused", "", recovery_.shortage);
    }
    recovery_.at = now + kDiskRetryPeriod;
  } else if (absl::IsUnavailable(error)) {
    recovery_.shortage =
        absl::StrCat("the coordinator is short of open files or memory (", error.message(), ")");
    Restart(recovery_.shortage);
    recovery_.at = now + disk_backoff_.Next();
  } else if (absl::IsInvalidArgument(error) || absl::IsFailedPrecondition(error) ||
             ++disk_failures_ >= kMaxDiskFailures) {
    Stop(v1::JOB_STATE_FAILED, error.message());
  } else {
    Restart(error.message());
    // A damaged file does not mend by waiting.
    if (!absl::IsDataLoss(error)) recovery_.at = now + disk_backoff_.Next();
  }
}

// Workers' calls.

v1::Assignment Job::AssignmentOf(uint32_t slot) const {
  const Member& member = roster_.members().at(slot);
  v1::Assignment assignment;
  assignment.set_job_id(id());
  assignment.set_generation(journal_.generation());
  *assignment.mutable_job() = spec();
  assignment.set_slot(slot);
  assignment.set_owner(record().owner());
  assignment.set_draining(member.draining);
  assignment.set_quorum_key(record().quorum_key());
  *assignment.mutable_generation_ids() = record().generation_ids();
  assignment.set_main(slot == roster_.members().begin()->first);
  assignment.set_pausing(stopping());
  if (record().has_init_layout()) *assignment.mutable_init_layout() = record().init_layout();
  assignment.set_fingerprint(FingerprintOf(slot));
  if (const auto& data = journal_.data()) *assignment.mutable_data() = *data;
  if (member.task) *assignment.mutable_task() = *member.task;
  return assignment;
}

uint32_t Job::FingerprintOf(uint32_t slot) const {
  const std::optional<Progress>& latest = journal_.latest();
  return progress() && latest ? roster_.FingerprintOf(slot, *latest) : 0;
}

absl::StatusOr<v1::LeaseResponse> Job::Lease(const v1::LeaseRequest& request, absl::Time now) {
  ASSIGN_OR_RETURN(const v1::Task task, FindTask(request.ref()));
  if (!task.has_train()) return absl::InvalidArgumentError("only training has leases.");
  return hub_.group()->Lease(roster_, *dispatcher_.HolderOf(request.ref()), request.sequence(),
                             now);
}

absl::Status Job::Accept(const v1::TaskResult& result, Upload upload, absl::Time now) {
  if (std::optional<absl::Status> answer = Screen(result.ref(), now)) return *answer;
  ASSIGN_OR_RETURN(const v1::Task task, FindTask(result.ref()));
  Member& member = *dispatcher_.HolderOf(result.ref());
  const bool loads = member.loads();
  // A site may have counted rounds that were interrupted, or that a restored backup lacks.
  const uint64_t counted = std::min(result.private_rounds(), kMostPrivateRounds);
  journal_.record().set_private_rounds(std::max(record().private_rounds(), counted));
  if (result.out_of_budget() && !AffordsRounds(spec(), counted + 1)) {
    Restart(absl::StrCat("worker ", member.id, " has spent the job's privacy budget"));
    return absl::OkStatus();
  }
  absl::Status verdict = CheckResult(spec(), task, result, upload != nullptr);
  if (verdict.ok() && member.holds_piece()) {
    verdict = hub_.group()->Complete(member, {.worker = member.id,
                                              .incarnation = member.incarnation,
                                              .result = result,
                                              .upload = std::move(upload),
                                              .busy = now - member.task_start,
                                              .ranges = {}});
  }
  if (!verdict.ok()) return Reject(result.ref(), verdict, now);
  dispatcher_.Remember(result.ref(), absl::OkStatus());
  if (loads) {
    AcceptData(member, result.data());
    return absl::OkStatus();
  }
  member.task.reset();
  // A site's strikes are cleared only once it has taken the last step of a masked sum.
  if (result.has_sum() && (result.sum().revealed().empty() || result.sum().has_keys()))
    return absl::OkStatus();
  member.strikes = member.shortages = 0;
  roster_.NoteAdvance();
  if (task.has_train() && result.samples_per_second() > 0) {
    roster_.NotePrecision(member.id, Printable(result.precision(), 16));
    // Under `balanced`, leases have measured it already.
    if (!IsBalanced(spec())) roster_.Measure(member.id, result.samples_per_second(), 1, now);
  }
  return absl::OkStatus();
}

void Job::AcceptData(Member& member, const v1::DataSummary& data) {
  const std::optional<v1::DataSummary>& agreed = journal_.data();
  absl::Status fit = agreed ? CheckAgreement(spec(), *agreed, data) : absl::OkStatus();
  fit.Update(CheckSameData(FingerprintOf(member.slot), data.fingerprint(), HidesData(spec())));
  if (!fit.ok()) return Fail(member, std::string(fit.message()), /*permanent=*/true);
  member.task.reset();
  member.strikes = member.shortages = 0;
  roster_.Admit(member, data);
  if (agreed) {
    for (const std::string& note : FurtherNotes(*agreed, data))
      journal_.Note("data", member.id, note);
  }
  if (data.evaluation_withheld() &&
      std::cmp_less(record().evaluation_withheld_size(), spec().workers().count()) &&
      std::ranges::count(record().evaluation_withheld(), member.id) == 0) {
    journal_.record().add_evaluation_withheld(member.id);
    journal_.Note(
        "withheld", member.id,
        absl::StrCat(
            "it would evaluate on fewer rows than its floor on rows (--min-rows, or its policy's "
            "min_rows), so it sends no figures of them. Hold out more rows, ",
            spec().evaluation().max_batches() > 0 ? "raise evaluation.max_batches, " : "",
            "or lower the floor",
            spec().strategy().personalized().trust().has_validation()
                ? ". If it lacks validation rows, it scores nobody, and its client trains alone"
                : ""));
    journal_.Save();
  }
}

absl::Status Job::Record(const v1::RecordRequest& request, Upload upload, absl::Time now) {
  ASSIGN_OR_RETURN(const v1::Task task, FindTask(request.ref()));
  if (!task.has_replicate() || !progress()) {
    return absl::InvalidArgumentError("only a replica has progress to record.");
  }
  const absl::Status recorded = mesh_->Record(request, std::move(upload), now);
  return RejectionOf(recorded) ? Reject(request.ref(), recorded, now) : recorded;
}

void Job::OnOutput(const std::string& worker, const std::vector<std::string>& lines) {
  if (roster_.Knows(worker)) journal_.NoteOutput(worker, lines);
}

// Failed tasks.

absl::Status Job::Reject(const v1::TaskRef& ref, const absl::Status& refusal, absl::Time now) {
  dispatcher_.Count(refusal, now);
  Member* member = dispatcher_.HolderOf(ref);
  if (member == nullptr) return refusal;
  std::string error = absl::StrCat("its update was rejected: ", refusal.message());
  if (RejectionOf(refusal) == Rejection::kNonFinite) error += " A lower learning rate may help.";
  if (absl::IsDataLoss(refusal)) {
    journal_.Note("rejected", member->id, error);
  } else {
    dispatcher_.Remember(ref, refusal);
    Fail(*member, error, /*permanent=*/false);
  }
  return refusal;
}

void Job::OnFailure(const v1::TaskFailure& failure) {
  const std::string error = Printable(failure.error());
  Member* holder = dispatcher_.HolderOf(failure.ref());
  if (holder == nullptr) {
    for (auto& [slot, member] : roster_.members()) {
      if (!SameTask(member.overtaken, failure.ref())) continue;
      member.overtaken.Clear();
      return Strike(member, error, failure.permanent(), 0);
    }
    return;
  }
  if (failure.refused()) return AcceptRefusal(*holder, error);
  const bool has_private_states =
      plan().personalized() || (IsScript(spec()) && plan().has_owners && !plan().mesh);
  if (has_private_states && !failure.intact_states().empty()) {
    IntactStates intact{holder->slot,
                        {failure.intact_states().begin(), failure.intact_states().end()}};
    // The state that a script begins with cannot be lost.
    if (IsScript(spec())) intact.names.push_back(0);
    recovery_.intact = std::move(intact);
    Restart(absl::StrCat("worker ", holder->id, ": ", error));
  } else if (failure.transient() && roster_.RestForShortage(*holder)) {
    Release(*holder, holder->task_start);
    roster_.NoteError(holder->id, error);
    journal_.Note("retrying", holder->id,
                  absl::StrCat("in ", absl::FormatDuration(holder->rest), ": ", error));
  } else {
    Fail(*holder, error, failure.permanent());
  }
}

void Job::AcceptRefusal(Member& member, const std::string& rule) {
  Release(member, member.task_start);
  roster_.Bar(member, "refuses it by its policy (" + rule + ")");
  journal_.Note("refused", member.id, rule);
  roster_.NoteError(member.id, "refused: " + rule);
  roster_.Unseat(member.slot);
  refused_ = true;
}

void Job::RequeueIfRefused() {
  // Members that are still loading may refuse too, and the user should hear of them all at once.
  const auto ready = [](const auto& entry) { return entry.second.ready(); };
  if (!refused_ || !std::ranges::all_of(roster_.members(), ready)) return;
  refused_ = false;
  if (running() && roster_.size() < least_workers() && !stopping())
    StopAfterCheckpoint({v1::JOB_STATE_QUEUED, "it has too few workers that allow it", ""});
}

void Job::Release(Member& member, absl::Time until) {
  if (member.holds_piece()) hub_.group()->Lose(member, until);
  member.task.reset();
}

void Job::Fail(Member& member, const std::string& error, bool permanent) {
  const int piece_failures = member.holds_piece() ? hub_.group()->Fail(member) : 0;
  member.task.reset();
  Strike(member, error, permanent, piece_failures);
}

void Job::Strike(Member& member, const std::string& error, bool permanent, int piece_failures) {
  journal_.Note("task_failed", member.id, error);
  pace_.OnFailure();
  const Roster::Penalty penalty = roster_.Strike(member, error, permanent, progress().has_value());
  if (penalty == Roster::Penalty::kDropWorker) {
    // If it failed as a replica of an earlier generation, it may have another task by now.
    Release(member, member.task_start);
    journal_.Note("left", member.id, "it was dropped from the job");
    roster_.Unseat(member.slot);
  } else if (penalty == Roster::Penalty::kFailJob || piece_failures >= Roster::kMaxTries) {
    Stop(v1::JOB_STATE_FAILED, absl::StrCat(permanent ? "" : "three tries failed, the last on ",
                                            "worker ", member.id, ": ", error));
  }
}

}  // namespace regatta
