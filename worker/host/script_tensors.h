// How a script's state passes to and from its host in a mesh, a tensor at a time.
#pragma once

#include "engine/mesh/tensor_source.h"
#include "worker/host/script_link.h"

namespace regatta {

struct StateParts {
  bool model = false;
  bool frozen = false;
  bool inner = false;
};

// The script's tensors, which are read from it as they are needed. That must be before it trains
// again, and before it lists any others.
absl::StatusOr<TensorSource> ListState(ScriptLink& link, StateParts parts);
// Has a script with shards take part in that for another rank.
absl::Status LendShards(ScriptLink& link, StateParts parts);

// Has the script take these tensors. `how` needs no layout.
absl::Status LoadState(ScriptLink& link, const TensorSource& tensors, internal::Load how);

}  // namespace regatta
