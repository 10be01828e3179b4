// What a TorchScript file says about its parts, without being run. The parts are the module and
// all its submodules, in the order of Module::modules.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

namespace regatta {

// Whether each part is in training mode during a step. As after PyTorch's `train()`, all parts are,
// except frozen ones that were saved in eval mode. If the whole module was saved in eval mode, that
// mode is ignored.
std::vector<bool> TrainingModesOf(const torch::jit::Module& root);

// The name of an operator that the module's code always runs in training mode, as happens in a
// trace.
std::optional<std::string> FindFixedTraining(const torch::jit::Module& root);

// The names of the attributes that the code gives new values, as in `self.mean = ...`.
std::set<std::string> AssignedAttributesOf(const torch::jit::Module& root);

}  // namespace regatta
