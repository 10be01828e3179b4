#pragma once

#include <vector>

#include "worker/native/training/optimizer.h"

namespace regatta {

// For a model that may leave parameters out of a step. PyTorch gives such a parameter no gradient,
// so its optimisers neither move it nor count that step for it. Here it has a gradient of zeros,
// which can be summed like any other, and this class keeps it from the optimiser.
class ParameterUse {
 public:
  // Without `counts`, this object has no state, and every parameter goes by the optimiser's count
  // of steps.
  ParameterUse(const std::vector<at::Tensor>& parameters, bool counts);
  ParameterUse(const ParameterUse&) = delete;
  ParameterUse& operator=(const ParameterUse&) = delete;

  void BeginStep();
  // On the host: 1 for each parameter that a backward pass has reached since BeginStep, and
  // otherwise 0. Ranks that step together take the maximum. Each step has a new tensor.
  const at::Tensor& used() const { return used_; }
  // Where the optimiser holds each parameter, if not as a tensor of its own.
  void Place(std::vector<Optimizer::Piece> places) { places_ = std::move(places); }
  // Steps the parameters that were used.
  void Step(Optimizer& optimizer, double rate);

  State state() const;
  void Reset() { skipped_.zero_(); }

 private:
  bool counts_;
  at::Tensor used_;
  // For each parameter: how many steps left it out.
  at::Tensor skipped_;
  std::vector<Optimizer::Piece> places_;
};

}  // namespace regatta
