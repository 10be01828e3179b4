#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

#include "absl/time/time.h"

namespace regatta {

class Rendezvous;

struct GroupOptions {
  int rank = 0;
  int size = 1;
  // The numeric address to listen on.
  std::string host;
  // For any one wait.
  absl::Duration timeout;
  std::shared_ptr<Rendezvous> rendezvous;
};

enum class Reduction { kSum, kMax };

// A c10d backend, without its headers. Tensors are flat, contiguous and on the host. Every call
// blocks, cannot be interrupted, and throws if it fails.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual void AllReduce(at::Tensor values, Reduction reduction) = 0;
  // Rank r's part of each rank's `parts` goes to rank r, in rank order.
  virtual void AllToAll(at::Tensor received, at::Tensor parts) = 0;
  virtual void AllGather(at::Tensor received, at::Tensor own) = 0;
  virtual void Send(at::Tensor values, int rank) = 0;
  virtual void Receive(at::Tensor values, int rank) = 0;
};

// Returns once every rank has called it.
std::unique_ptr<Transport> ConnectWithGloo(const GroupOptions& options);

}  // namespace regatta
