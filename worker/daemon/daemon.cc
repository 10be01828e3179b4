#include "worker/daemon/daemon.h"

#include <poll.h>

#include "absl/time/clock.h"
#include "common/base/log.h"
#include "common/base/status_macros.h"
#include "common/base/supervisor.h"
#include "common/base/text.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr int kPollMilliseconds = 100;
constexpr absl::Duration kListingPeriod = absl::Seconds(2);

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
      files_(config_.trainer),
      agent_(config_.self, config_.agent) {}

absl::Status Daemon::Run(const v1::WorkerInfo& proven, StopSignals& signals) {
  *config_.trainer.mutable_device() = proven.device();
  CoordinatorLink link(config_.trainer.coordinator(), proven);
  std::string_view reason;
  absl::Status standing;
  while (reason.empty() && standing.ok()) {
    Sleep(signals, link);
    const absl::Time now = MonotonicNow();
    if (signals.Await(absl::ZeroDuration()) != 0) {
      if (const absl::Duration grace = agent_.AskToLeave(now); grace > absl::ZeroDuration()) {
        LogInfo("leaving after this task, or in ", absl::FormatDuration(grace),
                "; signal again to leave at once");
      }
      NotifySupervisor("STOPPING=1");
      link.ReportDraining();
    }
    if (const std::optional<v1::AttendResponse> response = link.Take()) {
      if (response->assignment().draining() && !agent_.assignment().draining())
        link.ReportDraining();
      Follow(*response, now);
    }
    TendTrainer(link, now);
    TendFiles(link, now);
    TendHeartbeat(now);
    standing = CheckStanding(link, now);
    reason = config_.caller && config_.caller->Gone() ? "the Python process has ended"
                                                      : agent_.ReasonToExit(link.connected(), now);
  }
  if (standing.ok()) LogInfo("exiting: ", reason);
  heartbeat_.reset();
  for (DropTrainer(MonotonicNow()); trainer_ != nullptr; absl::SleepFor(absl::Milliseconds(2))) {
    const TrainerProcess::News news = trainer_->Poll(/*has_task=*/false, {}, MonotonicNow());
    PassOn(news, link);
    if (news.end) trainer_.reset();
  }
  return standing;
}

void Daemon::Sleep(const StopSignals& signals, const CoordinatorLink& link) const {
  std::vector<int> descriptors = trainer_ == nullptr ? std::vector<int>() : trainer_->descriptors();
  descriptors.insert(descriptors.end(), {signals.descriptor(), link.descriptor()});
  if (config_.caller) descriptors.push_back(config_.caller->descriptor());
  std::vector<pollfd> wanted;
  wanted.reserve(descriptors.size());
  for (const int fd : descriptors) wanted.push_back({.fd = fd, .events = POLLIN, .revents = 0});
  poll(wanted.data(), wanted.size(), kPollMilliseconds);
}

void Daemon::Follow(const v1::AttendResponse& response, absl::Time now) {
  lighthouse_ =
      response.lighthouse().empty() ? config_.trainer.coordinator() : response.lighthouse();
  const std::optional<Agent::Change> change = agent_.Follow(response);
  if (!change) return;
  const v1::Assignment& next = agent_.assignment();
  SetLogFields({next.job_id(), config_.self.id(), RoundOf(next.task())});
  if (change->trainer) DropTrainer(now);
  if (change->files) files_.SwitchTo(next.job_id());
  if (change->job) {
    files_listed_ = absl::InfinitePast();
    LogInfo(next.job_id().empty() ? "idle" : "working on job ", next.job_id());
  }
  if (trainer_ != nullptr && !trainer_->retiring()) trainer_->Send(next, lighthouse_);
}

void Daemon::Fail(CoordinatorLink& link, const v1::TaskFailure& failure) {
  if (!agent_.NoteFailure(failure)) return;
  LogWarning(failure.refused() ? "the policy refuses the job: " : "", failure.error());
  link.ReportFailure(failure);
  const Lock lock(mu_);
  ++vitals_.task_failures;
}

void Daemon::TendFiles(CoordinatorLink& link, absl::Time now) {
  const std::string& job_id = agent_.assignment().job_id();
  for (const v1::JobRelease& release : link.TakeReleases()) {
    if (release.job_id() != job_id) files_.Release(release);
  }
  if (now - files_listed_ < kListingPeriod) return;
  files_listed_ = now;
  std::vector<std::string> stored = files_.List();
  std::erase(stored, job_id);
  link.ReportStored(stored);
}

void Daemon::DropTrainer(absl::Time now) {
  if (trainer_ != nullptr && !trainer_->Retire(now)) trainer_.reset();
}

void Daemon::PassOn(const TrainerProcess::News& news, CoordinatorLink& link) {
  for (const auto* lines : {&news.output, &news.notes}) {
    for (const std::string& line : *lines) LogInfo("trainer: ", line);
  }
  if (!trainer_->keeps_output()) link.ReportOutput(trainer_->job_id(), news.output);
  link.ReportOutput(trainer_->job_id(), news.notes);
}

void Daemon::TendTrainer(CoordinatorLink& link, absl::Time now) {
  const bool has_lighthouse = heartbeat_ != nullptr && heartbeat_->standing().ok();
  const bool abandoned = agent_.Abandoned(link.connected(), has_lighthouse, now);
  if (abandoned && trainer_ != nullptr && !trainer_->retiring()) {
    LogWarning("ending the trainer, as the coordinator has been gone for timeouts.stall");
    DropTrainer(now);
  }
  v1::TaskFailure end;
  *end.mutable_ref() = agent_.TaskInHand();
  if (trainer_ != nullptr) {
    const absl::Duration stall = FromProto(agent_.assignment().job().timeouts().stall());
    const TrainerProcess::News news = trainer_->Poll(
        agent_.HasWork(), {.silence = agent_.heartbeat_timeout(), .stall = stall}, now);
    PassOn(news, link);
    if (news.output.empty() && link.OutputDelivered()) trainer_->ConfirmFlush();
    if (news.failure) Fail(link, *news.failure);
    if (!news.end) return;
    end.set_error(*news.end);
    const bool retired = std::exchange(trainer_, nullptr)->retiring();
    if (!news.failure && !retired) Fail(link, end);
  }
  if (abandoned || !agent_.HasWork()) return;
  absl::StatusOr<std::unique_ptr<TrainerProcess>> started =
      TrainerProcess::Start(config_.trainer, agent_.assignment(),
                            config_.caller ? config_.caller->descriptor() : -1, now);
  if (!started.ok()) {
    end.set_error(started.status().message());
    end.set_transient(absl::IsUnavailable(started.status()));
    return Fail(link, end);
  }
  trainer_ = *std::move(started);
  trainer_->Send(agent_.assignment(), lighthouse_);
  const Lock lock(mu_);
  ++vitals_.trainer_starts;
}

void Daemon::TendHeartbeat(absl::Time now) {
  // The caller does the training, so heartbeats stop while the caller is frozen.
  if (lighthouse_.empty() ||
      (config_.caller && config_.caller->StoppedFor(now) >= agent_.heartbeat_timeout())) {
    return heartbeat_.reset();
  }
  v1::Member member = agent_.Claim();
  member.set_phase(trainer_ == nullptr ? "idle" : trainer_->pulse().phase());
  if (trainer_ != nullptr) member.set_progress(trainer_->pulse().progress());
  if (device_.kind() == "cuda") *member.mutable_gpu_usage() = meter_.Latest();
  if (heartbeat_ == nullptr || heartbeat_->address() != lighthouse_)
    heartbeat_ = std::make_unique<Heartbeat>(lighthouse_, member);
  heartbeat_->Update(member);
}

absl::Status Daemon::CheckStanding(const CoordinatorLink& link, absl::Time now) {
  const absl::Status unreachable = absl::UnavailableError("not connected to the coordinator");
  const absl::Status standing = heartbeat_ == nullptr ? unreachable : heartbeat_->standing();
  {
    const Lock lock(mu_);
    vitals_.ready = link.connected() ? standing : unreachable;
    vitals_.busy = !agent_.assignment().job_id().empty();
  }
  return agent_.CheckStanding(standing, heartbeat_ == nullptr ? now : heartbeat_->heard_at(),
                              link.refusal(), now);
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
