#pragma once

#include <functional>
#include <memory>

#include "engine/mesh/mesh_task.h"
#include "worker/host/script_replica.h"

namespace regatta {

// Does the Replicate tasks of one script process, under a daemon.
//
// A script that shards its model does so for one process group, before it has declared anything. So
// such a script joins the mesh early, with Connect, and the next task needs a fresh script.
class ScriptMesh {
 public:
  // `watch` looks after the script, and its error breaks the link.
  ScriptMesh(HubSession& hub, ScriptLink& link, std::function<absl::Status()> watch);

  // Begins the task in hand, and stops once its process group has formed.
  absl::Status Connect();
  bool connected() const { return task_ != nullptr; }
  bool has_shards() const { return has_shards_; }
  // Whether the script has sharded its model for a process group that is over.
  bool LostShards() const;
  // Whether this script process can do the Replicate task in hand.
  bool CanReplicate() const { return !hub_.plan().sharded || (connected() && !LostShards()); }

  // Does the Replicate task in hand. Aborted if the task was taken back, or if the link says that
  // the script has left.
  absl::Status Replicate(ScriptData& data, bool schedule_has_end);
  // Gives the script the job's last round, for a Finish task. `whole` is as for
  // ScriptReplica::Give.
  absl::Status LoadLastRound(ScriptData& data, bool whole);
  // Leaves the mesh. The script's state then no longer counts as a committed version.
  void Leave();

 private:
  absl::Status Open();
  void CloseTask();

  HubSession& hub_;
  ScriptLink& link_;
  std::function<absl::Status()> watch_;
  absl::Time watched_at_ = absl::InfinitePast();
  ScriptGroup group_;
  ScriptReplica replica_;
  MeshTask::Memory memory_;
  std::unique_ptr<MeshTask> task_;
  bool has_shards_ = false;
};

}  // namespace regatta
