#include "engine/agent/daemon_link.h"

#include <poll.h>
#include <unistd.h>

#include "common/base/command_line.h"
#include "common/base/process.h"
#include "common/base/time.h"
#include "common/job/traits.h"
#include "common/security/credentials.h"

namespace regatta {
namespace {

constexpr int kPulseMilliseconds = 100;
constexpr absl::Duration kFlushPatience = absl::Seconds(2);

void AwaitInput() {
  pollfd wanted{.fd = kTrainerSocket, .events = POLLIN, .revents = 0};
  poll(&wanted, 1, kPulseMilliseconds);
}

}  // namespace

DaemonLink::DaemonLink(OnHangUp on_hang_up)
    : on_hang_up_(on_hang_up), socket_(Descriptor(kTrainerSocket)) {
  pulse_.set_phase("starting");
  while (!socket_.Receive(config_)) {
    AwaitInput();
    if (!socket_.Pump()) _exit(1);
  }
  const absl::Status known = DialAs({.ca = config_.tls_ca(),
                                     .cert = config_.tls_cert(),
                                     .key = config_.tls_key(),
                                     .token_file = config_.token_file()});
  if (!known.ok()) FlushAndExit(ExitCode(known));
  thread_ = std::thread([this] { Run(); });
}

void DaemonLink::Run() {
  // Orders that came with the configuration are waiting already.
  for (absl::Time pulsed = absl::InfinitePast();; AwaitInput()) {
    const Lock lock(mu_);
    if (!socket_.Pump()) break;
    for (internal::Order order; socket_.Receive(order);) OnOrder(order);
    // Short tasks would otherwise wake the daemon once more each.
    if (MonotonicNow() - pulsed < absl::Milliseconds(kPulseMilliseconds / 2)) continue;
    if (!socket_.congested()) socket_.Send(pulse_);
    pulsed = MonotonicNow();
  }
  if (on_hang_up_ == OnHangUp::kExit) _exit(1);
  const Lock lock(mu_);
  hung_up_ = true;
  if (current_.canceller != nullptr) current_.canceller->Cancel();
  ordered_.WakeOne();
}

void DaemonLink::OnOrder(const internal::Order& order) {
  const v1::Assignment& assignment = order.assignment();
  draining_ = assignment.draining();
  pausing_ = assignment.pausing();
  main_ = assignment.main();
  flushed_ = order.flushed();
  ordered_.WakeOne();
  if (SameTask(assignment.task().ref(), current_.assignment.task().ref())) return;
  if (current_.canceller != nullptr) current_.canceller->Cancel();
  current_ = {assignment, order.lighthouse(), std::make_shared<Canceller>()};
  taken_ = !assignment.has_task();
}

std::optional<DaemonLink::Work> DaemonLink::Next(absl::Duration limit) {
  const absl::Time end = MonotonicNow() + limit;
  Lock lock(mu_);
  while (taken_ && !hung_up_ && MonotonicNow() < end) lock.Wait(ordered_, end - MonotonicNow());
  if (hung_up_ || std::exchange(taken_, true)) return std::nullopt;
  return current_;
}

void DaemonLink::Note(const std::vector<std::string>& lines) {
  const Lock lock(mu_);
  internal::Pulse news = pulse_;
  news.mutable_notes()->Assign(lines.begin(), lines.end());
  socket_.Send(news);
}

void DaemonLink::FlushOutput() {
  const absl::Time end = MonotonicNow() + kFlushPatience;
  Lock lock(mu_);
  pulse_.set_flushes(pulse_.flushes() + 1);
  socket_.Send(pulse_);
  while (flushed_ < pulse_.flushes() && !hung_up_ && MonotonicNow() < end)
    lock.Wait(ordered_, end - MonotonicNow());
}

void DaemonLink::Tick(std::string_view phase, double progress) {
  const Lock lock(mu_);
  pulse_.set_phase(phase);
  pulse_.set_progress(progress);
  pulse_.set_ticks(pulse_.ticks() + 1);
}

void DaemonLink::Fail(const v1::TaskFailure& failure, bool fatal) {
  const Lock lock(mu_);
  internal::Pulse news = pulse_;
  *news.mutable_failure() = failure;
  news.set_last(fatal);
  socket_.Send(news);
  if (fatal) _exit(1);
}

}  // namespace regatta
