#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "regatta/v1/job.pb.h"

namespace regatta {

// The names of the state tensors that the optimiser keeps for each parameter, as in PyTorch.
std::vector<std::string> OuterStateNames(const v1::OuterOptimizer& settings);

// What that state of one parameter is called in a checkpoint.
inline std::string OuterTensorName(const std::string& state, const std::string& parameter) {
  return "outer/" + state + "/" + parameter;
}

// One step of torch.optim's SGD, Adam or AdamW on part of a parameter, with the pseudo-gradient
// `global - weights`. On entry `weights` is the combined update; on return, the new global model.
// `state` follows OuterStateNames and starts as zeros. `step` counts from 1.
void OuterStep(const v1::OuterOptimizer& settings, uint64_t step, std::span<const double> global,
               std::span<double> weights, std::span<const std::span<double>> state);

}  // namespace regatta
