#include "worker/daemon/trainer_process.h"

#include <sys/wait.h>

#include <csignal>

#include "common/base/status_macros.h"

namespace regatta {

TrainerProcess::TrainerProcess(TrainerChild child, absl::Time now)
    : child_(std::move(child)), watchdog_(now) {
  pulse_.set_phase("starting");
  watchdog_.OnSignOfLife(now);
}

absl::StatusOr<std::unique_ptr<TrainerProcess>> TrainerProcess::Start(
    const internal::TrainerConfig& config, absl::Duration stall, absl::Time now) {
  ASSIGN_OR_RETURN(TrainerChild child, TrainerChild::Start({}, config, stall));
  child.socket().Send(config);
  return std::unique_ptr<TrainerProcess>(new TrainerProcess(std::move(child), now));
}

void TrainerProcess::Send(const v1::Assignment& assignment, const std::string& lighthouse) {
  internal::Order order;
  *order.mutable_assignment() = assignment;
  order.set_lighthouse(lighthouse);
  child_.socket().Send(order);
}

std::string TrainerProcess::DescribeEnd() {
  const std::string how = child_.DescribeEnd();
  const std::optional<int> status = child_.AwaitEnd();
  const bool killed = status && WIFSIGNALED(*status) && WTERMSIG(*status) == SIGKILL;
  return killed ? how + ". If it ran out of memory, lower micro_batch_size or use fsdp" : how;
}

TrainerProcess::News TrainerProcess::Poll(bool has_task, Watchdog::Limits limits, absl::Time now) {
  const bool connected = child_.socket().Pump();
  News news;
  news.output = child_.ReadOutput();
  while (child_.socket().Receive(pulse_)) {
    has_pulsed_ = true;
    watchdog_.OnPulse(pulse_.ticks(), now);
    if (pulse_.has_failure()) news.failure = pulse_.failure();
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
