#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "worker/native/collectives/links.h"
#include "worker/native/collectives/stall_clock.h"

namespace regatta {

// A process group that its owner can abandon at any time. Gloo cannot interrupt a wait for a frozen
// peer, so the group has its own thread, which connects, runs the operations in order, and cleans
// up in its own time. NCCL is aborted when the group is abandoned.
//
// Calling an operation only queues it for that thread. Operations keep their tensors alive, and
// until Await succeeds may write to them at any time, even after the group is destroyed. Tensors
// must be contiguous.
class Group {
 public:
  // A ticket stands for all the operations that were queued up to some point.
  using Ticket = uint64_t;

  // Await calls `keep_waiting` every few milliseconds, and gives up with its error.
  Group(const GroupOptions& options, std::function<absl::Status()> keep_waiting);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  // How many of this process's groups, destroyed or not, have a thread that has not ended.
  static int Running();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // These three are as in Collectives. The tensor may be on this rank's GPU, if each rank's tensor
  // is on that rank's own device.
  void AllReduce(const at::Tensor& values, Reduction reduction = Reduction::kSum);
  void AllGather(const at::Tensor& whole);
  void ReduceScatter(const at::Tensor& whole);
  // These two are as in Transport, for tensors in host memory. AllToAll needs more than one rank.
  void Broadcast(const at::Tensor& values);
  void AllToAll(const at::Tensor& received, const at::Tensor& parts);

  // Calls `work` after the operations so far. `work` may queue kernels for `device`. It runs on the
  // group's thread, unless this rank is alone.
  void Then(c10::Device device, std::function<void()> work);

  Ticket ticket() const { return posted_; }
  // Waits until the ticket's operations are done. Unavailable if one has failed, after which the
  // group is useless.
  absl::Status Await(Ticket ticket) { return Wait(ticket, /*on_host=*/true); }
  absl::Status Await() { return Await(ticket()); }
  // Like Await, except that under NCCL the GPU's later kernels wait, and the host does not. Those
  // kernels run even if an operation fails, so only after an Await may the host wait for them or
  // trust their results.
  absl::Status Follow(Ticket ticket) { return Wait(ticket, /*on_host=*/false); }

  // What this rank has put on the wire for collectives since the last call, without framing.
  uint64_t TakeBytesSent() { return std::exchange(bytes_sent_, 0); }
  // How long this rank's device has stood idle in Await and Follow. Call this only after an Await.
  absl::Duration Waited() { return stalls_.Total(); }

 private:
  struct Queue;
  class Server;
  using Action = std::function<void(Links&)>;

  absl::Status Wait(Ticket ticket, bool on_host);
  // The action waits for the kernels that have been queued on `device` so far, and for no later
  // one.
  void Post(Action action, c10::Device device = c10::kCPU);

  int rank_;
  int size_;
  std::shared_ptr<Rendezvous> rendezvous_;
  std::function<absl::Status()> keep_waiting_;
  std::shared_ptr<Queue> queue_;
  Ticket posted_ = 0;
  uint64_t bytes_sent_ = 0;
  // The GPU, once an operation has used it.
  c10::Device device_ = c10::kCPU;
  StallClock stalls_;
};

}  // namespace regatta
