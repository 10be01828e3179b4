#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/hub/session.h"
#include "engine/hub/snapshot_file.h"
#include "worker/host/script_data.h"
#include "worker/host/shard_states.h"

namespace regatta {

// A Train task of a script: its batches, its snapshots, and the update that it ends with.
class ScriptRound {
 public:
  // All three arguments must outlive this object.
  ScriptRound(HubSession& session, ScriptData& data, ShardStates& states);

  // Finds the state to start from, and any snapshot. Returns the raw bytes that follow the model
  // when `duty` is sent. They are valid until the next call.
  absl::StatusOr<std::vector<std::string_view>> Begin(internal::Duty& duty);
  // `samples` is as for ScriptData::StreamOf.
  absl::StatusOr<internal::Batches> NextBatches(uint64_t samples);

  bool SnapshotDue();
  void SaveSnapshot(const internal::Work& work, const HostTensors& model, std::string_view state);
  // Submits the update. `model` and `state` are the result of training from the model `global`.
  absl::Status Commit(const internal::Work& work, uint32_t min_rows, const HostTensors& global,
                      const HostTensors& model, std::string state, std::string_view portable);

 private:
  internal::Batch Describe(const PlannedBatch& planned, SampleStream& stream) const;

  HubSession& session_;
  ScriptData& data_;
  ShardStates& states_;
  std::optional<Round> round_;
  SnapshotFile snapshot_;
  // When the script was last asked for a snapshot.
  absl::Time snapshot_asked_;
  std::string state_;
  std::optional<HostTensors> resumed_;
  // The work that a restored snapshot already covers.
  internal::Work skipped_;
  uint64_t planned_ = 0;
  // The error that compression has left over, as for Compress. Under `local_sgd` and `diloco`, it
  // is stored at the end of the shard's state.
  std::vector<float> unsent_;
  absl::Time start_;
};

// A shard's state is the script's part, followed by the host's leftover compression error.
// UnsentBytes gives the size of the host's part, and ScriptPartOf gives the script's part.
size_t UnsentBytes(const Plan& plan, const Layout& model);
std::string_view ScriptPartOf(std::string_view state, const Plan& plan, const Layout& model);

}  // namespace regatta
