#pragma once

#include <memory>

#include "engine/hub/session.h"
#include "engine/mesh/lighthouse_quorum.h"
#include "engine/mesh/probe_port.h"
#include "engine/mesh/recorder.h"
#include "engine/mesh/session.h"

namespace regatta {

// A hub session's Replicate task: a MeshSession on the lighthouse, whose checkpoints go to the
// coordinator.
class MeshTask {
 public:
  // What outlasts a task, so that a new generation can go on from the version that is held.
  struct Memory {
    std::unique_ptr<ProbePort> port;
    std::unique_ptr<ProgressTracker> held;
  };

  // `watch` is called during waits too, and its error ends the task.
  static absl::StatusOr<std::unique_ptr<MeshTask>> Open(
      HubSession& hub, Memory& memory, Replicable& replicable,
      std::function<absl::Status()> watch = absl::OkStatus);

  MeshSession& session() { return session_; }
  // Takes steps until the replica has left, and then commits the task. Aborted: it was taken back.
  absl::Status Run();

 private:
  MeshTask(HubSession& hub, Memory& memory, Replicable& replicable,
           std::function<absl::Status()> watch, const Replica::Orders& orders, Path spool);

  HubSession& hub_;
  LighthouseQuorum quorum_;
  Recorder recorder_;
  MeshSession session_;
};

// The file that the checkpoints of the session's job pass through. Empty if it can hold one in
// memory.
absl::StatusOr<Path> SpoolOf(const HubSession& hub);

}  // namespace regatta
