#pragma once

#include <memory>
#include <optional>

#include "worker/native/strategies/mesh_strategy.h"

namespace regatta {

// A built-in model as a replica. It outlives tasks, so a new generation can go on from it.
class NativeReplica final : public Replicable {
 public:
  // `gpu` is as in GroupOptions.
  NativeReplica(Plan plan, Learner& learner, const Dataset& data, std::string gpu = {});

  // Call this before each session. `shard` is the slot that the replica trains in.
  void Prepare(uint32_t shard, LoopControl control);
  // For fixed ranks, whose group never changes. Pass null at the end of a session.
  void UseGroup(std::shared_ptr<Group> group) { group_ = std::move(group); }

  MeshStrategy& strategy() { return *strategy_; }
  // The digest of the tensors that must be equal on every replica.
  uint32_t Digest() const;
  // The checkpoint of round 0, before anything is loaded. FailedPrecondition if `weights` are given
  // and do not fit the model. The bundle reads from this object.
  absl::StatusOr<Bundle> Beginning(const std::optional<Bundle>& weights);

  absl::Status Step(MeshSession& session) override;
  absl::Status JoinGroup(const Seat& seat, MeshSession& session) override;
  absl::Status Load(const TensorSource& tensors) override;
  absl::Status Rewind() override;
  absl::StatusOr<TensorSource> Committed(Purpose purpose) override;
  absl::Status Save(const Path& path) override;

 private:
  absl::Status Evaluate(MeshSession& session);

  Plan plan_;
  Learner& learner_;
  const Dataset& data_;
  std::string gpu_;
  std::unique_ptr<MeshStrategy> strategy_;
  uint32_t slot_ = 0;
  std::unique_ptr<SampleSource> source_;
  LoopControl control_;
  std::shared_ptr<Group> group_;
};

}  // namespace regatta
