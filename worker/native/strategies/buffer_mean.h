#pragma once

#include <cstdint>
#include <optional>

#include "worker/native/collectives/group.h"
#include "worker/native/models/model.h"
#include "worker/native/training/readback.h"

namespace regatta {

// The same state, with copies on the host for its buffers.
State WithCopiedBuffers(State model);

// Combines the replicas' buffers: floating ones by their mean, weighted, and integer
// ones by their maximum.
class BufferMean {
 public:
  // `committed` has the tensors of `live`, with copies on the host for the buffers.
  BufferMean(const State& live, const State& committed);

  // Starts to copy the live values to the host. Calling this once they are final spares Exchange a
  // wait for the GPU.
  void BeginReading();
  // Queues the all-reduces on the group. The weights of all the ranks must add up to their total
  // samples.
  void Exchange(double own_weight, Group& group);
  // Call these two after the group's Await.
  bool Finite() const;
  void Apply(uint64_t all_samples);
  // Copies the committed values to the live ones.
  void Rewind();

 private:
  struct Kind {
    // The live values, end to end on the host.
    at::Tensor Read(at::ScalarType type);

    std::vector<at::Tensor> live;
    std::vector<at::Tensor> committed;
    std::optional<Readback> reading;
    at::Tensor flat;
  };

  Kind floating_;
  Kind integral_;
};

}  // namespace regatta
