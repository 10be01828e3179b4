#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "worker/collectives/group.h"
#include "worker/training/loops.h"

namespace regatta {

// What replicas compute and exchange in one round. It changes nothing in Committed before Apply.
// LibTorch's exceptions pass through.
class MeshStrategy {
 public:
  virtual ~MeshStrategy() = default;

  // The model and the optimisers' state as of the last commit: a checkpoint. To load one, write to
  // these tensors and call Rewind.
  virtual State Committed() const = 0;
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
};

// Both start from the learner's present state.
std::unique_ptr<MeshStrategy> MakeDdp(const v1::JobSpec& spec, Learner& learner);
// `local_sgd` and `diloco`.
std::unique_ptr<MeshStrategy> MakeLocalSteps(const v1::JobSpec& spec, Learner& learner);

inline absl::Status NotFinite(bool own_fault) {
  return own_fault ? absl::InvalidArgumentError(
                         "its update holds NaN or infinity. A lower learning rate may help.")
                   : absl::UnavailableError("the sum of the updates holds NaN or infinity");
}

}  // namespace regatta
