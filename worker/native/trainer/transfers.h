// A session's transfers, as LibTorch's tensors.
#pragma once

#include "engine/hub/session.h"
#include "worker/native/training/bundle.h"

namespace regatta {

// The task's model, on the host.
absl::StatusOr<State> FetchState(HubSession& session);
// Fetches the task's model as a Bundle, through the file `spool` if that is not empty.
absl::StatusOr<Bundle> FetchBundle(HubSession& session, const Path& spool);

inline absl::Status CommitBundle(HubSession& session, v1::TaskResult result,
                                 const Bundle& tensors) {
  return session.Commit(std::move(result), tensors.layout, SourceOf(tensors));
}

}  // namespace regatta
