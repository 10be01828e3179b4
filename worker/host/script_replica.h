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
// holds the committed state, and undoes a step by itself. Under `local_sgd` and `diloco` this does,
// so that it can serve a peer while the script is in the middle of a round.
class ScriptReplica final : public Replicable {
 public:
  struct Hooks {
    // Whether this is the job's main process.
    std::function<bool()> main;
    // The script has got this far in its share.
    std::function<void(double progress)> tick;
  };

  // The link and the group outlive it.
  ScriptReplica(Plan plan, ScriptLink& link, ScriptGroup& group, Hooks hooks);

  // Comes before all but JoinGroup. The other two are as in ScriptShares.
  void Prepare(ScriptData& data, uint32_t shard, bool schedule_has_end);
  // Gives the script the model and the inner state of a checkpoint, and keeps nothing of them. With
  // `whole`, it gets only the model, for `run.state_dict`.
  absl::Status Give(const TensorSource& checkpoint, bool whole);
  // Writes the script's model as the checkpoint of round 0. As for Save.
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
  // Adds up the ranks' figures, and has one of the scripts turn the counts into figures.
  absl::StatusOr<EvaluationSums> Pool(MeshSession& session, const v1::TaskResult& own);
  // Gives the script its share, and waits until it has done it.
  absl::StatusOr<internal::Done> Hand(const ScriptShares& shares);
  absl::StatusOr<std::optional<ScriptLink::Reply>> Serve(const ScriptShares& shares,
                                                         const internal::Call& call);
  // It is read from the script as it is needed.
  absl::StatusOr<TensorSource> State(bool frozen);
  TensorSource Global(std::initializer_list<v1::TensorRole> roles) const;

  Plan plan_;
  ScriptLink& link_;
  ScriptGroup& group_;
  Hooks hooks_;
  ScriptData* data_ = nullptr;
  uint32_t shard_ = 0;
  bool schedule_has_end_ = false;
  // Under `local_sgd` and `diloco`, as committed.
  std::unique_ptr<OuterSteps> outer_;
  TensorSource inner_;
  // What the script has logged of its last step, until a vote has committed that.
  google::protobuf::Map<std::string, v1::MetricSum> late_metrics_;
  // Of the state as it is, if it has been taken since that changed.
  std::optional<uint32_t> digest_;
  // The script has been told to leave its share unfinished.
  bool cut_ = false;
};

}  // namespace regatta
