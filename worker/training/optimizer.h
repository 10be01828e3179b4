#pragma once

#include <vector>

#include "regatta/v1/job.pb.h"
#include "worker/models/model.h"

namespace regatta {

// torch.optim's SGD, Adam and AdamW, on ATen's fused kernels.
class Optimizer {
 public:
  // It steps the parameters among `model`.
  Optimizer(const v1::Optimizer& settings, const State& model);

  // Applies the parameters' gradients.
  void Step();
  // Back to before the first step.
  void Reset();
  // All that it remembers. Writing to these tensors restores it.
  const State& state() const { return state_; }

 private:
  std::vector<at::Tensor> AddState(const std::string& name, const State& model);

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
