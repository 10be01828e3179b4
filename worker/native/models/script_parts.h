// What a TorchScript file says about its parts, without being run. The parts are the module and
// all its submodules, in the order of Module::modules.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

namespace regatta {

// Whether each part is in training mode during a step. As after PyTorch's `train()` all are, except
// the frozen ones that were saved in eval mode. That mode says nothing if the whole module has it.
std::vector<bool> TrainingModesOf(const torch::jit::Module& root);

// An operator that the module's code runs in training mode whatever its mode, as a trace does.
std::optional<std::string> FindFixedTraining(const torch::jit::Module& root);

// The names of the attributes that the code gives new values, as in `self.mean = ...`.
std::set<std::string> AssignedAttributesOf(const torch::jit::Module& root);

}  // namespace regatta
