#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "worker/native/collectives/links.h"
#include "worker/native/collectives/stall_clock.h"

namespace regatta {

// A process group that can be walked away from. Gloo cannot interrupt a wait for a frozen peer, so
// a thread of the group's own connects, runs the operations in order, and cleans up in its own
// time. NCCL is aborted.
//
// Operations only join that queue. They keep their tensors alive, and until Await succeeds may
// write to them at any time, even after the group is destroyed. Tensors are contiguous.
class Group {
 public:
  // Stands for all the operations up to some point.
  using Ticket = uint64_t;

  // Await calls `keep_waiting` every few milliseconds, and gives up with its error.
  Group(const GroupOptions& options, std::function<absl::Status()> keep_waiting);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  // The groups of this process, destroyed or not, whose threads have not ended.
  static int Running();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // As in Collectives. The tensor may be on this rank's GPU, if each rank's is on its own device.
  void AllReduce(const at::Tensor& values, Reduction reduction = Reduction::kSum);
  void AllGather(const at::Tensor& whole);
  void ReduceScatter(const at::Tensor& whole);
  // As in Transport, on the host. The second needs more than one rank.
  void Broadcast(const at::Tensor& values);
  void AllToAll(const at::Tensor& received, const at::Tensor& parts);

  // Calls `work` after the operations so far. It may queue kernels for `device`, and runs beside
  // the caller's own work unless this rank is alone.
  void Then(c10::Device device, std::function<void()> work);

  Ticket ticket() const { return posted_; }
  // Until those operations are done. Unavailable if one has failed, after which the group is
  // useless.
  absl::Status Await(Ticket ticket) { return Wait(ticket, /*on_host=*/true); }
  absl::Status Await() { return Await(ticket()); }
  // The same, except that under NCCL it is the GPU's later kernels that wait, and not the host.
  // They run even if an operation fails, so only after an Await may the host wait for them or trust
  // them.
  absl::Status Follow(Ticket ticket) { return Wait(ticket, /*on_host=*/false); }

  // What this rank has put on the wire for collectives since the last call, without framing.
  uint64_t TakeBytesSent() { return std::exchange(bytes_sent_, 0); }
  // For how long this rank's device has stood idle in those waits. Only after an Await.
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
