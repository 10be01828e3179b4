#include "worker/daemon/trainer_process.h"

#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>

#include "common/base/status_macros.h"
#include "worker/daemon/privacy.h"

namespace regatta {
namespace {

// This is longer than the time that a host gives its script to exit.
constexpr absl::Duration kRetirePatience = absl::Seconds(8);

}  // namespace

TrainerProcess::TrainerProcess(TrainerChild child, bool host, absl::Time now)
    : child_(std::move(child)),
      host_(host),
      watchdog_(now, host ? "the script's host" : "the trainer") {
  pulse_.set_phase("starting");
  watchdog_.OnSignOfLife(now);
}

absl::StatusOr<std::unique_ptr<TrainerProcess>> TrainerProcess::Start(
    const internal::TrainerConfig& config, const v1::Assignment& assignment, int caller,
    absl::Time now) {
  const v1::JobSpec& job = assignment.job();
  const bool host = RunsUserCode(job);
  ASSIGN_OR_RETURN(TrainerChild child,
                   host ? TrainerChild::StartHost(config, caller)
                        : TrainerChild::Start({}, config, FromProto(job.timeouts().stall())));
  child.socket().Send(config);
  std::unique_ptr<TrainerProcess> process(new TrainerProcess(std::move(child), host, now));
  process->job_id_ = assignment.job_id();
  process->keeps_output_ = KeepsOutput(job, config);
  return process;
}

void TrainerProcess::Send(const v1::Assignment& assignment, const std::string& lighthouse) {
  *order_.mutable_assignment() = assignment;
  order_.set_lighthouse(lighthouse);
  child_.socket().Send(order_);
}

void TrainerProcess::ConfirmFlush() {
  if (order_.flushed() == pulse_.flushes()) return;
  order_.set_flushed(pulse_.flushes());
  child_.socket().Send(order_);
}

bool TrainerProcess::Retire(absl::Time now) {
  if (host_ && !retire_by_) {
    shutdown(child_.socket().descriptor(), SHUT_WR);
    retire_by_ = now + kRetirePatience;
  }
  return host_;
}

std::string TrainerProcess::DescribeEnd() {
  const std::string how = child_.DescribeEnd();
  const std::optional<int> status = child_.AwaitEnd();
  const bool killed = status && WIFSIGNALED(*status) && WTERMSIG(*status) == SIGKILL;
  return killed && !host_ ? how + ". If it ran out of memory, lower micro_batch_size or use fsdp"
                          : how;
}

TrainerProcess::News TrainerProcess::Poll(bool has_task, Watchdog::Limits limits, absl::Time now) {
  const bool connected = child_.socket().Pump();
  News news;
  news.output = child_.ReadOutput();
  while (child_.socket().Receive(pulse_)) {
    has_pulsed_ = true;
    watchdog_.OnPulse(pulse_.ticks(), now);
    news.notes.insert(news.notes.end(), pulse_.notes().begin(), pulse_.notes().end());
    if (pulse_.has_failure()) news.failure = pulse_.failure();
  }
  if (retire_by_) {
    if (!connected || now >= *retire_by_) news.end = "it was retired";
    return news;
  }
  if (!has_pulsed_ && child_.IsWorking()) watchdog_.OnSignOfLife(now);
  if (pulse_.last()) {
    news.end = pulse_.failure().error();
    return news;
  }
  news.end = connected ? watchdog_.Check(has_task, limits, now) : DescribeEnd();
  return news;
}

}  // namespace regatta
