#include "worker/trainer/daemon_link.h"

#include <poll.h>
#include <unistd.h>

#include "common/job/traits.h"

namespace regatta {
namespace {

constexpr int kPulseMilliseconds = 100;

void AwaitInput() {
  pollfd wanted{.fd = kTrainerSocket, .events = POLLIN, .revents = 0};
  poll(&wanted, 1, kPulseMilliseconds);
}

}  // namespace

DaemonLink::DaemonLink() : socket_(Descriptor(kTrainerSocket)) {
  pulse_.set_phase("starting");
  while (!socket_.Receive(config_)) {
    AwaitInput();
    if (!socket_.Pump()) _exit(1);
  }
  thread_ = std::thread([this] { Run(); });
}

void DaemonLink::Run() {
  for (;; AwaitInput()) {
    const Lock lock(mu_);
    if (!socket_.Pump()) _exit(1);
    for (internal::Order order; socket_.Receive(order);) OnOrder(order);
    if (!socket_.congested()) socket_.Send(pulse_);
  }
}

void DaemonLink::OnOrder(const internal::Order& order) {
  const v1::Assignment& assignment = order.assignment();
  draining_ = assignment.draining();
  pausing_ = assignment.pausing();
  if (SameTask(assignment.task().ref(), current_.assignment.task().ref())) return;
  if (current_.canceller != nullptr) current_.canceller->Cancel();
  current_ = {assignment, order.lighthouse(), std::make_shared<Canceller>()};
  taken_ = !assignment.has_task();
  assigned_.WakeOne();
}

DaemonLink::Work DaemonLink::Next() {
  Tick("idle");
  Lock lock(mu_);
  while (taken_) lock.Wait(assigned_, absl::Hours(1));
  taken_ = true;
  return current_;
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
