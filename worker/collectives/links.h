#pragma once

#include <functional>
#include <memory>

#include <optional>
#include "worker/collectives/transport.h"

namespace regatta {

// A rank's connections to the rest of its group. Its calls block and throw.
class Links {
 public:
  // Connects, and settles with the other ranks whether to use NCCL.
  explicit Links(const GroupOptions& options);

  Transport& host() { return *host_; }
  // Null without NCCL.
  const std::shared_ptr<GpuTransport>& gpu() const { return gpu_; }

  // Runs a collective where `values` are. Without NCCL, a GPU's go through host memory.
  // It uses a stream of its own, so the kernels that write `values` must have ended.
  void Run(const at::Tensor& values,
           const std::function<void(Collectives& backend, const at::Tensor& values)>& collective);

 private:
  std::unique_ptr<Transport> host_;
  std::shared_ptr<GpuTransport> gpu_;
  std::optional<c10::Stream> stream_;
};

}  // namespace regatta
