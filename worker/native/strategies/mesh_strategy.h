#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "engine/mesh/session.h"
#include "worker/native/collectives/group.h"
#include "worker/native/training/bundle.h"
#include "worker/native/training/loops.h"
#include "worker/native/training/state.h"

namespace regatta {

// What a strategy trains one round with.
struct RoundContext {
  MeshSession& session;
  Group& group;
  SampleSource& source;
  const LoopControl& control;

  // This replica's batches, and their place in the schedule.
  TrainingWork Share() const;
};

// What the replicas of a built-in model compute and exchange in one round. It changes nothing in
// Committed before the session has committed. LibTorch's exceptions pass through.
class MeshStrategy {
 public:
  virtual ~MeshStrategy() = default;

  // Is given a tensor's place in the checkpoint's layout, and its value.
  using Sink = std::function<absl::Status(size_t tensor, const at::Tensor& value)>;

  // Trains the share, exchanges the result, commits it, and applies the sum. InvalidArgument: this
  // rank's part is not finite. Unavailable: the sum is not, or the attempt did not commit.
  virtual absl::Status Step(const RoundContext& round) = 0;
  // Every rank calls it, each with its own range.
  virtual absl::StatusOr<v1::TaskResult> Evaluate(Learner& learner, const EvaluationWork& work,
                                                  const LoopControl& control, Group& group);

  // The whole tensors that this rank holds of the model and the optimisers' state, as of the last
  // commit. Unless the job is sharded that is a checkpoint, and the next three follow from it.
  virtual State Committed() const = 0;
  // It starts with the model's state, and does not depend on the ranks.
  virtual Layout CheckpointLayout() const { return LayoutOf(Committed()); }
  // FailedPrecondition if the tensors are not this job's. Every rank reads them in the same order.
  virtual absl::Status Load(const Bundle& checkpoint, Group& group);
  // Every rank calls it, and those that want the tensors give a sink.
  virtual absl::Status Save(const Sink& sink, Group& group);
  // Makes the learner what was committed.
  virtual void Rewind() = 0;
  // Adds to the tracker what the committed steps have yet to report. It must follow the last step
  // of each line of metrics, and come before a checkpoint.
  virtual absl::Status Settle(ProgressTracker& /*tracker*/) { return absl::OkStatus(); }
};

// The plan's strategy. It starts from the learner's present state, unless it is sharded: that one
// holds nothing before Load, and serves one group.
std::unique_ptr<MeshStrategy> MakeMeshStrategy(const Plan& plan, Learner& learner);

std::unique_ptr<MeshStrategy> MakeDdp(const Plan& plan, Learner& learner);
std::unique_ptr<MeshStrategy> MakeFsdp(const Plan& plan, Learner& learner);
// `local_sgd` and `diloco`.
std::unique_ptr<MeshStrategy> MakeLocalSteps(const Plan& plan, Learner& learner);
// `single` under `worker launch`. It changes Committed as it trains, since a failure ends a launch
// anyway.
std::unique_ptr<MeshStrategy> MakeLoneSteps(const Plan& plan, Learner& learner);

// Adds what Train gives to `work`. InvalidArgument if its loss is not finite.
absl::Status AddTraining(const absl::StatusOr<v1::TaskResult>& trained, v1::Contribution& work);
// For a step that the ranks take together, with the norm of the sum of all their samples'
// gradients. The first rank gives that, and each its samples, so their parts come to the mean
// gradient's norm.
void AddJoinedNorm(double norm_of_sum, int rank, v1::Contribution& work);

}  // namespace regatta
