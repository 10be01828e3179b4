#include <ATen/ops/empty.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/traits.h"
#include "common/numeric/outer_optimizer.h"
#include "worker/native/collectives/compressed_sum.h"
#include "worker/native/strategies/buffer_mean.h"
#include "worker/native/strategies/mesh_strategy.h"
#include "worker/native/training/state.h"

namespace regatta {
namespace {

constexpr int64_t kBlockValues = 1 << 12;

// Each replica steps alone. Their changes to the global model are weighted and summed, and
// the mean is taken off it or given to the outer optimiser. That is done on the CPU by the code
// that the hub uses, so every device ends with the same bytes.
class LocalSteps final : public MeshStrategy {
 public:
  LocalSteps(const v1::JobSpec& spec, Learner& learner)
      : learner_(learner),
        codec_(CodecOf(spec)),
        local_(IsLocal(spec)),
        usual_samples_(static_cast<double>(SyncEvery(spec)) * spec.batch_size()),
        global_(CopyToHost(learner.model_state())),
        inner_(CopyToHost(learner.InnerState())),
        buffers_(learner.model_state(), global_) {
    if (const v1::OuterOptimizer* outer = OuterOptimizerOf(spec)) outer_ = *outer;
    for (const NamedTensor& tensor : global_) {
      if (tensor.role != v1::TENSOR_ROLE_PARAMETER) continue;
      Part& part = parts_.emplace_back(Part{tensor, size_, {}});
      size_ += tensor.value.numel();
      for (const std::string& name : OuterStateNames(outer_)) {
        part.states.push_back(at::zeros_like(tensor.value));
        outer_state_.push_back(
            {OuterTensorName(name, tensor.name), part.states.back(), v1::TENSOR_ROLE_OUTER_STATE});
      }
    }
  }

  State Committed() const override { return Joined(Joined(global_, outer_state_), inner_); }

  void Rewind() override {
    CopyValues(global_, learner_.model_state());
    CopyValues(inner_, learner_.InnerState());
  }

  bool TrainsAlone() const override { return true; }

  absl::StatusOr<v1::TaskResult> Train(TrainingWork work, const LoopControl& control,
                                       Group& /*group*/) override {
    rows_ = work.source.stream.epoch_size();
    return regatta::Train(learner_, std::move(work), control);
  }

  absl::Status Exchange(uint64_t own_samples, Group& group) override {
    ASSIGN_OR_RETURN(const double weight, OwnWeight(own_samples, group));
    sum_ = at::empty({size_});
    for (size_t i = 0; i < parts_.size(); ++i) {
      const at::Tensor& global = parts_[i].global.value;
      at::Tensor change = sum_.narrow(0, parts_[i].offset, global.numel()).view(global.sizes());
      at::sub_out(change, global, learner_.parameters()[i].detach().cpu());
    }
    sum_.mul_(weight / usual_samples_);
    if (unsent_.defined()) sum_.add_(unsent_);
    if (!IsFinite(sum_)) return NotFinite(/*own_fault=*/true);
    buffers_.Exchange(weight, group);
    next_unsent_.reset();
    if (codec_ == Codec::kNone || group.size() == 1) {
      group.AllReduce(sum_);
    } else {
      next_unsent_ = sum_;
      ASSIGN_OR_RETURN(sum_, CompressedSum(codec_, next_unsent_, group));
    }
    RETURN_IF_ERROR(group.Await());
    return IsFinite(sum_) && buffers_.Finite() ? absl::OkStatus() : NotFinite(/*own_fault=*/false);
  }

  absl::Status Apply(uint64_t all_samples, uint64_t round) override {
    for (const Part& part : parts_) {
      Step(part, usual_samples_ / static_cast<double>(all_samples), round);
      if (!IsFinite(part.global.value) || !std::ranges::all_of(part.states, IsFinite)) {
        return absl::InvalidArgumentError(
            "tensor " + Quoted(part.global.name) +
            " overflowed in the outer step. Lower the outer optimizer's lr.");
      }
    }
    buffers_.Apply(all_samples);
    unsent_ = next_unsent_;
    CopyValues(global_, learner_.model_state());
    CopyValues(learner_.InnerState(), inner_);
    return absl::OkStatus();
  }

 private:
  struct Part {
    NamedTensor global;
    // In the sum.
    int64_t offset = 0;
    std::vector<at::Tensor> states;
  };

  // A site weighs by its rows, and a share of pooled data by its samples. Either way the ranks'
  // weights add up to the round's samples.
  absl::StatusOr<double> OwnWeight(uint64_t own_samples, Group& group) const {
    if (!local_) return static_cast<double>(own_samples);
    const auto rows = static_cast<double>(rows_);
    const at::Tensor sums = at::tensor({static_cast<double>(own_samples), rows}, at::kDouble);
    group.AllReduce(sums);
    RETURN_IF_ERROR(group.Await());
    return rows_ == 0 ? 0 : rows * sums[0].item<double>() / sums[1].item<double>();
  }

  void Step(const Part& part, double to_mean, uint64_t round) const {
    const int64_t size = part.global.value.numel();
    std::vector<double> room(kBlockValues * (2 + part.states.size()));
    for (int64_t begin = 0; begin < size; begin += kBlockValues) {
      const int64_t count = std::min(kBlockValues, size - begin);
      double* next = room.data();
      const auto widened = [&](const at::Tensor& tensor, int64_t offset = 0) {
        const std::span<double> block(std::exchange(next, next + count), count);
        std::copy_n(tensor.data_ptr<float>() + offset + begin, count, block.begin());
        return block;
      };
      const std::span<const double> global = widened(part.global.value);
      const std::span<double> weights = widened(sum_, part.offset);
      std::vector<std::span<double>> states;
      states.reserve(part.states.size());
      for (const at::Tensor& state : part.states) states.push_back(widened(state));
      for (int64_t i = 0; i < count; ++i) weights[i] = global[i] - to_mean * weights[i];
      if (outer_.kind_case() != v1::OuterOptimizer::KIND_NOT_SET) {
        OuterStep(outer_, round, global, weights, states);
      }
      std::ranges::copy(weights, part.global.value.data_ptr<float>() + begin);
      for (size_t i = 0; i < states.size(); ++i) {
        std::ranges::copy(states[i], part.states[i].data_ptr<float>() + begin);
      }
    }
  }

  Learner& learner_;
  Codec codec_;
  bool local_;
  uint64_t rows_ = 0;
  // Weights are divided by this, which keeps the sum near the size of the changes.
  double usual_samples_;
  // Empty for `local_sgd`.
  v1::OuterOptimizer outer_;
  State global_;
  State outer_state_;
  State inner_;
  BufferMean buffers_;
  // By parameter.
  std::vector<Part> parts_;
  int64_t size_ = 0;
  at::Tensor sum_;
  // What compression has kept back, to go with the next round: as committed, and after Exchange.
  at::Tensor unsent_;
  at::Tensor next_unsent_;
};

}  // namespace

std::unique_ptr<MeshStrategy> MakeLocalSteps(const v1::JobSpec& spec, Learner& learner) {
  return std::make_unique<LocalSteps>(spec, learner);
}

}  // namespace regatta
