#include "worker/native/models/script_parts.h"

#include <torch/csrc/jit/ir/constants.h>

#include <functional>

namespace regatta {
namespace {

// `on_purpose`: the part's parent was saved in training mode, so eval mode was chosen for this one.
bool StaysInEval(const torch::jit::Module& part, bool on_purpose) {
  if (part.is_training()) return false;
  // A normalisation layer may keep its statistics, and still train its scale and shift.
  if (on_purpose && part.hasattr("running_mean")) return true;
  for (const at::Tensor& parameter : part.parameters()) {
    if (parameter.requires_grad()) return false;
  }
  // Dropout has no parameters, and follows the part that it is in.
  return on_purpose || part.parameters().size() > 0;
}

void AddTrainingModes(const torch::jit::Module& part, bool on_purpose, std::vector<bool>& modes) {
  if (StaysInEval(part, on_purpose)) {
    for (const torch::jit::Module& inner : part.modules()) modes.push_back(inner.is_training());
    return;
  }
  modes.push_back(true);
  for (const torch::jit::Module& child : part.children())
    AddTrainingModes(child, part.is_training(), modes);
}

// Visits the nodes of the parts' own methods. The functions that those methods call, such as
// torch.nn.functional's, are left out, since a trace has none.
void EachScriptNode(const torch::jit::Module& root,
                    const std::function<void(torch::jit::Node&)>& visit) {
  std::vector<torch::jit::Block*> open;
  for (const torch::jit::Module& part : root.modules()) {
    for (const torch::jit::Method& method : part.get_methods())
      open.push_back(method.graph()->block());
  }
  while (!open.empty()) {
    torch::jit::Block* block = open.back();
    open.pop_back();
    for (torch::jit::Node* node : block->nodes()) {
      visit(*node);
      open.insert(open.end(), node->blocks().begin(), node->blocks().end());
    }
  }
}

bool IsFixedInTraining(const torch::jit::Node& node) {
  const c10::FunctionSchema* schema = node.kind().is_aten() ? node.maybeSchema() : nullptr;
  if (schema == nullptr) return false;
  const auto has = [&](const char* name) {
    return schema->argumentIndexWithName(name).has_value();
  };
  // None unless the operator has that argument, and it is a constant.
  const auto constant = [&](const char* name) {
    return has(name) ? torch::jit::toIValue(node.namedInput(name)).value_or(c10::IValue())
                     : c10::IValue();
  };
  const auto is_true = [&](const char* name) {
    return constant(name).isBool() && constant(name).toBool();
  };
  const auto is_positive = [&](const char* name) {
    return constant(name).isDouble() && constant(name).toDouble() > 0;
  };
  // Attention has a rate of dropout, and no mode.
  if (is_positive("dropout_p")) return true;
  if (!is_true("train") && !is_true("training") && !is_true("use_input_stats")) return false;
  // Without running statistics or dropout, the two modes are the same.
  if (has("running_mean")) return !node.namedInput("running_mean")->mustBeNone();
  return is_positive("p") || is_positive("dropout") || (!has("p") && !has("dropout"));
}

}  // namespace

std::vector<bool> TrainingModesOf(const torch::jit::Module& root) {
  bool any_training = false;
  for (const torch::jit::Module& part : root.modules()) any_training |= part.is_training();
  std::vector<bool> modes;
  AddTrainingModes(root, /*on_purpose=*/false, modes);
  if (!any_training) modes.assign(modes.size(), true);
  return modes;
}

std::optional<std::string> FindFixedTraining(const torch::jit::Module& root) {
  std::optional<std::string> found;
  EachScriptNode(root, [&](const torch::jit::Node& node) {
    if (IsFixedInTraining(node)) found = node.kind().toUnqualString();
  });
  return found;
}

std::set<std::string> AssignedAttributesOf(const torch::jit::Module& root) {
  std::set<std::string> names;
  EachScriptNode(root, [&](const torch::jit::Node& node) {
    if (node.kind() == c10::prim::SetAttr) names.insert(node.s(c10::attr::name));
  });
  return names;
}

}  // namespace regatta
