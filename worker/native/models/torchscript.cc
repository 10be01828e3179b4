#include "worker/native/models/torchscript.h"

#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>
#include <caffe2/serialize/in_memory_adapter.h>
#include <torch/csrc/jit/serialization/import.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "worker/native/models/autocast.h"
#include "worker/native/models/loss.h"
#include "worker/native/models/script_parts.h"
#include "worker/native/models/script_trial.h"

namespace regatta {
namespace {

using torch::jit::Module;

// A tensor of a module, under all the names that it has.
struct Member {
  at::Tensor value;
  bool parameter = false;
  std::vector<std::string> names = {};
  std::vector<std::pair<Module, std::string>> slots = {};
};

// A buffer that holds infinity, as a mask does, is a constant: no mean of such values is defined.
v1::TensorRole RoleOfMember(const Member& member) {
  if (member.parameter)
    return member.value.requires_grad() ? v1::TENSOR_ROLE_PARAMETER : v1::TENSOR_ROLE_FROZEN;
  return member.value.isfinite().all().item<bool>() ? v1::TENSOR_ROLE_BUFFER
                                                    : v1::TENSOR_ROLE_FROZEN;
}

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

// A module may hold a parameter in other attributes too: nn.LSTM and nn.GRU compute with a list of
// their weights. `owns` has the model's tensor for each of the members.
void RedirectAttributes(const Module& root, const std::vector<Member>& members,
                        const std::vector<at::Tensor>& owns) {
  std::multimap<const void*, size_t> by_start;
  for (size_t i = 0; i < members.size(); ++i) by_start.emplace(members[i].value.data_ptr(), i);
  const auto redirected = [&](const c10::IValue& value) -> c10::IValue {
    if (!value.isTensor() || !value.toTensor().has_storage()) return value;
    const auto [first, last] = by_start.equal_range(value.toTensor().data_ptr());
    for (auto entry = first; entry != last; ++entry) {
      if (members[entry->second].value.is_set_to(value.toTensor())) return owns[entry->second];
    }
    return value;
  };
  for (Module module : root.modules()) {
    for (const auto& [name, value] : module.named_attributes(/*recurse=*/false)) {
      if (value.isTensor()) module.setattr(name, redirected(value));
      if (!value.isList()) continue;
      const c10::List<c10::IValue> list = value.toList();
      for (size_t i = 0; i < list.size(); ++i) list.set(i, redirected(list.get(i)));
    }
  }
}

// A user's module, as one stage with one block.
class Scripted final : public Model {
 public:
  Scripted(ScriptCaller call, std::vector<Member> members, const ModelContext& context)
      : Model(context), call_(std::move(call)) {
    std::ranges::stable_partition(members, [](const Member& member) {
      return RoleOfMember(member) != v1::TENSOR_ROLE_FROZEN;
    });
    std::vector<at::Tensor> owns;
    const std::set<std::string> assigned = AssignedAttributesOf(call_.module());
    for (const Member& member : members) {
      const std::vector<std::string> aliases(member.names.begin() + 1, member.names.end());
      const at::Tensor start = member.value.detach().contiguous();
      const v1::TensorRole role = RoleOfMember(member);
      const at::Tensor own = role == v1::TENSOR_ROLE_PARAMETER
                                 ? AddTrained(member.names[0], start, aliases)
                                 : AddBuffer(member.names[0], start, role, aliases);
      owns.push_back(own);
      if (role == v1::TENSOR_ROLE_BUFFER)
        buffers_.push_back({own, member.slots, assigned.contains(member.slots[0].second)});
    }
    RedirectAttributes(call_.module(), members, owns);
    // Tensors that are neither parameters nor buffers move to the device too.
    if (!context.device.is_cpu()) MoveAttributes(context.device);
    AddStage({{EndBlock()}, [this](const at::Tensor& inputs, Mode mode) {
                mode_ = mode;
                return call_.own_loss() ? inputs : Call(inputs).outputs;
              }});
  }

  const LossDivisors* divisors() const { return call_.habits().divisible ? &divisors_ : nullptr; }

  at::Tensor Logits(const at::Tensor& output) const override {
    return call_.own_loss() ? Call(output).outputs : output;
  }

  // A module with a loss of its own needs the labels, so it runs only here.
  Objective Score(const at::Tensor& output, const at::Tensor& labels, std::optional<double> weight,
                  at::ScalarType compute_type) const override {
    // A module need not use every parameter, and each needs a gradient: see ParameterUse.
    for (const at::Tensor& parameter : parameters()) {
      if (weight && !parameter.grad().defined())
        parameter.mutable_grad() = at::zeros_like(parameter);
    }
    if (!call_.own_loss()) return Model::Score(output, labels, weight, compute_type);
    const Autocast autocast(output.device().type(), compute_type);
    const c10::AutoGradMode with_graph(weight.has_value() || divisors() != nullptr);
    const auto [mean, outputs] = Call(output, labels);
    if (divisors() != nullptr) divisors_ = DivisorsOf(mean);
    const at::Tensor root = mean.to(at::kFloat).sum().mul(labels.size(0));
    // Where every target is ignored, the mean is 0 / 0.
    const bool no_targets = !divisors_.empty() && std::ranges::max(divisors_) == 0;
    const at::Tensor loss = no_targets ? at::zeros_like(root) : root.detach();
    if (weight) {
      return {.loss_sum = loss,
              .root = *weight == 0 ? at::zeros_like(root).requires_grad_() : root,
              .root_gradient = root.new_full({}, *weight)};
    }
    const bool scored =
        outputs.defined() && outputs.dim() == 2 && outputs.size(0) == labels.size(0);
    if (!scored) return {.loss_sum = loss};
    return {
        .loss_sum = loss, .correct = CountCorrect(outputs, labels), .outputs = outputs.detach()};
  }

 private:
  struct Buffer {
    at::Tensor own;
    std::vector<std::pair<Module, std::string>> slots;
    // Whether the module's code may assign another tensor in its place.
    bool assigned = false;
  };

  void MoveAttributes(at::Device device) {
    for (Module module : call_.parts()) {
      for (const auto& [name, value] : module.named_attributes(/*recurse=*/false)) {
        if (value.isTensor() && !value.toTensor().requires_grad())
          module.setattr(name, value.toTensor().to(device));
      }
    }
  }

  // The module gets a copy of each buffer that it must not change. It also gets a copy of each
  // buffer that it may replace, since its graph may still need the old value.
  ScriptCaller::Result Call(const at::Tensor& inputs, const at::Tensor& labels = {}) const {
    const bool changes = mode_ == Mode::kTrain;
    for (Buffer& buffer : buffers_) {
      const at::Tensor given = changes && !buffer.assigned ? buffer.own : buffer.own.clone();
      for (auto& [module, name] : buffer.slots) module.setattr(name, given);
    }
    ScriptCaller::Result result = call_(inputs, mode_ != Mode::kEvaluate, labels);
    for (Buffer& buffer : buffers_) {
      if (!buffer.assigned) continue;
      const c10::IValue left = buffer.slots[0].first.attr(buffer.slots[0].second);
      // A buffer that changes its shape is a cache, and from now on is left to the module.
      if (!left.isTensor() || !left.toTensor().is_same_size(buffer.own)) {
        buffer = {buffer.own, {}};
      } else if (changes) {
        buffer.own.copy_(left.toTensor().detach());
      }
    }
    return result;
  }

  mutable ScriptCaller call_;
  mutable std::vector<Buffer> buffers_;
  Mode mode_ = Mode::kEvaluate;
  mutable LossDivisors divisors_;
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
  ScriptCaller call(module, context);
  RETURN_IF_ERROR(TryScript(call, context));
  return std::make_unique<Scripted>(std::move(call), std::move(members), context);
}

}  // namespace

const LossDivisors* LatestDivisorsOf(const Model& model) {
  const auto* scripted = dynamic_cast<const Scripted*>(&model);
  return scripted == nullptr ? nullptr : scripted->divisors();
}

absl::StatusOr<std::unique_ptr<Model>> MakeTorchScript(const ModelContext& context) {
  absl::StatusOr<std::unique_ptr<Model>> model = Load(context);
  if (!model.ok()) return Prefixed("model.torchscript", model.status());
  return model;
}

}  // namespace regatta
