// Interfaces to c10d's backends, which spare other files from including c10d's headers.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "engine/mesh/rendezvous.h"

namespace regatta {

struct GroupOptions {
  int rank = 0;
  int size = 1;
  // The numeric address to listen on.
  std::string host;
  // The limit on any one wait.
  absl::Duration timeout;
  std::shared_ptr<Rendezvous> rendezvous;
  // The UUID of this rank's device. NCCL is used if every rank has a whole GPU of its own.
  std::string gpu = {};
  // Whether the group is to fail if it cannot use NCCL.
  bool needs_nccl = false;
};

enum class Reduction { kSum, kMax };

// Tensors are flat and contiguous, and a `whole` consists of one equal part for each rank. Every
// call works in place, and throws if it fails.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual void AllReduce(at::Tensor values, Reduction reduction) = 0;
  // Each rank's own part goes to all.
  virtual void AllGather(at::Tensor whole) = 0;
  // Each rank's own part becomes the sum of all the ranks' copies of it.
  virtual void ReduceScatter(at::Tensor whole) = 0;
};

// For tensors on the host. A call blocks until it is done.
class Transport : public Collectives {
 public:
  // Rank r's part of each rank's `parts` goes to rank r, in rank order.
  virtual void AllToAll(at::Tensor received, at::Tensor parts) = 0;
  // Sends rank 0's values to all the ranks.
  virtual void Broadcast(at::Tensor values) = 0;
  // Whether the rank before this one has closed its connections, as a dead process does. The first
  // call starts to watch for that.
  virtual bool LostPeer() = 0;
  // Closes every connection, so that a call that waits for a frozen peer throws. May be called from
  // any thread.
  virtual void Abort() = 0;
};

// For tensors on the GPU. A call only queues its work on the current stream.
class GpuTransport : public Collectives {
 public:
  // Throws if any call so far has failed. The stream goes on after a failure, with its tensor half
  // done, so a result counts only once a later Check has passed.
  virtual void Check() = 0;
  // Ends the queued work, and makes every later call throw. May be called from any thread.
  virtual void Abort() = 0;
};

// What c10d has thrown, without its backtrace.
inline absl::Status AsUnavailable(const std::exception& error) {
  const std::string_view text = error.what();
  return absl::UnavailableError(text.substr(0, text.find('\n')));
}

// Returns once every rank has called it.
std::unique_ptr<Transport> ConnectWithGloo(const GroupOptions& options);
// Throws in a build without CUDA. The ranks meet in their first call.
std::unique_ptr<GpuTransport> ConnectWithNccl(const GroupOptions& options);

}  // namespace regatta
