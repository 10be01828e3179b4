#include "worker/native/training/parameter_use.h"

#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

namespace regatta {

ParameterUse::ParameterUse(const std::vector<at::Tensor>& parameters, bool counts)
    : counts_(counts), skipped_(at::zeros({std::ssize(parameters)}, at::kLong)) {
  BeginStep();
  for (size_t i = 0; i < parameters.size(); ++i) {
    places_.push_back({.tensor = i, .size = parameters[i].numel()});
    parameters[i].register_hook([this, i](const at::Tensor& gradient) {
      if (gradient.defined()) used_.data_ptr<int64_t>()[i] = 1;
    });
  }
}

void ParameterUse::BeginStep() { used_ = at::zeros_like(skipped_); }

void ParameterUse::Step(Optimizer& optimizer, double rate) {
  if (used_.all().item<bool>() && !skipped_.any().item<bool>()) return optimizer.Step(rate);
  std::vector<Optimizer::Piece> pieces;
  for (size_t i = 0; i < places_.size(); ++i) {
    int64_t& skipped = skipped_.data_ptr<int64_t>()[i];
    if (used_.data_ptr<int64_t>()[i] == 0) {
      if (counts_) ++skipped;
    } else if (places_[i].size > 0) {
      pieces.emplace_back(places_[i]).skipped = skipped;
    }
  }
  optimizer.Step(rate, pieces);
}

State ParameterUse::state() const {
  return counts_ ? State{{"inner/skipped_steps", skipped_, v1::TENSOR_ROLE_INNER_STATE}} : State();
}

}  // namespace regatta
