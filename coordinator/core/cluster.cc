#include "coordinator/core/cluster.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/job_change.h"
#include "common/job/traits.h"
#include "coordinator/core/clients.h"

namespace regatta {
namespace {

constexpr size_t kMaxWorkers = 20000;
constexpr size_t kMaxWorkerInfoBytes = 64 << 10;
constexpr size_t kJobsNamed = 10;

constexpr absl::Duration kReportSilence = absl::Seconds(15);
// Workers are often told to stop at the same moment as their coordinator. It waits this long for
// them to say so, since a mesh whose workers all leave keeps only what it can checkpoint.
constexpr absl::Duration kTimeToHearOfDraining = absl::Seconds(2);

// A heartbeat may be older than the task, so it is believed only about what the task does not say.
std::string PhaseOf(const Member& member, const v1::Member* pulse) {
  std::string heard = member.task && pulse != nullptr ? pulse->phase() : "idle";
  if (member.strikes > 0 && (heard == "idle" || heard == "starting")) return "failed";
  const bool vague = heard == "idle" || heard == "training" || heard == "evaluating";
  if (!member.task || member.task->has_replicate() || !vague) return heard;
  if (member.task->has_train()) return "training";
  if (member.task->has_finish()) return "finishing";
  if (member.task->has_score()) return "scoring";
  return member.task->has_evaluate() || member.task->has_pool() ? "evaluating" : "loading";
}

}  // namespace

absl::Status Cluster::NoSuchJob(const std::string& id) const {
  if (damaged_.contains(id)) {
    return absl::DataLossError(
        absl::StrCat("the record of job ", id, " is damaged. Its checkpoints are in jobs/", id,
                     " of the state folder, for model.init_from. An admin may delete the job."));
  }
  return absl::NotFoundError(
      absl::StrCat("there is no job ", Quoted(id), ". `coordinator list` shows the ids."));
}

void Cluster::AddJob(JobRecord record, std::optional<Progress> progress) {
  const std::string id = record.id();
  if (jobs_.contains(id)) return;
  jobs_[id] = std::make_unique<Job>(std::move(record), std::move(progress), seed_, date_, outbox_);
  queue_.Update(*(active_[id] = jobs_[id].get()));
}

size_t Cluster::active_jobs() const {
  return queue_.size() +
         std::ranges::count_if(active_, [](const auto& entry) { return entry.second->running(); });
}

absl::StatusOr<Job*> Cluster::FindJob(const std::string& id) {
  const auto job = jobs_.find(id);
  if (job == jobs_.end()) return NoSuchJob(id);
  return active_[id] = job->second.get();
}

absl::StatusOr<std::string> Cluster::Identify(const std::string& text) const {
  if (jobs_.contains(text)) return text;
  std::vector<std::string> ids;
  for (const auto& [id, job] : jobs_) {
    if (job->spec().name() == text) ids.push_back(id);
  }
  const bool by_prefix = ids.empty() && !text.empty() && !deleted_.contains(text);
  for (auto job = jobs_.lower_bound(text);
       by_prefix && job != jobs_.end() && job->first.starts_with(text); ++job)
    ids.push_back(job->first);
  if (ids.empty() || damaged_.contains(text)) return NoSuchJob(text);
  if (ids.size() == 1) return ids[0];
  return absl::InvalidArgumentError(absl::StrCat(
      Quoted(text), " fits ", ids.size(),
      " jobs: ", absl::StrJoin(std::span(ids).first(std::min(ids.size(), kJobsNamed)), ", "),
      ids.size() > kJobsNamed ? " and more" : "", ". Give more of the id."));
}

absl::StatusOr<std::vector<std::string>> Cluster::Change(const std::string& id,
                                                         const v1::JobSpec& changed, bool resume,
                                                         const std::string& actor) {
  ASSIGN_OR_RETURN(Job * job, FindJob(id));
  RETURN_IF_ERROR(job->CheckChange(changed, resume));
  const std::vector<SettingChange> changes = ChangesBetween(job->spec(), changed);
  if (std::ranges::all_of(changes, &SettingChange::OfQueue)) {
    // A job that has succeeded is only renamed.
    resume &= changes.empty() || job->record().state() != v1::JOB_STATE_SUCCEEDED;
  } else {
    JobRecord record = job->record();
    *record.mutable_spec() = changed;
    record.set_revision(record.revision() + 1);
    jobs_[id] = std::make_unique<Job>(std::move(record), job->progress(), seed_, date_, outbox_);
    job = active_[id] = jobs_[id].get();
    queue_.Update(*job);
    FindSeats();
  }
  std::vector<std::string> texts;
  std::ranges::transform(changes, std::back_inserter(texts), &SettingChange::Describe);
  job->NoteChange(changed, absl::StrJoin(texts, ", "), actor);
  // The first record to be saved must have both the change and the state.
  if (resume) {
    RETURN_IF_ERROR(job->Resume(actor));
  } else {
    job->Save();
  }
  return texts;
}

absl::Status Cluster::Delete(const std::string& id) {
  if (damaged_.erase(id) == 0) {
    ASSIGN_OR_RETURN(const Job* job, FindJob(id));
    if (job->queued() || job->running()) {
      return absl::FailedPreconditionError(
          absl::StrCat("job ", id, " is ", StateName(job->record().state()), ". Cancel it first."));
    }
  }
  outbox_.push_back({.job_id = id, .action = DeleteJob{}});
  deleted_.insert(id);
  queue_.Remove(id);
  active_.erase(id);
  jobs_.erase(id);
  FindSeats();
  return absl::OkStatus();
}

void Cluster::OnDiskDone(const DiskOp& op, const DiskResult& result, absl::Time now) {
  if (const absl::StatusOr<Job*> job = FindJob(op.job_id); job.ok()) {
    (*job)->OnDiskDone(op, result, now);
  }
}

absl::Status Cluster::Attach(const v1::AttendRequest& request) {
  const v1::WorkerInfo& info = request.worker();
  RETURN_IF_ERROR(CheckId(info.id()));
  if (info.incarnation() == 0 || info.ByteSizeLong() > kMaxWorkerInfoBytes) {
    return absl::InvalidArgumentError("a worker needs an incarnation, and at most 64 KiB.");
  }
  if (workers_.size() >= kMaxWorkers && !workers_.contains(info.incarnation())) {
    return absl::ResourceExhaustedError(
        absl::StrCat("this coordinator has its limit of ", kMaxWorkers, " workers."));
  }
  if (const std::string known = IdOf(info.incarnation()); !known.empty() && known != info.id()) {
    return absl::PermissionDeniedError("that incarnation is another worker's.");
  }
  const auto [position, is_new] = workers_.try_emplace(info.incarnation());
  Worker& worker = position->second;
  if (is_new) {
    worker.info = info;
    worker.last_job = request.job_id();
    worker.last_slot = request.slot();
    worker.draining = std::ranges::count(dismissed_, info.incarnation()) > 0;
  }
  worker.reports_regularly = request.reports_regularly();
  worker.heard = absl::InfiniteFuture();
  ++worker.connections;
  return absl::OkStatus();
}

void Cluster::Detach(uint64_t incarnation, absl::Time now) {
  Worker& worker = workers_.at(incarnation);
  --worker.connections;
  worker.detached = now;
}

void Cluster::OnReport(const v1::ReportRequest& report) {
  const auto worker = workers_.find(report.incarnation());
  if (worker == workers_.end()) return;
  worker->second.heard = absl::InfiniteFuture();
  worker->second.draining |= report.draining();
  if (const absl::StatusOr<Job*> job = FindJob(report.job_id());
      job.ok() && !report.output().empty()) {
    (*job)->OnOutput(worker->second.info.id(), {report.output().begin(), report.output().end()});
  }
  if (const absl::StatusOr<Job*> job = FindJob(report.failure().ref().job_id()); job.ok()) {
    (*job)->OnFailure(report.failure());
  }
}

std::vector<v1::JobRelease> Cluster::Releases(const std::string& worker_id,
                                              const std::vector<std::string>& job_ids) const {
  std::vector<v1::JobRelease> releases;
  for (const std::string& id : job_ids) {
    std::optional<v1::JobRelease> release;
    if (const auto found = jobs_.find(id); found != jobs_.end()) {
      const Job& job = *found->second;
      const std::optional<Progress>& last = job.progress();
      if (job.record().state() == v1::JOB_STATE_SUCCEEDED && last && IsFinal(job.plan(), *last))
        release = ReleaseOf(job.plan(), *last, worker_id);
    } else if (deleted_.contains(id)) {
      release.emplace().set_everything(true);
    }
    if (release) releases.emplace_back(*release).set_job_id(id);
  }
  return releases;
}

bool Cluster::IsSilent(uint64_t incarnation, absl::Time now) const {
  const Worker& worker = workers_.at(incarnation);
  return worker.reports_regularly && !pause_.Overdue(now, heartbeat_timeout_ / 2) &&
         now - worker.heard >= std::max(kReportSilence, heartbeat_timeout_);
}

absl::Status Cluster::Dismiss(const std::string& worker_id, bool at_once,
                              const std::string& actor) {
  bool found = false;
  for (auto& [incarnation, worker] : workers_) {
    if (worker.info.id() != worker_id) continue;
    worker.draining = found = true;
    worker.evicted |= at_once;
    worker.dismissed_by = actor;
  }
  if (found) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("there is no worker ", Quoted(worker_id),
                                          ". `coordinator workers` shows them."));
}

void Cluster::OnView(const v1::View& view) {
  if (lighthouse_incarnation_ != 0 && lighthouse_incarnation_ != view.incarnation()) {
    for (const auto& [id, job] : active_) {
      if (job->running()) job->RestartAfterFailure("the lighthouse restarted");
    }
    // The new lighthouse has yet to hear from anyone.
    unconfirmed_ = std::move(alive_);
  }
  lighthouse_reachable_ = true;
  lighthouse_incarnation_ = view.incarnation();
  heartbeat_timeout_ = FromProto(view.heartbeat_timeout());
  if (view.settled()) unconfirmed_.clear();
  for (const v1::Member& member : view.members()) unconfirmed_.erase(member.id());
  alive_ = unconfirmed_;
  for (const v1::Member& member : view.members()) alive_[member.id()] = member;
  quorums_.clear();
  for (const v1::Quorum& quorum : view.quorums())
    quorums_[{quorum.job_id(), quorum.key_digest()}] = quorum;
}

const v1::Member* Cluster::Pulse(const Worker& worker) const {
  const auto member = alive_.find(worker.info.id());
  const bool alive =
      member != alive_.end() && member->second.incarnation() == worker.info.incarnation();
  return alive ? &member->second : nullptr;
}

const v1::Quorum& Cluster::QuorumOf(const Job& job) const {
  const auto quorum = quorums_.find({job.id(), job.key_digest()});
  return quorum == quorums_.end() ? v1::Quorum::default_instance() : quorum->second;
}

void Cluster::NoticePause(absl::Time now) {
  if (pause_.Observe(now, heartbeat_timeout_ / 2) == absl::ZeroDuration()) return;
  for (auto& [incarnation, worker] : workers_) worker.detached = worker.heard = now;
  for (const auto& [id, job] : active_) job->ForgiveDelay(now);
}

void Cluster::FindSeats() {
  for (auto& [incarnation, worker] : workers_) worker.job = nullptr;
  for (const auto& [id, job] : active_) {
    for (const auto& [slot, member] : job->roster().members()) {
      Worker& worker = workers_.at(member.incarnation);
      worker.job = job;
      worker.slot = slot;
      worker.last_job = id;
      worker.last_slot = slot;
    }
  }
}

void Cluster::DropLostWorkers(absl::Time now) {
  for (auto next = workers_.begin(); next != workers_.end();) {
    Worker& worker = next->second;
    const v1::Member* pulse = Pulse(worker);
    const bool dead = pulse == nullptr;
    worker.heard = std::min(worker.heard, now);
    if (worker.job != nullptr && !dead) worker.job->Observe(worker.slot, *pulse);
    const bool out_of_reach =
        worker.connections == 0 && now - worker.detached >= heartbeat_timeout_;
    if (worker.job != nullptr && worker.draining)
      worker.job->Drain(worker.slot, worker.dismissed_by);
    if (worker.job != nullptr && (dead || out_of_reach || worker.evicted)) {
      std::string_view why = dead ? "the lighthouse lost it" : "it cannot reach the coordinator";
      if (worker.evicted) why = "it was evicted";
      std::exchange(worker.job, nullptr)
          ->Unseat(worker.slot, why, now, worker.evicted ? worker.dismissed_by : "");
    }
    const bool gone = out_of_reach || (dead && worker.connections == 0);
    if (gone && worker.draining) dismissed_.push_back(next->first);
    if (dismissed_.size() > kMaxWorkers) dismissed_.pop_front();
    next = gone ? workers_.erase(next) : std::next(next);
  }
}

std::vector<Offer> Cluster::Offers() const {
  std::vector<Offer> offers;
  for (const auto& [id, member] : alive_) {
    const auto found = workers_.find(member.incarnation());
    if (found == workers_.end()) continue;
    const Worker& worker = found->second;
    if (worker.info.id() == id && worker.connections > 0 && !worker.draining) {
      offers.push_back({&worker.info, worker.job != nullptr, worker.last_job, worker.last_slot});
    }
  }
  return offers;
}

// Gives whether any job let workers go.
bool Cluster::AdvanceJobs(absl::Time now) {
  bool freed = false;
  for (auto next = active_.begin(); next != active_.end();) {
    Job& job = *next->second;
    const size_t before = job.roster().size();
    job.Advance(QuorumOf(job), !stopping(), now);
    job.Account(QuorumOf(job), now);
    queue_.Update(job);
    freed |= job.roster().size() < before;
    next = job.dormant() ? active_.erase(next) : std::next(next);
  }
  return freed;
}

Cluster::Effects Cluster::Settle(absl::Time now) {
  NoticePause(now);
  FindSeats();
  DropLostWorkers(now);
  for (bool again = true; again;) {
    std::vector<Job*> running;
    for (const auto& [id, job] : active_) {
      queue_.Update(*job);
      if (job->running()) running.push_back(job);
    }
    if (!stopping()) {
      for (Job* started : scheduler_.Place(std::move(running), queue_, Offers(), now))
        active_[started->id()] = started;
    }
    again = AdvanceJobs(now);
    FindSeats();
  }
  Effects effects{.disk_ops = std::exchange(outbox_, {}), .reassigned = {}};
  for (auto& [incarnation, worker] : workers_) {
    Fingerprint current = FingerprintOf(worker);
    if (current == worker.announced) continue;
    worker.announced = std::move(current);
    ++worker.revision;
    effects.reassigned.push_back(incarnation);
  }
  return effects;
}

Cluster::Fingerprint Cluster::FingerprintOf(const Worker& worker) const {
  if (worker.job == nullptr)
    return {Pulse(worker) != nullptr, worker.draining, "", 0, 0, 0, false, false};
  const auto& task = worker.job->roster().members().at(worker.slot).task;
  return {true,
          worker.draining,
          worker.job->id(),
          worker.slot,
          worker.job->record().generation(),
          task ? task->ref().number() : 0,
          worker.job->stopping(),
          worker.slot == worker.job->roster().members().begin()->first};
}

std::optional<v1::Assignment> Cluster::AssignmentOf(uint64_t incarnation) const {
  const Worker& worker = workers_.at(incarnation);
  if (worker.job != nullptr) return worker.job->AssignmentOf(worker.slot);
  // A coordinator that is stopping seats nobody, and must not make a returning worker drop its job.
  if (!worker.draining && (Pulse(worker) == nullptr || stopping())) return std::nullopt;
  v1::Assignment idle;
  idle.set_dismissed(worker.draining);
  const auto last = jobs_.find(worker.last_job);
  idle.set_pausing(last != jobs_.end() && last->second->record().state() == v1::JOB_STATE_PAUSED);
  return idle;
}

std::vector<const Job*> Cluster::Queue() const {
  std::vector<const Job*> queue;
  queue.reserve(queue_.size());
  for (const Job* job : queue_.jobs()) queue.push_back(job);
  return queue;
}

v1::JobStatus Cluster::Describe(const Job& job, const std::vector<Offer>& offers,
                                const std::vector<const Job*>& queue, absl::Time now) const {
  v1::JobStatus status = job.Status(QuorumOf(job));
  if (job.queued()) {
    const auto own =
        std::ranges::lower_bound(queue, JobQueue::RankOf(job), {},
                                 [](const Job* other) { return JobQueue::RankOf(*other); });
    const auto ahead = static_cast<size_t>(own - queue.begin());
    status.set_queue_position(ahead + 1);
    for (size_t i = 0; i < std::min(ahead, kJobsNamed); ++i) status.add_jobs_ahead(queue[i]->id());
  }
  std::map<std::string_view, const v1::Member*> pulses;
  for (const auto& [slot, member] : job.roster().members()) {
    pulses[member.id] = Pulse(workers_.at(member.incarnation));
  }
  for (v1::JobWorker& worker : *status.mutable_workers()) {
    const v1::Member* pulse = pulses[worker.id()];
    if (pulse == nullptr) continue;
    worker.set_phase(Printable(pulse->phase(), 32));
    worker.set_progress(pulse->progress());
  }
  if (status.state() != v1::JOB_STATE_QUEUED && status.state() != v1::JOB_STATE_RUNNING) {
    return status;
  }
  if (job.roster().size() < job.least_workers() && !job.stopping()) {
    status.set_waiting_for(scheduler_.Explain(job, offers, now));
  }
  if (!lighthouse_reachable_ && (job.plan().mesh || !status.waiting_for().empty())) {
    status.set_waiting_for("the lighthouse, which does not answer (see serve's --lighthouse)");
  }
  return status;
}

absl::StatusOr<v1::GetJobResponse> Cluster::GetJob(const std::string& id, absl::Time now) const {
  const auto job = jobs_.find(id);
  if (job == jobs_.end()) return NoSuchJob(id);
  v1::GetJobResponse response;
  *response.mutable_status() = Describe(
      *job->second, Offers(), job->second->queued() ? Queue() : std::vector<const Job*>(), now);
  *response.mutable_job() = job->second->spec();
  return response;
}

std::vector<v1::JobStatus> Cluster::ListJobs(bool active_only, absl::Time now) const {
  const std::vector<Offer> offers = Offers();
  const std::vector<const Job*> queue = Queue();
  std::vector<v1::JobStatus> statuses;
  for (const auto& [id, job] : jobs_) {
    if (!active_only || job->queued() || job->running()) {
      statuses.push_back(Describe(*job, offers, queue, now));
    }
  }
  std::ranges::stable_sort(statuses, {},
                           [](const v1::JobStatus& job) { return FromProto(job.submit_time()); });
  return statuses;
}

std::vector<v1::WorkerStatus> Cluster::ListWorkers() const {
  std::vector<v1::WorkerStatus> statuses;
  for (const auto& [incarnation, worker] : workers_) {
    const v1::Member* pulse = Pulse(worker);
    // Skip an incarnation that another with the same id has superseded, or that is being refused.
    if (pulse == nullptr && alive_.contains(worker.info.id())) continue;
    v1::WorkerStatus& status = statuses.emplace_back();
    status.set_id(worker.info.id());
    status.set_state(worker.job == nullptr ? "idle" : "busy");
    if (worker.draining) status.set_state("draining");
    if (pulse == nullptr || worker.connections == 0) status.set_state("unreachable");
    if (worker.job != nullptr) status.set_job_id(worker.job->id());
    if (pulse != nullptr) status.set_phase(Printable(pulse->phase(), 32));
    if (pulse != nullptr && pulse->has_gpu_usage())
      *status.mutable_gpu_usage() = pulse->gpu_usage();
    *status.mutable_device() = worker.info.device();
    if (worker.info.has_script_device())
      *status.mutable_script_device() = worker.info.script_device();
    status.set_builtin_refusal(worker.info.builtin_refusal());
    *status.mutable_labels() = worker.info.labels();
    status.set_version(worker.info.version());
  }
  std::ranges::sort(statuses, {}, [](const v1::WorkerStatus& status) { return status.id(); });
  return statuses;
}

std::map<v1::JobState, size_t> Cluster::CountJobs() const {
  std::map<v1::JobState, size_t> counts;
  for (const auto& [id, job] : jobs_) ++counts[job->record().state()];
  return counts;
}

std::vector<Sighting> Cluster::Sightings() const {
  std::vector<Sighting> all;
  for (const auto& [id, job] : active_) {
    if (job->running()) all.push_back({id, {}});
    for (const auto& [slot, member] : job->roster().members()) {
      all.back().workers.push_back(
          {member.id, PhaseOf(member, Pulse(workers_.at(member.incarnation))), member.draining});
    }
  }
  return all;
}

std::string Cluster::IdOf(uint64_t incarnation) const {
  const auto worker = workers_.find(incarnation);
  return worker == workers_.end() ? "" : worker->second.info.id();
}

bool Cluster::Quiet(absl::Time now) const {
  const bool early = now - stopping_since_.value_or(now) < kTimeToHearOfDraining;
  return std::ranges::all_of(active_, [&](const auto& entry) {
    const Job& job = *entry.second;
    return job.quiet() && !job.has_draining_replica() && !(early && job.replicating());
  });
}

}  // namespace regatta
