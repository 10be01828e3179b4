#pragma once

#include <functional>
#include <memory>

#include "engine/mesh/outer_steps.h"
#include "engine/mesh/session.h"
#include "worker/host/script_group.h"
#include "worker/host/script_shares.h"
#include "worker/host/script_tensors.h"

namespace regatta {

// The user's own code as a replica, under a daemon or a launcher. Under `ddp` and `fsdp` the script
// holds the committed state, and undoes a step by itself. Under `local_sgd` and `diloco` this class
// holds that state, so that it can heal a peer while the script is in the middle of a round.
class ScriptReplica final : public Replicable {
 public:
  struct Hooks {
    // Whether this is the job's main process.
    std::function<bool()> main;
    // Is told how far the script has got in its share, from 0 to 1.
    std::function<void(double progress)> tick;
  };

  // The link and the group must outlive the replica.
  ScriptReplica(Plan plan, ScriptLink& link, ScriptGroup& group, Hooks hooks);

  // Must be called before every other method but JoinGroup. `shard` and `schedule_has_end` are as
  // in ScriptShares.
  void Prepare(ScriptData& data, uint32_t shard, bool schedule_has_end);
  // Gives the script the model and the inner state of a checkpoint, and keeps no copy. With
  // `whole`, the script gets only the model, for `run.state_dict`.
  absl::Status Give(const TensorSource& checkpoint, bool whole);
  // Writes the script's model as the checkpoint of round 0. As with Save, every rank calls it, and
  // only the first has a path.
  absl::Status SaveBeginning(const Path& path);

  absl::Status Step(MeshSession& session) override;
  absl::Status JoinGroup(const Seat& seat, MeshSession& session) override;
  absl::Status Load(const TensorSource& tensors) override;
  absl::Status Rewind() override;
  absl::StatusOr<TensorSource> Committed(Purpose purpose) override;
  absl::Status Save(const Path& path) override;

 private:
  absl::Status StepTogether(const ScriptShares& shares);
  absl::Status StepAlone(const ScriptShares& shares);
  absl::Status Evaluate(const ScriptShares& shares);
  // Adds up the ranks' evaluation sums, and has one of the scripts turn pooled counts into metrics.
  absl::StatusOr<EvaluationSums> Pool(MeshSession& session, const v1::TaskResult& own);
  // Gives the script its share of the attempt, and waits for its reply.
  absl::StatusOr<internal::Done> Hand(const ScriptShares& shares);
  absl::StatusOr<std::optional<ScriptLink::Reply>> Serve(const ScriptShares& shares,
                                                         const internal::Call& call);
  // The committed state. The tensors that the script holds are read from it only as they are
  // needed.
  absl::StatusOr<TensorSource> State(bool frozen);
  TensorSource Global(std::initializer_list<v1::TensorRole> roles) const;

  Plan plan_;
  ScriptLink& link_;
  ScriptGroup& group_;
  Hooks hooks_;
  ScriptData* data_ = nullptr;
  uint32_t shard_ = 0;
  bool schedule_has_end_ = false;
  // The committed model and inner state, under `local_sgd` and `diloco`.
  std::unique_ptr<OuterSteps> outer_;
  TensorSource inner_;
  // What the script logged in its last step. It is kept until a later vote has committed it.
  google::protobuf::Map<std::string, v1::MetricSum> late_metrics_;
  // The digest of the current state, if one has been taken since the state last changed.
  std::optional<uint32_t> digest_;
  // Whether the script has been told to leave its share unfinished.
  bool cut_ = false;
};

}  // namespace regatta
