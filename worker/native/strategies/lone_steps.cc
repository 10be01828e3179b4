#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "worker/native/strategies/mesh_strategy.h"
#include "worker/native/training/readback.h"

namespace regatta {
namespace {

// With nobody to agree with and no attempt to take back, each step is applied at once, and its loss
// stays on the device until it is asked for. The checkpoints are those of `ddp`.
class LoneSteps final : public MeshStrategy {
 public:
  explicit LoneSteps(Learner& learner)
      : learner_(learner),
        late_loss_(at::zeros({}, at::TensorOptions(learner.device()).dtype(at::kDouble))) {}

  State Committed() const override { return Joined(learner_.model_state(), learner_.InnerState()); }
  void Rewind() override {}
  bool TrainsAlone() const override { return false; }

  absl::StatusOr<v1::TaskResult> Train(TrainingWork work, const LoopControl& control,
                                       Group& /*group*/) override {
    work.unread_loss = late_loss_;
    return regatta::Train(learner_, std::move(work), control);
  }
  absl::Status Exchange(uint64_t /*own_samples*/, Group& /*group*/) override {
    return absl::OkStatus();
  }
  absl::Status Apply(uint64_t /*all_samples*/, uint64_t /*round*/) override {
    return absl::OkStatus();
  }

  absl::StatusOr<double> TakeLateLoss() override {
    // An earlier gradient that was not finite shows in the losses after it, but the last one
    // cannot. Nor need a buffer that has overflowed.
    std::vector<at::Tensor> sums = {learner_.optimizer().GradientNorm()};
    for (const NamedTensor& tensor : learner_.model_state()) {
      if (tensor.role == v1::TENSOR_ROLE_BUFFER) sums.push_back(tensor.value.sum(at::kDouble));
    }
    const Readback others(at::stack(sums));
    const auto loss = late_loss_.item<double>();
    late_loss_.zero_();
    if (std::isfinite(loss) && IsFinite(others.value())) return loss;
    return NotFinite(/*own_fault=*/true);
  }

 private:
  Learner& learner_;
  at::Tensor late_loss_;
};

}  // namespace

std::unique_ptr<MeshStrategy> MakeLoneSteps(Learner& learner) {
  return std::make_unique<LoneSteps>(learner);
}

}  // namespace regatta
