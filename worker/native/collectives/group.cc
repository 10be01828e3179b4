#include "worker/native/collectives/group.h"

#include <c10/core/StreamGuard.h>

#include <atomic>
#include <deque>
#include <optional>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/sync.h"
#include "common/base/time.h"

namespace regatta {
namespace {

constexpr absl::Duration kPoll = absl::Milliseconds(5);
constexpr absl::Duration kTimeToFinish = absl::Seconds(1);
constexpr absl::Duration kGpuPoll = absl::Microseconds(20);
// How many operations Follow lets the host get ahead of the GPU. With many more, CUDA's queue would
// fill behind a frozen peer, and block the host where it cannot give up.
constexpr Group::Ticket kOperationsAhead = 6;
// Large tensors go in slices of this size, so that the timeout applies to a slice and not to the
// whole.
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
    c10::Device device = c10::kCPU;
    // On a GPU: `ready` marks the end of the kernels that the operation must follow. Once the
    // operation has started, `end` marks its own end.
    std::shared_ptr<c10::Event> ready = {};
    std::shared_ptr<c10::Event> end = {};
  };

  Mutex mu;
  Condition posted;
  Condition advanced;
  // The operations that have yet to start.
  std::deque<Operation> waiting ABSL_GUARDED_BY(mu);
  // The operations that are queued on the GPU. They come straight after the ones that are done.
  std::deque<Operation> in_flight ABSL_GUARDED_BY(mu);
  Ticket done ABSL_GUARDED_BY(mu) = 0;
  absl::Status failure ABSL_GUARDED_BY(mu);
  bool abandoned ABSL_GUARDED_BY(mu) = false;
  std::weak_ptr<Transport> host ABSL_GUARDED_BY(mu);
  std::weak_ptr<GpuTransport> gpu ABSL_GUARDED_BY(mu);
};

// The code that runs on the group's own thread.
class Group::Server {
 public:
  explicit Server(Queue& queue) : queue_(queue) {}

  void Run(const GroupOptions& options) {
    try {
      links_ = std::make_unique<Links>(options);
      while (Advance()) Retire();
    } catch (const std::exception& error) {
      // The failure is reported before the links are closed, since taking NCCL down can be slow.
      const Lock lock(queue_.mu);
      queue_.failure = AsUnavailable(error);
      queue_.advanced.WakeOne();
    }
  }

 private:
  using Operation = Queue::Operation;

  // Starts the next operation, if one can start soon. False once the group is abandoned.
  bool Advance() {
    Operation next;
    {
      Lock lock(queue_.mu);
      queue_.host = links_->WeakHost();
      queue_.gpu = links_->gpu();
      if (!queue_.abandoned && !CanStart())
        lock.Wait(queue_.posted, queue_.in_flight.empty() ? absl::Hours(1) : kGpuPoll);
      if (queue_.abandoned || !CanStart()) return !queue_.abandoned;
      next = std::move(queue_.waiting.front());
      queue_.waiting.pop_front();
    }
    if (next.device.is_cpu()) {
      next.action(*links_);
    } else {
      QueueOnGpu(next);
    }
    const Lock lock(queue_.mu);
    if (next.device.is_cpu()) {
      ++queue_.done;
    } else {
      queue_.in_flight.push_back(std::move(next));
    }
    queue_.advanced.WakeOne();
    return true;
  }

  // Operations end in order, so one on the host waits for those on the GPU.
  bool CanStart() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue_.mu) {
    return !queue_.waiting.empty() &&
           (queue_.in_flight.empty() || !queue_.waiting.front().device.is_cpu());
  }

  // Queues the operation on a stream other than the one that trains.
  void QueueOnGpu(Operation& operation) {
    const c10::impl::VirtualGuardImpl runtime(operation.device.type());
    if (!stream_) {
      runtime.setDevice(operation.device);
      stream_ = runtime.getStreamFromGlobalPool(operation.device);
    }
    const c10::StreamGuard beside_training(*stream_);
    operation.ready->block(*stream_);
    operation.action(*links_);
    operation.end = std::make_shared<c10::Event>(operation.device.type());
    operation.end->record(*stream_);
  }

  // Counts the GPU's operations that have ended as done. Throws if one has failed, or is stuck.
  void Retire() {
    while (const std::optional<Operation> oldest = OldestInFlight()) {
      const bool ended = oldest->end->query();
      const absl::Time now = MonotonicNow();
      ready_since_ = !ended && oldest->ready->query() ? std::min(ready_since_, now) : kNotReady;
      links_->Check(now - ready_since_);
      if (!ended) return;
      const Lock lock(queue_.mu);
      queue_.in_flight.pop_front();
      ++queue_.done;
      queue_.advanced.WakeOne();
    }
  }

  std::optional<Operation> OldestInFlight() const {
    const Lock lock(queue_.mu);
    return queue_.in_flight.empty() ? std::nullopt : std::optional(queue_.in_flight.front());
  }

  static constexpr absl::Time kNotReady = absl::InfiniteFuture();

  Queue& queue_;
  std::unique_ptr<Links> links_;
  std::optional<c10::Stream> stream_;
  // Since when the oldest operation in flight has had only its peers to wait for.
  absl::Time ready_since_ = kNotReady;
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
    Server(*queue).Run(options);
    --running;
  }).detach();
}

Group::~Group() {
  if (rendezvous_ != nullptr) rendezvous_->Cancel();
  std::shared_ptr<GpuTransport> gpu;
  {
    const Lock lock(queue_->mu);
    queue_->abandoned = true;
    queue_->posted.WakeOne();
    gpu = queue_->gpu.lock();
    // The group's thread may be waiting for a frozen peer, so its connections are closed shortly.
    // Peers that are merely behind get time to finish.
    if (queue_->done < posted_) {
      std::thread([host = queue_->host] {
        absl::SleepFor(kTimeToFinish);
        if (const std::shared_ptr<Transport> stuck = host.lock()) stuck->Abort();
      }).detach();
    }
  }
  // A kernel that waits for a dead peer would keep the whole GPU from being synchronised.
  if (gpu != nullptr) gpu->Abort();
}

int Group::Running() { return running; }

void Group::Post(Action action, c10::Device device) {
  if (size_ == 1) return;
  Queue::Operation operation{std::move(action), device};
  if (!device.is_cpu()) {
    device_ = device;
    operation.ready = std::make_shared<c10::Event>(device.type());
    operation.ready->record(CurrentStreamOf(device));
  }
  ++posted_;
  const Lock lock(queue_->mu);
  queue_->waiting.push_back(std::move(operation));
  queue_->posted.WakeOne();
}

absl::Status Group::Wait(Ticket ticket, bool on_host) {
  if (size_ == 1) return keep_waiting_();
  stalls_.Start(device_);
  const absl::Cleanup stop = [this] { stalls_.Stop(); };
  const Ticket allowance = on_host ? 0 : kOperationsAhead;
  while (true) {
    RETURN_IF_ERROR(keep_waiting_());
    Lock lock(queue_->mu);
    if (!queue_->failure.ok() || ticket <= queue_->done) return queue_->failure;
    const Ticket ahead = ticket - queue_->done;
    if (ahead <= std::min<Ticket>(allowance, queue_->in_flight.size())) {
      queue_->in_flight[ahead - 1].end->block(CurrentStreamOf(device_));
      return absl::OkStatus();
    }
    lock.Wait(queue_->advanced, kPoll);
    if (ticket <= queue_->done) return queue_->failure;
  }
}

void Group::Then(c10::Device device, std::function<void()> work) {
  if (size_ == 1) {
    work();
  } else {
    Post([work = std::move(work)](Links& /*links*/) { work(); }, device);
  }
}

void Group::AllReduce(const at::Tensor& values, Reduction reduction) {
  // A ring all-reduce passes each rank's part round the ring twice.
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
