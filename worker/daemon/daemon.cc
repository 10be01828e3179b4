#include "worker/daemon/daemon.h"

#include <poll.h>

#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/base/supervisor.h"
#include "common/base/text.h"
#include "common/job/traits.h"
#include "google/protobuf/util/message_differencer.h"

namespace regatta {
namespace {

constexpr int kPollMilliseconds = 100;
constexpr absl::Duration kListingPeriod = absl::Seconds(2);
// A new token may reach a worker a moment before its servers.
constexpr absl::Duration kTokenPatience = absl::Seconds(2);

std::optional<uint64_t> RoundOf(const v1::Task& task) {
  if (task.has_train()) return task.train().round();
  if (task.has_score()) return task.score().round();
  return task.has_evaluate() ? std::optional(task.evaluate().round()) : std::nullopt;
}

}  // namespace

Daemon::Daemon(DaemonConfig config)
    : config_(std::move(config)),
      device_(config_.self.device()),
      meter_(device_),
      files_(config_.trainer) {}

absl::Status Daemon::Run(const v1::Device& proven, StopSignals& signals) {
  *config_.self.mutable_device() = *config_.trainer.mutable_device() = proven;
  CoordinatorLink link(config_.trainer.coordinator(), config_.self);
  std::string_view reason;
  while (reason.empty()) {
    Sleep(signals, link);
    const absl::Time now = MonotonicNow();
    if (signals.Await(absl::ZeroDuration()) != 0) {
      leave_by_ = leave_by_ ? now : now + config_.grace;
      LogInfo("leaving after this task, or in ", absl::FormatDuration(*leave_by_ - now),
              "; signal again to leave at once");
      NotifySupervisor("STOPPING=1");
      link.ReportDraining();
    }
    if (const std::optional<v1::AttendResponse> response = link.Take()) {
      if (response->assignment().draining() && !assignment_.draining()) link.ReportDraining();
      Follow(*response);
    }
    TendTrainer(link, now);
    TendFiles(link, now);
    if (heartbeat_ != nullptr) heartbeat_->Update(Describe());
    RETURN_IF_ERROR(CheckStanding(link, now));
    reason = ReasonToExit(link.connected(), now);
  }
  LogInfo("exiting: ", reason);
  heartbeat_.reset();
  trainer_.reset();
  return absl::OkStatus();
}

void Daemon::Sleep(const StopSignals& signals, const CoordinatorLink& link) const {
  std::vector<int> descriptors = trainer_ == nullptr ? std::vector<int>() : trainer_->descriptors();
  descriptors.insert(descriptors.end(), {signals.descriptor(), link.descriptor()});
  std::vector<pollfd> wanted;
  wanted.reserve(descriptors.size());
  for (const int fd : descriptors) wanted.push_back({.fd = fd, .events = POLLIN, .revents = 0});
  poll(wanted.data(), wanted.size(), kPollMilliseconds);
}

void Daemon::Follow(const v1::AttendResponse& response) {
  heartbeat_timeout_ = FromProto(response.heartbeat_timeout());
  const std::string& lighthouse =
      response.lighthouse().empty() ? config_.trainer.coordinator() : response.lighthouse();
  if (heartbeat_ == nullptr || heartbeat_->address() != lighthouse) {
    heartbeat_ = std::make_unique<Heartbeat>(lighthouse, Describe());
  }
  const v1::Assignment& next = response.assignment();
  if (!response.has_assignment() ||
      google::protobuf::util::MessageDifferencer::Equals(next, assignment_)) {
    return;
  }
  SetLogFields({next.job_id(), config_.self.id(), RoundOf(next.task())});
  if (next.job_id() != assignment_.job_id()) {
    trainer_.reset();
    // A worker that is sent away may be back in time to use its snapshot, as may a paused job.
    if (!next.job_id().empty() || !(next.dismissed() || next.pausing()))
      files_.SwitchTo(next.job_id());
    files_listed_ = absl::InfinitePast();
    LogInfo(next.job_id().empty() ? "idle" : "working on job ", next.job_id());
  }
  // The job was stopped meanwhile, or restored from a backup: what the trainer holds never
  // happened.
  if (trainer_ != nullptr && std::ranges::count(next.generation_ids(), trainer_generation_id_) == 0)
    trainer_.reset();
  if (next.has_task()) trainer_generation_id_ = next.task().ref().generation_id();
  assignment_ = next;
  if (next.has_task())
    last_replica_task_ = next.task().has_replicate() ? next.task().ref() : v1::TaskRef();
  if (trainer_ != nullptr) trainer_->Send(assignment_, heartbeat_->address());
}

bool Daemon::HasWork() const {
  return assignment_.has_task() && !SameTask(assignment_.task().ref(), failed_task_);
}

void Daemon::Fail(CoordinatorLink& link, const v1::TaskFailure& failure) {
  // That of an earlier task is reported too: it may be why there is a new one.
  if (failure.ref().job_id().empty() || SameTask(failure.ref(), failed_task_)) return;
  LogWarning(failure.error());
  failed_task_ = failure.ref();
  link.ReportFailure(failure);
  const Lock lock(mu_);
  ++vitals_.task_failures;
}

void Daemon::TendFiles(CoordinatorLink& link, absl::Time now) {
  for (const v1::JobRelease& release : link.TakeReleases()) {
    if (release.job_id() != assignment_.job_id()) files_.Release(release);
  }
  if (now - files_listed_ < kListingPeriod) return;
  files_listed_ = now;
  std::vector<std::string> stored = files_.List();
  std::erase(stored, assignment_.job_id());
  link.ReportStored(stored);
}

bool Daemon::Abandoned(bool connected, absl::Time now) {
  // A mesh trains on without the coordinator, for as long as it has its lighthouse.
  const bool in_mesh = assignment_.task().has_replicate() && heartbeat_->standing().ok();
  cut_off_since_ = connected || in_mesh ? absl::InfiniteFuture() : std::min(cut_off_since_, now);
  return now - cut_off_since_ >= FromProto(assignment_.job().timeouts().stall());
}

void Daemon::TendTrainer(CoordinatorLink& link, absl::Time now) {
  if (Abandoned(link.connected(), now)) {
    if (trainer_ != nullptr)
      LogWarning("ending the trainer, as the coordinator has been gone for timeouts.stall");
    trainer_.reset();
    return;
  }
  TrainerProcess::News news;
  bool short_of_resources = false;
  const absl::Duration stall = FromProto(assignment_.job().timeouts().stall());
  if (trainer_ != nullptr) {
    news = trainer_->Poll(HasWork(), {.silence = heartbeat_timeout_, .stall = stall}, now);
  } else if (HasWork()) {
    absl::StatusOr<std::unique_ptr<TrainerProcess>> started =
        TrainerProcess::Start(config_.trainer, stall, now);
    if (started.ok()) {
      trainer_ = *std::move(started);
      trainer_->Send(assignment_, heartbeat_->address());
      const Lock lock(mu_);
      ++vitals_.trainer_starts;
    } else {
      news.end = started.status().message();
      short_of_resources = absl::IsUnavailable(started.status());
    }
  }
  for (const std::string& line : news.output) LogInfo("trainer: ", line);
  link.ReportOutput(assignment_.job_id(), news.output);
  if (news.failure) Fail(link, *news.failure);
  if (news.end) {
    trainer_.reset();
    v1::TaskFailure failure;
    *failure.mutable_ref() = assignment_.has_task() ? assignment_.task().ref() : last_replica_task_;
    failure.set_error(*news.end);
    failure.set_transient(short_of_resources);
    if (!news.failure) Fail(link, failure);
  }
}

v1::Member Daemon::Describe() const {
  v1::Member member;
  member.set_id(config_.self.id());
  member.set_incarnation(config_.self.incarnation());
  member.set_phase(trainer_ == nullptr ? "idle" : trainer_->pulse().phase());
  if (trainer_ != nullptr) member.set_progress(trainer_->pulse().progress());
  if (device_.kind() == "cuda") *member.mutable_gpu_usage() = meter_.Latest();
  if (!assignment_.job_id().empty()) {
    v1::JobClaim& claim = *member.mutable_claim();
    claim.set_job_id(assignment_.job_id());
    claim.set_generation(assignment_.generation());
    claim.set_key(assignment_.quorum_key());
    if (!assignment_.generation_ids().empty())
      claim.set_generation_id(*assignment_.generation_ids().rbegin());
    claim.set_min_members(assignment_.job().workers().min());
  }
  return member;
}

absl::Status Daemon::CheckStanding(const CoordinatorLink& link, absl::Time now) {
  const absl::Status unreachable = absl::UnavailableError("not connected to the coordinator");
  absl::Status standing = heartbeat_ == nullptr ? unreachable : heartbeat_->standing();
  {
    const Lock lock(mu_);
    vitals_.ready = link.connected() ? standing : unreachable;
    vitals_.busy = !assignment_.job_id().empty();
  }
  was_accepted_ |= standing.ok();
  if (!link.refusal().ok())
    standing = Prefixed("the coordinator refuses this worker", link.refusal());
  // Once it has been accepted, it waits for a new token as it would for a server.
  const bool barred =
      absl::IsPermissionDenied(standing) || (absl::IsUnauthenticated(standing) && !was_accepted_);
  if (!barred && !absl::IsAlreadyExists(standing)) {
    refused_since_ = absl::InfiniteFuture();
    return absl::OkStatus();
  }
  refused_since_ = std::min(refused_since_, now);
  // The holder of our id may be our own predecessor, which the lighthouse has yet to give up on.
  const absl::Duration patience = barred ? kTokenPatience : heartbeat_timeout_ + absl::Seconds(1);
  const bool final = was_accepted_ || now - refused_since_ > patience;
  return final ? standing : absl::OkStatus();
}

std::string_view Daemon::ReasonToExit(bool connected, absl::Time now) {
  if (assignment_.dismissed()) return "the coordinator has let it go";
  if (leave_by_ && !HasWork()) return "it has drained";
  if (leave_by_ && now >= *leave_by_) return "the grace period is over";
  const bool idle = assignment_.job_id().empty() || !connected;
  idle_since_ = idle ? std::min(idle_since_, now) : absl::InfiniteFuture();
  return now - idle_since_ >= config_.exit_when_idle ? "it has been idle for long enough" : "";
}

absl::Status Daemon::Ready() const {
  const Lock lock(mu_);
  return vitals_.ready;
}

void Daemon::Collect(Metrics& metrics) const {
  const Metrics::Labels own = {{"worker", config_.self.id()}};
  const v1::GpuUsage usage = meter_.Latest();
  if (usage.has_memory_used_bytes()) {
    metrics.Add("regatta_worker_gpu_memory_used_bytes", "The GPU's memory in use, by any process.",
                usage.memory_used_bytes(), own);
  }
  if (usage.has_utilization()) {
    metrics.Add("regatta_worker_gpu_utilization_ratio", "The share of the time that it computes.",
                usage.utilization(), own);
  }
  const Lock lock(mu_);
  metrics.Add("regatta_worker_ready", "1 while the cluster counts it in.", vitals_.ready.ok(), own);
  metrics.Add("regatta_worker_busy", "1 while it has a job.", vitals_.busy, own);
  metrics.Add("regatta_worker_trainer_starts_total", "Trainers started.", vitals_.trainer_starts,
              own);
  metrics.Add("regatta_worker_task_failures_total", "Tasks failed.", vitals_.task_failures, own);
  metrics.Add("regatta_worker_device_memory_bytes", "The device's memory.", device_.memory_bytes(),
              {{"worker", config_.self.id()}, {"device", device_.name()}});
}

}  // namespace regatta
