#pragma once

#include <functional>
#include <memory>

#include "engine/mesh/mesh_task.h"
#include "worker/host/script_replica.h"

namespace regatta {

// The Replicate tasks of one life of a script, under a daemon.
//
// A script that shards its model does so for one group, before it has declared anything. So it
// joins the mesh early, with Connect, and the next task needs a fresh script.
class ScriptMesh {
 public:
  // `watch` looks after the script, and its error breaks the link.
  ScriptMesh(HubSession& hub, ScriptLink& link, std::function<absl::Status()> watch);

  // Takes the task in hand as far as its process group.
  absl::Status Connect();
  bool connected() const { return task_ != nullptr; }
  bool has_shards() const { return has_shards_; }
  // Whether the script is bound to a group that is over.
  bool LostShards() const;
  // Whether this life of the script can do the Replicate task in hand.
  bool CanReplicate() const { return !hub_.plan().sharded || (connected() && !LostShards()); }

  // Does that task. Aborted: it was taken back, or the link says why.
  absl::Status Replicate(ScriptData& data, bool schedule_has_end);
  // For a Finish task. `whole` is as for ScriptReplica::Give.
  absl::Status LoadLastRound(ScriptData& data, bool whole);
  // The script's state is of no version any more.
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
