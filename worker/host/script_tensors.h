// How a script's state passes to and from its host in a mesh, one tensor at a time.
#pragma once

#include "engine/mesh/tensor_source.h"
#include "worker/host/script_link.h"

namespace regatta {

// Which parts of a script's state are wanted.
struct StateParts {
  bool model = false;
  bool frozen = false;
  bool inner = false;
};

// The script's tensors, which are read from the script as they are needed. Read them before the
// script trains again, and before the next ListState.
absl::StatusOr<TensorSource> ListState(ScriptLink& link, StateParts parts);
// Has a script with a sharded model help to gather its tensors, while another rank calls ListState.
absl::Status LendShards(ScriptLink& link, StateParts parts);

// Has the script load these tensors. This function fills in the layout of `how`.
absl::Status LoadState(ScriptLink& link, const TensorSource& tensors, internal::Load how);

}  // namespace regatta
