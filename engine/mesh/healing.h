// The two ends of peer.proto.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "engine/mesh/rendezvous.h"
#include "engine/mesh/tensor_source.h"
#include "regatta/internal/tracker.pb.h"

namespace regatta {

// One version of a mesh job. Its tensors are in memory, if it is for healing.
struct CommittedState {
  internal::TrackerState tracker;
  TensorSource tensors;
};

// Where a source leaves its address for the replicas that heal from it.
struct RendezvousKey {
  std::shared_ptr<Rendezvous> rendezvous;
  std::string key;
};

// Serves a state in the background. Once it is destroyed nothing reads the tensors, so no peer gets
// a mixture of two versions.
class HealingSource {
 public:
  // `host` is numeric. Unavailable if it cannot listen there.
  static absl::StatusOr<std::unique_ptr<HealingSource>> Open(const std::string& host,
                                                             CommittedState state,
                                                             RendezvousKey place);
  virtual ~HealingSource() = default;
};

// It calls `keep_waiting` every few milliseconds, and gives up with its error. Unavailable if
// anything else goes wrong, or nothing arrives for `patience`.
absl::StatusOr<CommittedState> ReceiveState(const RendezvousKey& place, absl::Duration patience,
                                            const std::function<absl::Status()>& keep_waiting);

}  // namespace regatta
