#include "worker/collectives/group.h"

#include <atomic>
#include <deque>
#include <thread>

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <optional>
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
  struct Operation {
    Action action;
    // Null on a CPU.
    std::unique_ptr<c10::Event> ready;
  };

  // Counts the last operation as done, if there was one. Nothing once the group is abandoned.
  std::optional<Operation> Next(bool after_another) {
    Lock lock(mu);
    if (after_another) ++done;
    advanced.notify_one();
    while (operations.empty() && !abandoned) lock.Wait(posted, absl::Hours(1));
    if (abandoned) return std::nullopt;
    Operation next = std::move(operations.front());
    operations.pop_front();
    return next;
  }

  void SetComputing(bool now) {
    const Lock lock(mu);
    computing = now;
    advanced.notify_one();
  }

  Mutex mu;
  std::condition_variable posted;
  std::condition_variable advanced;
  // Those that have yet to start.
  std::deque<Operation> operations ABSL_GUARDED_BY(mu);
  Ticket done ABSL_GUARDED_BY(mu) = 0;
  // The next operation waits for this rank's own kernels.
  bool computing ABSL_GUARDED_BY(mu) = false;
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
      const Lock lock(queue->mu);
      queue->failure = AsUnavailable(error);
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
  {
    const Lock lock(queue.mu);
    queue.gpu = links.gpu();
  }
  for (bool again = false; const auto operation = queue.Next(again); again = true) {
    if (operation->ready != nullptr) {
      queue.SetComputing(true);
      operation->ready->synchronize();
      queue.SetComputing(false);
    }
    operation->action(links);
  }
}

void Group::Post(Action action, c10::Device device) {
  if (size_ == 1) return;
  Queue::Operation operation{std::move(action), nullptr};
  if (!device.is_cpu()) {
    operation.ready = std::make_unique<c10::Event>(device.type());
    operation.ready->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }
  ++posted_;
  const Lock lock(queue_->mu);
  queue_->operations.push_back(std::move(operation));
  queue_->posted.notify_one();
}

absl::Status Group::Await(Ticket ticket) {
  while (true) {
    RETURN_IF_ERROR(keep_waiting_());
    Lock lock(queue_->mu);
    if (queue_->done < ticket && queue_->failure.ok()) {
      const bool on_peers = !queue_->computing;
      const absl::Time start = MonotonicNow();
      lock.Wait(queue_->advanced, kPoll);
      if (on_peers) waited_ += MonotonicNow() - start;
    }
    if (queue_->done >= ticket || !queue_->failure.ok()) return queue_->failure;
  }
}

void Group::AllReduce(const at::Tensor& values, Reduction reduction) {
  // A ring passes each rank's part round twice.
  bytes_sent_ += 2 * values.nbytes() * (size_ - 1) / size_;
  for (const at::Tensor& slice : Slices(values)) {
    const auto reduce = [slice, reduction](Links& links) {
      links.Run(slice,
                [&](Collectives& over, const at::Tensor& x) { over.AllReduce(x, reduction); });
    };
    Post(reduce, slice.device());
  }
}

void Group::AllGather(const at::Tensor& whole) {
  bytes_sent_ += whole.nbytes() / size_ * (size_ - 1);
  Post([whole](Links& links) { links.Run(whole, &Collectives::AllGather); }, whole.device());
}

void Group::ReduceScatter(const at::Tensor& whole) {
  bytes_sent_ += whole.nbytes() / size_ * (size_ - 1);
  Post([whole](Links& links) { links.Run(whole, &Collectives::ReduceScatter); }, whole.device());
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

}  // namespace regatta
