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

// Runs a script once, from its start to its exit (one "life" of the script), and passes it the
// session's tasks through the calls of host.proto.
class Host {
 public:
  // The session must have a task.
  explicit Host(HubSession& session);

  // Runs until the script has ended or failed, the daemon hangs up, or a task needs a fresh script.
  void Run();

 private:
  using Reply = ScriptLink::Reply;

  const internal::TrainerConfig& config() const { return session_.daemon().config(); }
  absl::Status Start();
  // An error from one of these three ends the script. An error in a task, by contrast, fails only
  // that task.
  absl::Status Watch(bool moved);
  absl::Status WatchCalls(bool moved);
  absl::Status Serve(internal::Call& call);
  void Conclude(const absl::Status& end);
  void FailTask(const absl::Status& error);

  absl::StatusOr<Reply> Welcome(const internal::Hello& hello);
  uint64_t CountSteps(const internal::Declaration& declared);
  // Joins the mesh early, for a script that is about to shard its model.
  absl::StatusOr<Reply> Connect();
  Reply Declare(internal::Declaration declared);
  absl::StatusOr<Reply> NextDuty(uint32_t digest);
  // Whether the script's data, its starting weights, its shards or its schedule are not those that
  // the task in hand needs.
  bool NeedsFreshScript(const ScriptData& data) const;
  // Prepares the reply that hands the task to the script. Returns nothing for a task that the host
  // does by itself.
  absl::StatusOr<std::optional<Reply>> Prepare(ScriptData& data);
  absl::StatusOr<std::optional<Reply>> PrepareInMesh(ScriptData& data, Reply reply);
  absl::Status FetchModel(const ScriptData& data);
  Reply NextBatches(uint64_t samples);
  absl::StatusOr<Reply> TakeWork(const internal::Work& work, bool commit);
  absl::StatusOr<Reply> TakeFirstWeights(const ScriptData& data);
  void TakeFailure(const internal::Failure& raised);
  // The reply to a call about the task in hand. An error in `status` fails that task.
  Reply Outcome(const absl::Status& status);

  HubSession& session_;
  // The slot that the script was started for.
  const uint32_t slot_;
  std::unique_ptr<ScriptProcess> script_;
  std::unique_ptr<ScriptLink> link_;
  // Null unless the job uses a mesh.
  std::unique_ptr<ScriptMesh> mesh_;
  Watchdog watchdog_;
  uint64_t moves_ = 0;
  bool welcomed_ = false;
  // Whether the script has been told of the task in hand.
  bool on_duty_ = false;
  bool touched_weights_ = false;
  // The data for which the script has asked the job's number of steps, and the answer that it got.
  std::optional<std::pair<internal::Declaration, uint64_t>> counted_;
  // Whether the script has reported an exception, after which it usually exits.
  bool failed_ = false;
  std::optional<ScriptData> data_;
  ShardStates states_;
  std::optional<ScriptRound> round_;
  // `global_` is the model that was last fetched. `received_` and `state_` hold the tensors and the
  // state that the script last sent.
  HostTensors global_;
  std::optional<uint32_t> global_digest_;
  HostTensors received_;
  std::string state_;
};

}  // namespace regatta
