#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/agent/watchdog.h"
#include "engine/hub/session.h"
#include "engine/hub/tensors.h"
#include "worker/host/script_data.h"
#include "worker/host/script_link.h"
#include "worker/host/script_mesh.h"
#include "worker/host/script_process.h"
#include "worker/host/script_round.h"
#include "worker/host/shard_states.h"

namespace regatta {

// Serves a session to one life of a script, by the calls of host.proto.
class Host {
 public:
  // The session has a task.
  explicit Host(HubSession& session);

  // Until the script has ended or failed, the daemon hangs up, or a task needs a fresh script.
  void Run();

 private:
  using Reply = ScriptLink::Reply;

  const internal::TrainerConfig& config() const { return session_.daemon().config(); }
  absl::Status Start();
  // An error of these ends the script's life. One of a task only fails that task.
  absl::Status Watch(bool moved);
  absl::Status WatchCalls(bool moved);
  absl::Status Serve(internal::Call& call);
  void Conclude(const absl::Status& end);
  void FailTask(const absl::Status& error);

  absl::StatusOr<Reply> Welcome(const internal::Hello& hello);
  uint64_t CountSteps(const internal::Declaration& declared);
  // For a script that is about to shard its model.
  absl::StatusOr<Reply> Connect();
  Reply Declare(internal::Declaration declared);
  absl::StatusOr<Reply> NextDuty(uint32_t digest);
  // Whether the script's data, its starting weights, its shards or its schedule are not those that
  // the task in hand needs.
  bool NeedsFreshScript(const ScriptData& data) const;
  // Nothing for a task that the host does by itself.
  absl::StatusOr<std::optional<Reply>> Prepare(ScriptData& data);
  absl::StatusOr<std::optional<Reply>> PrepareInMesh(ScriptData& data, Reply reply);
  absl::Status FetchModel(const ScriptData& data);
  Reply NextBatches(uint64_t samples);
  absl::StatusOr<Reply> TakeWork(const internal::Work& work, bool commit);
  absl::StatusOr<Reply> TakeFirstWeights(const ScriptData& data);
  void TakeFailure(const internal::Failure& raised);
  // Of a call about the task in hand.
  Reply Outcome(const absl::Status& status);

  HubSession& session_;
  // What the script was started for.
  const uint32_t slot_;
  std::unique_ptr<ScriptProcess> script_;
  std::unique_ptr<ScriptLink> link_;
  // For a mesh job.
  std::unique_ptr<ScriptMesh> mesh_;
  Watchdog watchdog_;
  uint64_t moves_ = 0;
  bool welcomed_ = false;
  // The script knows of the task in hand.
  bool on_duty_ = false;
  bool touched_weights_ = false;
  // What it has asked for the steps of, and what it was told.
  std::optional<std::pair<internal::Declaration, uint64_t>> counted_;
  // It has said why it is about to exit.
  bool failed_ = false;
  std::optional<ScriptData> data_;
  ShardStates states_;
  std::optional<ScriptRound> round_;
  // The last model fetched, and what the script last sent.
  HostTensors global_;
  std::optional<uint32_t> global_digest_;
  HostTensors received_;
  std::string state_;
};

}  // namespace regatta
