#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>
#include <caffe2/serialize/in_memory_adapter.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/serialization/import.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/encoding.h"
#include "worker/models/autocast.h"
#include "worker/models/loss.h"
#include "worker/models/model.h"

namespace regatta {
namespace {

using torch::jit::Module;

constexpr int64_t kTrialSamples = 2;

std::string ShapeText(at::IntArrayRef shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

// The interpreter puts a traceback first.
std::string LastLine(std::string_view text) {
  text = absl::StripTrailingAsciiWhitespace(text);
  return Printable(text.substr(text.rfind('\n') + 1), 400);
}

// A tensor of a module, under all the names that it has.
struct Member {
  at::Tensor value;
  bool parameter = false;
  std::vector<std::string> names = {};
  std::vector<std::pair<Module, std::string>> slots = {};
};

std::vector<Member> MembersOf(const Module& root) {
  std::vector<Member> members;
  std::multimap<const void*, size_t> by_start;
  for (const auto& [scope, module] : root.named_modules()) {
    const c10::ClassTypePtr type = module.type();
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      const std::string& name = type->getAttributeName(slot);
      const c10::IValue value = module.attr(name);
      if (!value.isTensor() || !(type->is_parameter(slot) || type->is_buffer(slot))) continue;
      const at::Tensor& tensor = value.toTensor();
      const auto [first, last] = by_start.equal_range(tensor.data_ptr());
      auto tied = std::find_if(first, last, [&](const auto& entry) {
        return members[entry.second].value.is_set_to(tensor);
      });
      if (tied == last) {
        tied = by_start.emplace(tensor.data_ptr(), members.size());
        members.push_back({tensor, type->is_parameter(slot)});
      }
      members[tied->second].names.push_back(scope.empty() ? name : absl::StrCat(scope, ".", name));
      members[tied->second].slots.emplace_back(module, name);
    }
  }
  return members;
}

// How a module is called, and what it gives.
class Caller {
 public:
  Caller(Module module, const ModelContext& context)
      : module_(std::move(module)),
        own_loss_(context.spec.loss() == "model"),
        targets_(context.data.targets()) {
    const auto& declared = context.spec.model().torchscript().input_shape();
    const auto& shape = declared.empty() ? context.data.shape() : declared;
    shape_.insert(shape_.end(), shape.begin(), shape.end());
  }

  struct Result {
    // The mean, if the module gives its own.
    at::Tensor loss;
    // Undefined if it gives only that.
    at::Tensor outputs;
  };

  // Without `labels`, a module that wants them gets zeros.
  Result operator()(const at::Tensor& inputs, at::Tensor labels = {}) const {
    std::vector<c10::IValue> arguments = {inputs.view(shape_)};
    if (own_loss_ && !labels.defined())
      labels = targets_ > 0 ? inputs.new_zeros({inputs.size(0), targets_})
                            : inputs.new_zeros({inputs.size(0)}, at::kLong);
    if (own_loss_) arguments.emplace_back(labels);
    // Otherwise the first few calls would run another program than the rest, and round differently.
    const torch::jit::GraphOptimizerEnabledGuard as_written(false);
    const c10::IValue given = module_.get_method("forward")(std::move(arguments));
    const std::vector<c10::IValue> parts =
        given.isTuple() ? given.toTupleRef().elements().vec() : std::vector{given};
    const auto tensor = [&](size_t i) {
      return i < parts.size() && parts[i].isTensor() ? parts[i].toTensor() : at::Tensor();
    };
    Result result = own_loss_ ? Result{tensor(0), tensor(1)} : Result{{}, tensor(0)};
    if (result.outputs.defined() && result.outputs.dim() == 1)
      result.outputs = result.outputs.unsqueeze(1);
    return result;
  }

  Module& module() { return module_; }
  bool own_loss() const { return own_loss_; }
  at::IntArrayRef sample_shape() const { return at::IntArrayRef(shape_).slice(1); }

 private:
  Module module_;
  bool own_loss_;
  int64_t targets_;
  std::vector<int64_t> shape_ = {-1};
};

absl::Status CheckSignature(Caller& call, const ModelContext& context) {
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

// A module does not say what it takes, so it is tried before anything is trained.
absl::Status Try(Caller& call, const std::vector<Member>& members, const ModelContext& context) {
  RETURN_IF_ERROR(CheckSignature(call, context));
  const c10::NoGradGuard no_grad;
  Caller trial(call.module().deepcopy(), context);
  trial.module().eval();
  Caller::Result result;
  try {
    result = trial(at::zeros({kTrialSamples, c10::multiply_integers(call.sample_shape())}));
  } catch (const std::exception& error) {
    const auto first = std::ranges::find_if(
        members, [](const Member& member) { return member.parameter && member.value.dim() > 1; });
    const std::string hint =
        first == members.end()
            ? ""
            : absl::StrCat(" Its first weight, ", first->names[0], ", has the shape ",
                           ShapeText(first->value.sizes()), ".");
    return absl::FailedPreconditionError(
        absl::StrCat("it fails on samples of the data's shape ", ShapeText(call.sample_shape()),
                     ".", hint, " With two samples: ", LastLine(error.what())));
  }
  if (call.own_loss()) {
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

// A user's module, as one stage with one block.
class Scripted final : public Model {
 public:
  Scripted(Caller call, std::vector<Member> members, const ModelContext& context)
      : Model(context), call_(std::move(call)) {
    std::ranges::stable_partition(members, [](const Member& member) {
      return !member.parameter || member.value.requires_grad();
    });
    // Tensors that are neither parameters nor buffers follow too.
    if (!context.device.is_cpu()) MoveAttributes(context.device);
    for (Member& member : members) {
      const std::vector<std::string> aliases(member.names.begin() + 1, member.names.end());
      const at::Tensor start = member.value.detach().contiguous();
      const auto role = member.parameter ? v1::TENSOR_ROLE_FROZEN : v1::TENSOR_ROLE_BUFFER;
      const at::Tensor own = member.parameter && member.value.requires_grad()
                                 ? AddTrained(member.names[0], start, aliases)
                                 : AddBuffer(member.names[0], start, role, aliases);
      for (auto& [module, name] : member.slots) module.setattr(name, own);
      if (!member.parameter) buffers_.push_back(own);
    }
    AddStage({{EndBlock()}, [this](const at::Tensor& inputs, Mode mode) {
                mode_ = mode;
                return call_.own_loss() ? inputs : Call(inputs).outputs;
              }});
  }

  at::Tensor Logits(const at::Tensor& output) const override {
    return call_.own_loss() ? Call(output).outputs : output;
  }

  // A module with a loss of its own needs the labels, so it runs only here.
  Objective Score(const at::Tensor& output, const at::Tensor& labels, std::optional<double> weight,
                  at::ScalarType compute_type) const override {
    // A module need not use every parameter, and each needs a gradient.
    for (const at::Tensor& parameter : parameters()) {
      if (weight && !parameter.grad().defined())
        parameter.mutable_grad() = at::zeros_like(parameter);
    }
    if (!call_.own_loss()) return Model::Score(output, labels, weight, compute_type);
    const Autocast autocast(output.device().type(), compute_type);
    const auto [mean, outputs] = Call(output, labels);
    const at::Tensor loss = mean.to(at::kFloat).sum().mul(labels.size(0));
    if (weight)
      return {.loss_sum = loss.detach(), .root = loss, .root_gradient = loss.new_full({}, *weight)};
    const bool scored =
        outputs.defined() && outputs.dim() == 2 && outputs.size(0) == labels.size(0);
    return {.loss_sum = loss, .correct = scored ? CountCorrect(outputs, labels) : at::Tensor()};
  }

 private:
  void MoveAttributes(at::Device device) {
    for (Module module : call_.module().modules()) {
      for (const auto& [name, value] : module.named_attributes(/*recurse=*/false)) {
        if (value.isTensor() && !value.toTensor().requires_grad())
          module.setattr(name, value.toTensor().to(device));
      }
    }
  }

  Caller::Result Call(const at::Tensor& inputs, const at::Tensor& labels = {}) const {
    if (std::exchange(training_, mode_ != Mode::kEvaluate) != (mode_ != Mode::kEvaluate))
      call_.module().train(mode_ != Mode::kEvaluate);
    std::vector<at::Tensor> before;
    for (const at::Tensor& buffer : mode_ == Mode::kTrain ? std::vector<at::Tensor>() : buffers_)
      before.push_back(buffer.clone());
    Caller::Result result = call_(inputs, labels);
    // Writing through variable_data does not count as a change to what the graph has saved.
    for (size_t i = 0; i < before.size(); ++i) buffers_[i].variable_data().copy_(before[i]);
    return result;
  }

  mutable Caller call_;
  std::vector<at::Tensor> buffers_;
  Mode mode_ = Mode::kEvaluate;
  mutable std::optional<bool> training_;
};

absl::StatusOr<std::unique_ptr<Model>> Load(const ModelContext& context) {
  Module module;
  try {
    const std::string_view bytes = context.files.module;
    module = torch::jit::load(
        std::make_shared<caffe2::serialize::MemoryReadAdapter>(bytes.data(), bytes.size()),
        at::Device(at::kCPU), /*load_debug_files=*/false);
  } catch (const std::exception& error) {
    const std::string_view text = absl::StripLeadingAsciiWhitespace(error.what());
    return absl::FailedPreconditionError(
        "it cannot be loaded. It may be damaged, or use an operator that LibTorch lacks: " +
        Printable(text.substr(0, text.find('\n')), 300));
  }
  std::vector<Member> members = MembersOf(module);
  bool trained = false;
  for (const Member& member : members) {
    if (!member.parameter || !member.value.requires_grad()) continue;
    trained = true;
    if (member.value.scalar_type() != at::kFloat) {
      return absl::FailedPreconditionError(
          "its parameter " + Quoted(member.names[0]) +
          R"( is not float32. Save module.float(), and set "precision" to train in less.)");
    }
  }
  if (!trained)
    return absl::FailedPreconditionError("it has no parameter that requires a gradient.");
  Caller call(std::move(module), context);
  RETURN_IF_ERROR(Try(call, members, context));
  return std::make_unique<Scripted>(std::move(call), std::move(members), context);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> MakeTorchScript(const ModelContext& context) {
  absl::StatusOr<std::unique_ptr<Model>> model = Load(context);
  if (!model.ok()) return Prefixed("model.torchscript", model.status());
  return model;
}

}  // namespace regatta
