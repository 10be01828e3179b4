#include "worker/native/training/optimizer.h"

#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include <array>
#include <map>

#include "absl/strings/str_cat.h"

namespace regatta {
namespace {

constexpr double kClipEpsilon = 1e-6;

// On a CPU, the fused kernels copy a tensor with unusual strides there and back. A parameter, its
// gradient and its memories all have the same strides, so they can be stepped as they lie.
std::vector<at::Tensor> InMemoryOrder(std::vector<at::Tensor> tensors) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.is_cpu() && !tensor.is_contiguous())
      tensor = tensor.as_strided({tensor.numel()}, {1});
  }
  return tensors;
}

const v1::Adam& AdamOf(const v1::Optimizer& settings) {
  return settings.has_adam() ? settings.adam() : settings.adamw();
}

}  // namespace

Optimizer::Optimizer(const v1::Optimizer& settings, const State& model, std::string counter)
    : settings_(settings), steps_(at::zeros({}, at::kLong)) {
  for (const NamedTensor& tensor : model) {
    if (tensor.role == v1::TENSOR_ROLE_PARAMETER) parameters_.push_back(tensor.value);
  }
  if (!parameters_.empty()) device_steps_ = at::zeros({}, parameters_[0].device());
  state_.push_back({std::move(counter), steps_, v1::TENSOR_ROLE_INNER_STATE});
  const std::array memories = {&first_, &second_, &largest_};
  for (size_t i = 0; const std::string& name : MemoryNames(settings)) {
    *memories[i++] = InMemoryOrder(AddState(name, model));
  }
}

std::vector<std::string> Optimizer::MemoryNames(const v1::Optimizer& settings) {
  if (settings.sgd().momentum() != 0) return {"momentum_buffer"};
  if (settings.has_sgd()) return {};
  if (AdamOf(settings).amsgrad()) return {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  return {"exp_avg", "exp_avg_sq"};
}

std::string Optimizer::StateName(const std::string& memory, const std::string& parameter) {
  return absl::StrCat("inner/", memory, "/", parameter);
}

std::vector<at::Tensor> Optimizer::AddState(const std::string& name, const State& model) {
  std::vector<at::Tensor> tensors;
  for (const NamedTensor& tensor : model) {
    if (tensor.role != v1::TENSOR_ROLE_PARAMETER) continue;
    // The fused kernels need the parameter's memory format, which zeros_like keeps.
    tensors.push_back(at::zeros_like(tensor.value));
    state_.push_back({StateName(name, tensor.name), tensors.back(), v1::TENSOR_ROLE_INNER_STATE});
  }
  return tensors;
}

void Optimizer::Reset() {
  for (const NamedTensor& tensor : state_) tensor.value.zero_();
}

std::vector<at::Tensor> Optimizer::Gradients() const {
  std::vector<at::Tensor> gradients;
  gradients.reserve(parameters_.size());
  for (const at::Tensor& parameter : parameters_) gradients.push_back(parameter.grad());
  return gradients;
}

at::Tensor Optimizer::GradientNorm() const {
  return at::stack(at::_foreach_norm(Gradients())).to(at::kDouble).norm();
}

void Optimizer::ScaleGradients(const at::Tensor& factor) const {
  at::_foreach_mul_(Gradients(),
                    factor.to(parameters_[0].device(), at::kFloat, /*non_blocking=*/true));
}

void Optimizer::ClipGradients(const at::Tensor& norm) const {
  if (!settings_.has_clip_grad_norm()) return;
  const at::Tensor padded = (norm.defined() ? norm : GradientNorm()).add(kClipEpsilon);
  ScaleGradients(padded.reciprocal().mul_(settings_.clip_grad_norm()).clamp_max_(1));
}

void Optimizer::Step(double rate) {
  const c10::NoGradGuard no_grad;
  RunKernel({InMemoryOrder(parameters_), InMemoryOrder(Gradients()), first_, second_, largest_},
            ++*steps_.data_ptr<int64_t>(), rate);
}

void Optimizer::Step(double rate, std::span<const Piece> pieces) {
  const c10::NoGradGuard no_grad;
  const int64_t step = ++*steps_.data_ptr<int64_t>();
  const std::vector<at::Tensor> gradients = Gradients();
  std::map<int64_t, Operands> by_step;
  for (const Piece& piece : pieces) {
    const auto add = [&](const std::vector<at::Tensor>& from, std::vector<at::Tensor>& to) {
      if (from.empty()) return;
      const at::Tensor& whole = from[piece.tensor];
      to.push_back(whole.as_strided({piece.size}, {1}, whole.storage_offset() + piece.begin));
    };
    Operands& operands = by_step[step - piece.skipped];
    add(parameters_, operands.values);
    add(gradients, operands.gradients);
    add(first_, operands.first);
    add(second_, operands.second);
    add(largest_, operands.largest);
  }
  for (const auto& [own_step, operands] : by_step) RunKernel(operands, own_step, rate);
}

void Optimizer::RunKernel(const Operands& operands, int64_t step, double rate) {
  const auto& [values, gradients, first, second, largest] = operands;
  if (settings_.has_sgd()) {
    const v1::Sgd& sgd = settings_.sgd();
    at::_fused_sgd_(values, gradients, first, sgd.weight_decay(), sgd.momentum(), rate,
                    sgd.dampening(), sgd.nesterov(), /*maximize=*/false,
                    /*is_first_step=*/step == 1 && !first.empty());
    return;
  }
  const v1::Adam& adam = AdamOf(settings_);
  const std::vector<at::Tensor> steps(values.size(), device_steps_.fill_(step));
  if (settings_.has_adam()) {
    at::_fused_adam_(values, gradients, first, second, largest, steps, rate, adam.betas(0),
                     adam.betas(1), adam.weight_decay(), adam.eps(), adam.amsgrad(),
                     /*maximize=*/false);
  } else {
    at::_fused_adamw_(values, gradients, first, second, largest, steps, rate, adam.betas(0),
                      adam.betas(1), adam.weight_decay(), adam.eps(), adam.amsgrad(),
                      /*maximize=*/false);
  }
}

}  // namespace regatta
