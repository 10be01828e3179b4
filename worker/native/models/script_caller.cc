#include "worker/native/models/script_caller.h"

#include <torch/csrc/jit/python/update_graph_executor_opt.h>

#include "worker/native/models/script_parts.h"

namespace regatta {

ScriptCaller::ScriptCaller(const torch::jit::Module& module, const ModelContext& context)
    : own_loss_(context.spec.loss() == "model"), targets_(context.data.targets()) {
  for (const torch::jit::Module& part : module.modules()) parts_.push_back(part);
  habits_.training = TrainingModesOf(module);
  habits_.training_alone = habits_.training;
  const auto& declared = context.spec.model().torchscript().input_shape();
  const auto& shape = declared.empty() ? context.data.shape() : declared;
  shape_.insert(shape_.end(), shape.begin(), shape.end());
}

void ScriptCaller::SetModes(const std::vector<bool>& modes) {
  if (modes == modes_) return;
  modes_ = modes;
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (parts_[i].hasattr("training")) parts_[i].setattr("training", modes[i]);
  }
}

ScriptCaller::Result ScriptCaller::operator()(const at::Tensor& inputs, bool training,
                                              at::Tensor labels) {
  const int64_t samples = inputs.size(0);
  const std::vector<bool>& in_training = samples == 1 ? habits_.training_alone : habits_.training;
  SetModes(training ? in_training : std::vector<bool>(parts_.size()));
  std::vector<c10::IValue> arguments = {inputs.view(shape_).to(habits_.input_type)};
  if (own_loss_ && !labels.defined())
    labels = targets_ > 0 ? inputs.new_zeros({samples, targets_})
                          : inputs.new_zeros({samples}, at::kLong);
  if (own_loss_) arguments.emplace_back(targets_ > 0 ? labels.to(habits_.label_type) : labels);
  // The graph optimiser is off, or the first few calls would run another program than the rest, and
  // round differently.
  const torch::jit::GraphOptimizerEnabledGuard as_written(false);
  const c10::IValue given = module().get_method("forward")(std::move(arguments));
  const std::vector<c10::IValue> values =
      given.isTuple() ? given.toTupleRef().elements().vec() : std::vector{given};
  const auto tensor = [&](size_t i) {
    return i < values.size() && values[i].isTensor() ? values[i].toTensor() : at::Tensor();
  };
  Result result = own_loss_ ? Result{tensor(0), tensor(1)} : Result{{}, tensor(0)};
  // A last squeeze() takes away the dimension of a single output, or of a single sample.
  if (result.outputs.defined() && result.outputs.dim() < 2)
    result.outputs = result.outputs.reshape({samples == 1 ? 1 : result.outputs.numel(), -1});
  return result;
}

}  // namespace regatta
