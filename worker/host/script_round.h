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
  // All three outlive it.
  ScriptRound(HubSession& session, ScriptData& data, ShardStates& states);

  // Finds the state to start from, and any snapshot. Gives the bytes that follow the model in the
  // duty, which are valid until the next call.
  absl::StatusOr<std::vector<std::string_view>> Begin(internal::Duty& duty);
  // `samples` is as for ScriptData::StreamOf.
  absl::StatusOr<internal::Batches> NextBatches(uint64_t samples);

  bool SnapshotDue();
  void SaveSnapshot(const internal::Work& work, const HostTensors& model, std::string_view state);
  // `model` and `state` are what the script has made of `global`.
  absl::Status Commit(const internal::Work& work, uint32_t min_rows, const HostTensors& global,
                      const HostTensors& model, std::string state, std::string_view portable);

 private:
  internal::Batch Describe(const PlannedBatch& planned, SampleStream& stream) const;

  HubSession& session_;
  ScriptData& data_;
  ShardStates& states_;
  std::optional<Round> round_;
  SnapshotFile snapshot_;
  // When the script was asked for one.
  absl::Time snapshot_asked_;
  std::string state_;
  std::optional<HostTensors> resumed_;
  // What the snapshot holds.
  internal::Work skipped_;
  uint64_t planned_ = 0;
  // As for Compress. Under `local_sgd` and `diloco`, it is the end of the shard's state.
  std::vector<float> unsent_;
  absl::Time start_;
};

// How much of the end of a shard's state is the host's, and the part before that: the script's.
size_t UnsentBytes(const Plan& plan, const Layout& model);
std::string_view ScriptPartOf(std::string_view state, const Plan& plan, const Layout& model);

}  // namespace regatta
