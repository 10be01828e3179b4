#include "worker/native/models/script_trial.h"

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "worker/native/models/loss_divisors.h"
#include "worker/native/models/script_parts.h"

namespace regatta {
namespace {

constexpr int64_t kTrialSamples = 2;

std::string ShapeText(at::IntArrayRef shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

// The interpreter puts a traceback first.
std::string LastLine(std::string_view text) {
  text = absl::StripTrailingAsciiWhitespace(text);
  return Printable(text.substr(text.rfind('\n') + 1), 400);
}

absl::Status CheckSignature(const ScriptCaller& call, const ModelContext& context) {
  const std::vector<int64_t> given(context.data.shape().begin(), context.data.shape().end());
  if (c10::multiply_integers(given) != c10::multiply_integers(call.sample_shape())) {
    return absl::FailedPreconditionError(
        absl::StrCat("its input_shape is ", ShapeText(call.sample_shape()),
                     ", but the data's samples have the shape ", ShapeText(given), "."));
  }
  const auto method = call.module().find_method("forward");
  if (!method) return absl::FailedPreconditionError("it has no forward method.");
  const auto& arguments = method->function().getSchema().arguments();
  const auto needed = std::ranges::count_if(
      arguments, [](const c10::Argument& argument) { return !argument.default_value(); });
  const int passed = call.own_loss() ? 3 : 2;
  if (needed <= passed && std::ssize(arguments) >= passed) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "its forward takes ", Counted(needed - 1, "argument"),
      R"(. It must take the inputs, or with "loss": "model" the inputs and the labels.)"));
}

torch::jit::Module TrialCopyOf(const torch::jit::Module& module) {
  const c10::NoGradGuard no_grad;
  const torch::jit::Module copy = module.deepcopy();
  auto original = module.parameters().begin();
  for (const at::Tensor& parameter : copy.parameters())
    parameter.requires_grad_((*original++).requires_grad());
  return copy;
}

// Runs the module on samples of zeros. An error has the module's own message.
absl::StatusOr<ScriptCaller::Result> RunOnZeros(ScriptCaller& trial, int64_t samples,
                                                bool training) {
  try {
    return trial(at::zeros({samples, c10::multiply_integers(trial.sample_shape())}), training);
  } catch (const std::exception& error) {
    return absl::FailedPreconditionError(LastLine(error.what()));
  }
}

// Some losses, such as mse_loss, object to integer labels only in the backward pass.
absl::Status TryBackward(const at::Tensor& loss) {
  try {
    if (loss.defined() && loss.requires_grad()) loss.sum().backward();
    return absl::OkStatus();
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    return absl::FailedPreconditionError(LastLine(text.substr(0, text.find('\n'))));
  }
}

bool HasWholeInputs(const ModelContext& context) {
  const v1::DataSummary& data = context.data;
  return (data.input_type() == "integers" || data.input_type() == "bytes") &&
         data.divide_by() == 1 && !context.spec.data().has_normalize();
}

absl::Status Misfit(const ScriptCaller& trial, const std::vector<std::string>& errors) {
  std::string hint;
  for (const auto& [name, value] : trial.module().named_parameters()) {
    if (!hint.empty() || value.dim() < 2) continue;
    hint = absl::StrCat(" Its first weight, ", name, ", has the shape ", ShapeText(value.sizes()),
                        ".");
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "it fails on samples of the data's shape ", ShapeText(trial.sample_shape()), ".", hint,
      " With two samples: ", errors.front(),
      errors.front() == errors.back() ? "" : " With floats for integers: " + errors.back()));
}

// Whole numbers go to the module as int64 if it takes them so, and otherwise as floats.
absl::StatusOr<ScriptCaller::Result> ChooseTypes(ScriptCaller& trial, const ModelContext& context) {
  const auto types = [](bool whole) {
    return whole ? std::vector{at::kLong, at::kFloat} : std::vector{at::kFloat};
  };
  const bool whole_labels =
      trial.own_loss() && context.data.targets() > 0 && context.data.whole_targets();
  std::vector<std::string> errors;
  for (const at::ScalarType labels : types(whole_labels)) {
    for (const at::ScalarType inputs : types(HasWholeInputs(context))) {
      trial.habits().input_type = inputs;
      trial.habits().label_type = labels;
      const c10::AutoGradMode with_graph(labels == at::kLong);
      absl::StatusOr<ScriptCaller::Result> result =
          RunOnZeros(trial, kTrialSamples, /*training=*/false);
      const absl::Status status = result.ok() ? TryBackward(result->loss) : result.status();
      if (status.ok()) return result;
      errors.emplace_back(status.message());
    }
  }
  return Misfit(trial, errors);
}

absl::Status CheckTrialResult(const ScriptCaller::Result& result, const ModelContext& context) {
  if (context.spec.loss() == "model") {
    if (result.loss.defined() && result.loss.numel() == 1) return absl::OkStatus();
    return absl::FailedPreconditionError(
        R"(with "loss": "model" it must give the batch's mean loss, alone or as (loss, outputs).)");
  }
  const int64_t wanted = OutputsOf(context.spec, context.data);
  const std::vector<int64_t> found =
      result.outputs.defined() ? result.outputs.sizes().vec() : std::vector<int64_t>();
  // The data may lack the last classes.
  const bool spare = context.data.targets() == 0 && found.size() == 2 &&
                     std::cmp_greater_equal(found[1], context.data.classes());
  if (found.size() == 2 && found[0] == kTrialSamples && (found[1] == wanted || spare))
    return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("for two samples it gives the shape ",
                                                    ShapeText(found), ", but the labels call for ",
                                                    ShapeText({kTrialSamples, wanted}), "."));
}

// With twice as many equal samples, a mean over them stays the same, and its divisors double.
bool IsDivisible(ScriptCaller& trial) {
  const c10::AutoGradMode with_graph(true);
  std::vector<at::Tensor> losses;
  std::vector<LossDivisors> divisors;
  for (const int64_t samples : {kTrialSamples, 2 * kTrialSamples}) {
    const auto result = RunOnZeros(trial, samples, /*training=*/false);
    if (!result.ok()) return false;
    losses.push_back(result->loss.detach());
    divisors.push_back(DivisorsOf(result->loss));
  }
  const auto doubles = [](double few, double more) {
    return std::abs(more - 2 * few) <= 1e-4 * more;
  };
  return !divisors[0].empty() && std::ranges::equal(divisors[0], divisors[1], doubles) &&
         losses[0].allclose(losses[1], /*rtol=*/1e-3, /*atol=*/1e-5, /*equal_nan=*/true);
}

// BatchNorm cannot measure one value per channel. Each layer that would have to then uses its
// running statistics, and the others go on measuring.
std::vector<bool> ModesForOneSample(ScriptCaller& trial) {
  std::vector<bool> modes = trial.habits().training;
  if (RunOnZeros(trial, 1, /*training=*/true).ok()) return modes;
  for (size_t i = 0; i < modes.size(); ++i) {
    if (!modes[i] || trial.parts()[i].buffers(/*recurse=*/false).size() == 0) continue;
    trial.habits().training_alone.assign(modes.size(), false);
    trial.habits().training_alone[i] = true;
    modes[i] = RunOnZeros(trial, 1, /*training=*/true).ok();
  }
  return modes;
}

// Checks that training changes no buffer that holds NaN or infinity. `tried` is a copy of `module`
// that has run in training mode.
absl::Status CheckMasksStay(const torch::jit::Module& module, const torch::jit::Module& tried) {
  std::map<std::string, at::Tensor> left;
  for (const auto& [name, value] : tried.named_buffers()) left[name] = value;
  for (const auto& [name, before] : module.named_buffers()) {
    const at::Tensor& after = left[name];
    if (before.isfinite().all().item<bool>() || (after.defined() && before.is_same_size(after) &&
                                                 before.allclose(after, 0, 0, /*equal_nan=*/true)))
      continue;
    return absl::FailedPreconditionError(
        "its buffer " + Quoted(name) +
        " holds NaN or infinity, which only a constant may, and it changes in training. Start it "
        "at a finite number.");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status TryScript(ScriptCaller& call, const ModelContext& context) {
  RETURN_IF_ERROR(CheckSignature(call, context));
  if (const std::optional<std::string> fixed = FindFixedTraining(call.module())) {
    return absl::FailedPreconditionError(absl::StrCat(
        "its ", *fixed,
        " is fixed in training mode, as after torch.jit.trace in that mode, so its evaluations and "
        "predictions would be wrong. Save it with torch.jit.script."));
  }
  const c10::NoGradGuard no_grad;
  ScriptCaller trial(TrialCopyOf(call.module()), context);
  ASSIGN_OR_RETURN(const ScriptCaller::Result result, ChooseTypes(trial, context));
  RETURN_IF_ERROR(CheckTrialResult(result, context));
  trial.habits().divisible = call.own_loss() && IsDivisible(trial);
  if (call.own_loss() && !trial.habits().divisible &&
      context.spec.micro_batch_size() < context.spec.batch_size()) {
    return absl::FailedPreconditionError(
        "its loss is not a plain mean, so micro-batches would change the step. Remove "
        "micro_batch_size and lower batch_size, or end the loss in mean() or in a loss of "
        "torch.nn.functional.");
  }
  trial.habits().training_alone = ModesForOneSample(trial);
  call.habits() = trial.habits();
  return CheckMasksStay(call.module(), trial.module());
}

}  // namespace regatta
