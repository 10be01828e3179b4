#pragma once

#include <torch/csrc/jit/api/module.h>

#include <vector>

#include "worker/native/models/model.h"

namespace regatta {

// How a TorchScript module is called, and what it gives.
class ScriptCaller {
 public:
  // What a module does not say of itself, so that TryScript has to find it out.
  struct Habits {
    at::ScalarType input_type = at::kFloat;
    // The type of labels that are lists of numbers.
    at::ScalarType label_type = at::kFloat;
    // Which of the module's parts are in training mode during a step, and during a step on a single
    // sample.
    std::vector<bool> training = {};
    std::vector<bool> training_alone = {};
    // Whether the module's own loss is a mean whose divisors DivisorsOf can tell.
    bool divisible = false;
  };

  struct Result {
    // The mean loss, if the module computes its own.
    at::Tensor loss;
    // Undefined if the module gives only its loss.
    at::Tensor outputs;
  };

  ScriptCaller(const torch::jit::Module& module, const ModelContext& context);

  // Without `labels`, a module that wants them gets zeros.
  Result operator()(const at::Tensor& inputs, bool training, at::Tensor labels = {});

  const torch::jit::Module& module() const { return parts_[0]; }
  const std::vector<torch::jit::Module>& parts() const { return parts_; }
  Habits& habits() { return habits_; }
  bool own_loss() const { return own_loss_; }
  at::IntArrayRef sample_shape() const { return at::IntArrayRef(shape_).slice(1); }

 private:
  void SetModes(const std::vector<bool>& modes);

  std::vector<torch::jit::Module> parts_;
  Habits habits_;
  // The parts' present training modes. Empty before the first call.
  std::vector<bool> modes_;
  bool own_loss_;
  int64_t targets_;
  std::vector<int64_t> shape_ = {-1};
};

}  // namespace regatta
