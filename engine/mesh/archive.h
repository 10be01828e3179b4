#pragma once

#include "engine/mesh/replica.h"
#include "engine/mesh/tensor_source.h"

namespace regatta {

// Where a replica's checkpoints and reports go: to the coordinator, or into a launch's folder.
class Archive {
 public:
  virtual ~Archive() = default;

  // The tensors of the checkpoint that the replica was told to start from.
  virtual absl::StatusOr<TensorSource> Fetch() = 0;
  // It replaces a report that is still waiting to be sent.
  virtual void Report(const v1::MeshProgress& progress) = 0;
  // Reports progress that must arrive, for a round whose tensors the archive has already.
  virtual absl::Status Amend(const internal::TrackerState& state) = 0;
  // Stores a checkpoint. `tensors` are in memory. Without any, they are in the file `spool`.
  virtual absl::Status Store(const internal::TrackerState& state, TensorSource tensors) = 0;
  // The file through which checkpoints pass. Empty if they are to come in memory.
  virtual Path spool() const = 0;
  virtual ArchiveStanding standing() const = 0;
};

}  // namespace regatta
