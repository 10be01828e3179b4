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

// What the replicas of a built-in model compute and exchange in one round. A strategy changes
// nothing in Committed before the session has committed. LibTorch's exceptions pass through.
class MeshStrategy {
 public:
  virtual ~MeshStrategy() = default;

  // Is given a tensor's place in the checkpoint's layout, and its value.
  using Sink = std::function<absl::Status(size_t tensor, const at::Tensor& value)>;

  // Trains the share, exchanges the result, commits it, and applies the sum. InvalidArgument if
  // this rank's part is not finite. Unavailable if the sum is not finite, or the attempt did not
  // commit.
  virtual absl::Status Step(const RoundContext& round) = 0;
  // Every rank calls it, each with its own range.
  virtual absl::StatusOr<v1::TaskResult> Evaluate(Learner& learner, const EvaluationWork& work,
                                                  const LoopControl& control, Group& group);

  // The unsharded tensors that this rank holds of the model and the optimisers' state, as of the
  // last commit. Unless the job is sharded, they are a whole checkpoint, from which the next three
  // methods have their defaults.
  virtual State Committed() const = 0;
  // The layout starts with the model's state, and does not depend on the number of ranks.
  virtual Layout CheckpointLayout() const { return LayoutOf(Committed()); }
  // FailedPrecondition if the tensors are not this job's. Every rank reads them in the same order.
  virtual absl::Status Load(const Bundle& checkpoint, Group& group);
  // Every rank calls it, and those that want the tensors give a sink.
  virtual absl::Status Save(const Sink& sink, Group& group);
  // Sets the learner back to the committed state.
  virtual void Rewind() = 0;
  // Adds to the tracker what the committed steps have yet to report. It must follow the last step
  // of each line of metrics, and come before a checkpoint.
  virtual absl::Status Settle(ProgressTracker& /*tracker*/) { return absl::OkStatus(); }
};

// Makes the plan's strategy, which starts from the learner's present state. A sharded strategy is
// the exception: it holds nothing before Load, and serves only one group.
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
// Adds the gradient norm of a step that the ranks take together. `norm_of_sum` is the norm of the
// sum of all their samples' gradients. Only the first rank reports it, while each rank reports its
// samples as the weight, so the pooled metric is the mean gradient's norm.
void AddJoinedNorm(double norm_of_sum, int rank, v1::Contribution& work);

}  // namespace regatta
