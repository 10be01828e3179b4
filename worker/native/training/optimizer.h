#pragma once

#include <span>
#include <vector>

#include "regatta/v1/job.pb.h"
#include "worker/native/models/model.h"

namespace regatta {

// torch.optim's SGD, Adam and AdamW, on ATen's fused kernels.
class Optimizer {
 public:
  // Neighbouring values of one of the optimiser's parameters, as they lie in memory.
  struct Piece {
    size_t tensor = 0;
    int64_t begin = 0;
    int64_t size = 0;
    // How many of the steps so far have left these values out.
    int64_t skipped = 0;
  };

  // The optimiser steps the parameters among `model`. `counter` names its count of steps in the
  // state.
  Optimizer(const v1::Optimizer& settings, const State& model, std::string counter = "inner/steps");

  // The names of the optimiser's "memories", the tensors that it keeps for each parameter, such as
  // "exp_avg". Its state is the count of steps, and then each memory for every parameter in turn.
  static std::vector<std::string> MemoryNames(const v1::Optimizer& settings);
  static std::string StateName(const std::string& memory, const std::string& parameter);

  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  int64_t steps() const { return *steps_.data_ptr<int64_t>(); }
  // The norm of all the parameters' gradients together. It stays on the device.
  at::Tensor GradientNorm() const;
  void ScaleGradients(const at::Tensor& factor) const;
  // As torch.nn.utils.clip_grad_norm_ does, if the settings ask for it. `norm` is that of the whole
  // model's gradient; without it, these parameters are the whole model.
  void ClipGradients(const at::Tensor& norm = {}) const;
  // Applies the parameters' gradients, at the learning rate `rate`.
  void Step(double rate);
  // Steps only these pieces. All other values stay as they are, and so do their memories.
  void Step(double rate, std::span<const Piece> pieces);
  // Goes back to the state before the first step.
  void Reset();
  // The optimiser's whole state. Writing to these tensors restores it.
  const State& state() const { return state_; }

 private:
  // What one call of a kernel steps.
  struct Operands {
    std::vector<at::Tensor> values;
    std::vector<at::Tensor> gradients;
    std::vector<at::Tensor> first;
    std::vector<at::Tensor> second;
    std::vector<at::Tensor> largest;
  };

  // `step` counts from 1.
  void RunKernel(const Operands& operands, int64_t step, double rate);
  std::vector<at::Tensor> AddState(const std::string& name, const State& model);
  std::vector<at::Tensor> Gradients() const;

  v1::Optimizer settings_;
  std::vector<at::Tensor> parameters_;
  State state_;
  // On the CPU, so that reading it does not wait for the device.
  at::Tensor steps_;
  at::Tensor device_steps_;
  // SGD's momentum, or Adam's moments and the second one's maximum. Unused ones are empty.
  std::vector<at::Tensor> first_;
  std::vector<at::Tensor> second_;
  std::vector<at::Tensor> largest_;
};

}  // namespace regatta
