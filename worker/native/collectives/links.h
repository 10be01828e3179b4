#pragma once

#include <functional>
#include <memory>

#include "worker/native/collectives/transport.h"

namespace regatta {

// A rank's connections to the rest of its group. Its calls throw.
class Links {
 public:
  // Connects, and settles with the other ranks whether to use NCCL.
  explicit Links(const GroupOptions& options);

  Transport& host() { return *host_; }
  std::weak_ptr<Transport> WeakHost() const { return host_; }
  // Null without NCCL.
  const std::shared_ptr<GpuTransport>& gpu() const { return gpu_; }

  // Runs a collective on the device that holds `values`. With NCCL, a collective on GPU tensors is
  // only queued on the current stream. Without NCCL, GPU tensors go through host memory.
  void Run(const at::Tensor& values,
           const std::function<void(Collectives& backend, const at::Tensor& values)>& collective);
  // Throws if a queued collective has failed, or if the oldest one will not end. `waited` is how
  // long that one has had only its peers to wait for.
  void Check(absl::Duration waited);

 private:
  absl::Duration timeout_;
  std::shared_ptr<Transport> host_;
  std::shared_ptr<GpuTransport> gpu_;
};

}  // namespace regatta
