#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/rpc/address.h"
#include "worker/native/strategies/replica_state.h"

namespace regatta {

// A replica's way to the coordinator. Only Fetch waits for it.
class Archive {
 public:
  struct Standing {
    // The latest checkpoints that are known to be stored, and that are stored or on their way.
    uint64_t stored_round = 0;
    uint64_t offered_round = 0;
    // The last call did not get through.
    bool muted = false;
    // The coordinator refused something for good.
    absl::Status refusal = {};
  };

  virtual ~Archive() = default;

  // The tensors of the task's checkpoint.
  virtual absl::StatusOr<Bundle> Fetch() = 0;
  // It replaces a report that is still waiting to be sent.
  virtual void Report(const v1::MeshProgress& progress) = 0;
  // Likewise for a checkpoint, unless that is of the best round. Without tensors, it is a report
  // that must arrive.
  virtual void Store(const internal::TrackerState& course, Bundle tensors) = 0;
  virtual Standing standing() const = 0;
};

// One Replicate task, and what it needs from the trainer.
struct ReplicaTask {
  const v1::Assignment& assignment;
  std::string worker;
  uint64_t incarnation = 0;
  std::string lighthouse;
  Address beacon;
  // As in GroupOptions.
  std::string gpu = {};
  // Where it may write a sharded checkpoint, on its way to the archive.
  Path spool = {};
  const Dataset& data;
  Archive& archive;
  // Its `on_batch` is also called during waits, and gives Aborted once the task is taken back.
  LoopControl control;
  std::function<void(std::string_view phase)> enter;
  std::function<bool()> draining;
  std::function<bool()> pausing = [] { return false; };
};

// The replica manager of every mesh strategy: it follows mesh.proto, attempt after attempt. OK: the
// worker is draining or the job pausing, and it has left at a checkpoint. Aborted: the task was
// taken back. Internal: the process should end. Anything else fails the task.
absl::Status RunReplica(ReplicaState& state, const ReplicaTask& task);

}  // namespace regatta
