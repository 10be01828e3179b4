#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "worker/native/collectives/group.h"
#include "worker/native/training/bundle.h"
#include "worker/native/training/loops.h"
#include "worker/native/training/state.h"

namespace regatta {

// What replicas compute and exchange in one round. It changes nothing in Committed before Apply.
// LibTorch's exceptions pass through.
class MeshStrategy {
 public:
  virtual ~MeshStrategy() = default;

  // Is given a tensor's place in the checkpoint's layout, and its value.
  using Sink = std::function<absl::Status(size_t tensor, const at::Tensor& value)>;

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
  // Whether Train needs no peers. If so it can be called again to go on, and Exchange can be
  // repeated with another group.
  virtual bool TrainsAlone() const = 0;

  virtual absl::StatusOr<v1::TaskResult> Train(TrainingWork work, const LoopControl& control,
                                               Group& group) = 0;
  // Sums what the ranks have made of their samples. InvalidArgument: this rank's part is not
  // finite. Unavailable: the sum is not, or the group failed.
  virtual absl::Status Exchange(uint64_t own_samples, Group& group) = 0;
  // Commits round `round` from that sum. After an error, Committed is of no use.
  virtual absl::Status Apply(uint64_t all_samples, uint64_t round) = 0;
  // The summed loss of the committed steps, since the last call, that Train did not report.
  // InvalidArgument if they have left anything that is not finite.
  virtual absl::StatusOr<double> TakeLateLoss() { return 0; }
  // Every rank calls it, each with its own range.
  virtual absl::StatusOr<v1::TaskResult> Evaluate(Learner& learner, const EvaluationWork& work,
                                                  const LoopControl& control, Group& group);
};

// It holds nothing before Load, and serves one group.
std::unique_ptr<MeshStrategy> MakeFsdp(const v1::JobSpec& spec, Learner& learner);
// These two start from the learner's present state.
std::unique_ptr<MeshStrategy> MakeDdp(const v1::JobSpec& spec, Learner& learner);
// `local_sgd` and `diloco`.
std::unique_ptr<MeshStrategy> MakeLocalSteps(const v1::JobSpec& spec, Learner& learner);
// `single` under `worker launch`. It changes Committed in Train, since a failure ends a launch
// anyway.
std::unique_ptr<MeshStrategy> MakeLoneSteps(Learner& learner);

inline absl::Status NotFinite(bool own_fault) {
  return own_fault ? absl::InvalidArgumentError(
                         "its update holds NaN or infinity. A lower learning rate may help.")
                   : absl::UnavailableError("the sum of the updates holds NaN or infinity");
}

}  // namespace regatta
