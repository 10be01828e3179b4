#include "worker/collectives/group.h"

#include <atomic>
#include <deque>
#include <thread>

#include "common/base/status_macros.h"
#include "common/base/sync.h"
#include "worker/mesh/lighthouse_link.h"

namespace regatta {
namespace {

constexpr absl::Duration kPoll = absl::Milliseconds(5);
// So that the timeout is for a piece of a large tensor, and not for all of it.
constexpr int64_t kSliceBytes = 64 << 20;

std::atomic<int> running = 0;

std::vector<at::Tensor> Slices(const at::Tensor& values) {
  if (values.numel() == 0) return {};
  return values.view(-1).split(kSliceBytes / values.element_size());
}

}  // namespace

struct Group::Queue {
  Mutex mu;
  std::condition_variable posted;
  std::condition_variable drained;
  // The first one is running.
  std::deque<Operation> operations ABSL_GUARDED_BY(mu);
  absl::Status failure ABSL_GUARDED_BY(mu);
  bool abandoned ABSL_GUARDED_BY(mu) = false;
};

Group::Group(const GroupOptions& options, std::function<absl::Status()> keep_waiting)
    : rank_(options.rank),
      size_(options.size),
      rendezvous_(options.rendezvous),
      keep_waiting_(std::move(keep_waiting)),
      queue_(std::make_shared<Queue>()) {
  if (size_ == 1) return;
  ++running;
  std::thread([options, queue = queue_] {
    try {
      Serve(options, *queue);
    } catch (const std::exception& error) {
      const std::string_view text = error.what();
      const Lock lock(queue->mu);
      queue->failure = absl::UnavailableError(text.substr(0, text.find('\n')));
      queue->drained.notify_one();
    }
    --running;
  }).detach();
}

Group::~Group() {
  rendezvous_->Cancel();
  const Lock lock(queue_->mu);
  queue_->abandoned = true;
  queue_->posted.notify_one();
}

int Group::Running() { return running; }

void Group::Serve(const GroupOptions& options, Queue& queue) {
  const std::unique_ptr<Transport> transport = ConnectWithGloo(options);
  for (Operation operation;; operation(*transport)) {
    Lock lock(queue.mu);
    if (std::exchange(operation, nullptr)) queue.operations.pop_front();
    if (queue.operations.empty()) queue.drained.notify_one();
    while (queue.operations.empty() && !queue.abandoned) lock.Wait(queue.posted, absl::Hours(1));
    if (queue.abandoned) break;
    operation = std::exchange(queue.operations.front(), nullptr);
  }
}

void Group::Post(Operation operation) {
  const Lock lock(queue_->mu);
  queue_->operations.push_back(std::move(operation));
  queue_->posted.notify_one();
}

absl::Status Group::Await() {
  while (true) {
    RETURN_IF_ERROR(keep_waiting_());
    Lock lock(queue_->mu);
    const auto ended = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      return queue_->operations.empty() || !queue_->failure.ok();
    };
    if (!ended()) lock.Wait(queue_->drained, kPoll);
    if (ended()) return queue_->failure;
  }
}

void Group::AllReduce(const at::Tensor& values, Reduction reduction) {
  if (size_ == 1) return;
  // Gloo's ring passes each rank's part round twice.
  bytes_sent_ += 2 * values.nbytes() * (size_ - 1) / size_;
  for (const at::Tensor& slice : Slices(values)) {
    Post([slice, reduction](Transport& transport) { transport.AllReduce(slice, reduction); });
  }
}

void Group::AllToAll(const at::Tensor& received, const at::Tensor& parts) {
  bytes_sent_ += parts.nbytes() / size_ * (size_ - 1);
  Post([received, parts](Transport& transport) { transport.AllToAll(received, parts); });
}

void Group::AllGather(const at::Tensor& received, const at::Tensor& own) {
  bytes_sent_ += own.nbytes() * (size_ - 1);
  Post([received, own](Transport& transport) { transport.AllGather(received, own); });
}

void Group::Send(const at::Tensor& values, int rank) {
  for (const at::Tensor& slice : Slices(values)) {
    Post([slice, rank](Transport& transport) { transport.Send(slice, rank); });
  }
}

void Group::Receive(const at::Tensor& values, int rank) {
  for (const at::Tensor& slice : Slices(values)) {
    Post([slice, rank](Transport& transport) { transport.Receive(slice, rank); });
  }
}

}  // namespace regatta
