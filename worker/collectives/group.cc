#include "worker/collectives/group.h"

#include <atomic>
#include <deque>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "common/base/status_macros.h"
#include "common/base/sync.h"
#include "common/base/time.h"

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
  std::condition_variable advanced;
  // Those that have yet to start.
  std::deque<Operation> operations ABSL_GUARDED_BY(mu);
  Ticket done ABSL_GUARDED_BY(mu) = 0;
  absl::Status failure ABSL_GUARDED_BY(mu);
  bool abandoned ABSL_GUARDED_BY(mu) = false;
  std::weak_ptr<GpuTransport> gpu ABSL_GUARDED_BY(mu);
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
      queue->advanced.notify_one();
    }
    --running;
  }).detach();
}

Group::~Group() {
  if (rendezvous_ != nullptr) rendezvous_->Cancel();
  std::shared_ptr<GpuTransport> gpu;
  {
    const Lock lock(queue_->mu);
    queue_->abandoned = true;
    queue_->posted.notify_one();
    gpu = queue_->gpu.lock();
  }
  // A kernel that waits for a dead peer would keep the whole GPU from being synchronised.
  if (gpu != nullptr) gpu->Abort();
}

int Group::Running() { return running; }

void Group::Serve(const GroupOptions& options, Queue& queue) {
  Links links(options);
  for (Operation operation;; operation(links)) {
    Lock lock(queue.mu);
    queue.gpu = links.gpu();
    if (std::exchange(operation, nullptr)) ++queue.done;
    queue.advanced.notify_one();
    while (queue.operations.empty() && !queue.abandoned) lock.Wait(queue.posted, absl::Hours(1));
    if (queue.abandoned) break;
    operation = std::move(queue.operations.front());
    queue.operations.pop_front();
  }
}

void Group::Post(Operation operation) {
  if (size_ == 1) return;
  ++posted_;
  const Lock lock(queue_->mu);
  queue_->operations.push_back(std::move(operation));
  queue_->posted.notify_one();
}

absl::Status Group::Await(Ticket ticket) {
  const absl::Cleanup count = [this, start = MonotonicNow()] { waited_ += MonotonicNow() - start; };
  while (true) {
    RETURN_IF_ERROR(keep_waiting_());
    Lock lock(queue_->mu);
    if (queue_->done < ticket && queue_->failure.ok()) lock.Wait(queue_->advanced, kPoll);
    if (queue_->done >= ticket || !queue_->failure.ok()) return queue_->failure;
  }
}

void Group::AllReduce(const at::Tensor& values, Reduction reduction) {
  // A ring passes each rank's part round twice.
  bytes_sent_ += 2 * values.nbytes() * (size_ - 1) / size_;
  for (const at::Tensor& slice : Slices(values)) {
    Post([slice, reduction](Links& links) {
      links.Run(slice,
                [&](Collectives& over, const at::Tensor& x) { over.AllReduce(x, reduction); });
    });
  }
}

void Group::AllGather(const at::Tensor& whole) {
  bytes_sent_ += whole.nbytes() / size_ * (size_ - 1);
  Post([whole](Links& links) { links.Run(whole, &Collectives::AllGather); });
}

void Group::ReduceScatter(const at::Tensor& whole) {
  bytes_sent_ += whole.nbytes() / size_ * (size_ - 1);
  Post([whole](Links& links) { links.Run(whole, &Collectives::ReduceScatter); });
}

void Group::Broadcast(const at::Tensor& values) {
  for (const at::Tensor& slice : Slices(values)) {
    Post([slice](Links& links) { links.host().Broadcast(slice); });
  }
}

void Group::AllToAll(const at::Tensor& received, const at::Tensor& parts) {
  bytes_sent_ += parts.nbytes() / size_ * (size_ - 1);
  Post([received, parts](Links& links) { links.host().AllToAll(received, parts); });
}

void Group::Send(const at::Tensor& values, int rank) {
  for (const at::Tensor& slice : Slices(values)) {
    Post([slice, rank](Links& links) { links.host().Send(slice, rank); });
  }
}

void Group::Receive(const at::Tensor& values, int rank) {
  for (const at::Tensor& slice : Slices(values)) {
    Post([slice, rank](Links& links) { links.host().Receive(slice, rank); });
  }
}

}  // namespace regatta
