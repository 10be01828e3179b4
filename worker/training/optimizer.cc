#include "worker/training/optimizer.h"

#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include "absl/strings/str_cat.h"

namespace regatta {
namespace {

const v1::Adam& AdamOf(const v1::Optimizer& settings) {
  return settings.has_adam() ? settings.adam() : settings.adamw();
}

}  // namespace

Optimizer::Optimizer(const v1::Optimizer& settings, const State& model)
    : settings_(settings), steps_(at::zeros({}, at::kLong)) {
  for (const NamedTensor& tensor : model) {
    if (tensor.role == v1::TENSOR_ROLE_PARAMETER) parameters_.push_back(tensor.value);
  }
  device_steps_ = at::zeros({}, at::TensorOptions(parameters_[0].device()));
  state_.push_back({"inner/steps", steps_, v1::TENSOR_ROLE_INNER_STATE});
  if (settings.sgd().momentum() != 0) first_ = AddState("momentum_buffer", model);
  if (!settings.has_sgd()) {
    first_ = AddState("exp_avg", model);
    second_ = AddState("exp_avg_sq", model);
  }
  if (AdamOf(settings).amsgrad()) largest_ = AddState("max_exp_avg_sq", model);
}

std::vector<at::Tensor> Optimizer::AddState(const std::string& name, const State& model) {
  std::vector<at::Tensor> tensors;
  for (const NamedTensor& tensor : model) {
    if (tensor.role != v1::TENSOR_ROLE_PARAMETER) continue;
    // The fused kernels need the parameter's memory format, which zeros_like keeps.
    tensors.push_back(at::zeros_like(tensor.value));
    state_.push_back({absl::StrCat("inner/", name, "/", tensor.name), tensors.back(),
                      v1::TENSOR_ROLE_INNER_STATE});
  }
  return tensors;
}

void Optimizer::Reset() {
  for (const NamedTensor& tensor : state_) tensor.value.zero_();
}

void Optimizer::Step() {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  gradients.reserve(parameters_.size());
  for (const at::Tensor& parameter : parameters_) gradients.push_back(parameter.grad());
  const int64_t step = ++*steps_.data_ptr<int64_t>();
  if (settings_.has_sgd()) {
    const v1::Sgd& sgd = settings_.sgd();
    at::_fused_sgd_(parameters_, gradients, first_, sgd.weight_decay(), sgd.momentum(), sgd.lr(),
                    sgd.dampening(), sgd.nesterov(), /*maximize=*/false,
                    /*is_first_step=*/step == 1 && !first_.empty());
    return;
  }
  const v1::Adam& adam = AdamOf(settings_);
  const std::vector<at::Tensor> steps(parameters_.size(), device_steps_.fill_(step));
  if (settings_.has_adam()) {
    at::_fused_adam_(parameters_, gradients, first_, second_, largest_, steps, adam.lr(),
                     adam.betas(0), adam.betas(1), adam.weight_decay(), adam.eps(), adam.amsgrad(),
                     /*maximize=*/false);
  } else {
    at::_fused_adamw_(parameters_, gradients, first_, second_, largest_, steps, adam.lr(),
                      adam.betas(0), adam.betas(1), adam.weight_decay(), adam.eps(), adam.amsgrad(),
                      /*maximize=*/false);
  }
}

}  // namespace regatta
