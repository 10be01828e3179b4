#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "engine/mesh/outer_steps.h"
#include "worker/native/strategies/mesh_strategy.h"
#include "worker/native/training/readback.h"

namespace regatta {
namespace {

// The strategy of a launch's lone rank. With nobody to agree with and no attempt to take back, each
// step is applied at once, and its loss stays on the device until it is asked for. The checkpoints
// are those of `ddp`.
class LoneSteps final : public MeshStrategy {
 public:
  explicit LoneSteps(Learner& learner)
      : learner_(learner),
        late_loss_(at::zeros({}, at::TensorOptions(learner.device()).dtype(at::kDouble))) {}

  State Committed() const override { return Joined(learner_.model_state(), learner_.InnerState()); }
  void Rewind() override {}

  absl::Status Step(const RoundContext& round) override {
    TrainingWork share = round.Share();
    share.unread_loss = late_loss_;
    v1::Contribution work;
    RETURN_IF_ERROR(AddTraining(Train(learner_, std::move(share), round.control), work));
    return round.session.Commit(std::move(work)).status();
  }

  absl::Status Settle(ProgressTracker& tracker) override {
    const absl::Time start = MonotonicNow();
    // An earlier gradient that was not finite shows in the losses after it, but the last gradient
    // cannot. A buffer that has overflowed may not show either. So both are checked here.
    std::vector<at::Tensor> sums = {learner_.optimizer().GradientNorm()};
    for (const NamedTensor& tensor : learner_.model_state()) {
      if (tensor.role == v1::TENSOR_ROLE_BUFFER) sums.push_back(tensor.value.sum(at::kDouble));
    }
    const Readback others(at::stack(sums));
    const auto loss = late_loss_.item<double>();
    late_loss_.zero_();
    if (!std::isfinite(loss) || !IsFinite(others.value())) return NotFinite(/*own_fault=*/true);
    tracker.AddLateFigures(loss, learner_.TakeGradientNorm(), MonotonicNow() - start);
    return absl::OkStatus();
  }

 private:
  Learner& learner_;
  at::Tensor late_loss_;
};

}  // namespace

std::unique_ptr<MeshStrategy> MakeLoneSteps(const Plan& /*plan*/, Learner& learner) {
  return std::make_unique<LoneSteps>(learner);
}

}  // namespace regatta
