#include "worker/native/models/model.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <limits>
#include <map>

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/class_weights.h"
#include "common/job/plan.h"
#include "worker/native/cpu_kernels/relayout.h"
#include "worker/native/models/loss.h"
#include "worker/native/models/storage.h"
#include "worker/native/pretrained/weights.h"

namespace regatta {

Model::Model(const ModelContext& context)
    : operators_(*context.operators),
      pretrained_(context.files.pretrained),
      frozen_(context.spec.model().has_lora()),
      loss_(context.spec.loss()),
      device_(context.device),
      hollow_(Plan(context.spec).sharded),
      seed_(context.spec.seed()),
      generator_(at::detail::createCPUGenerator(seed_)) {
  std::vector<double> weights = ClassWeightsOf(context.spec, context.data);
  if (!weights.empty()) {
    class_weights_ =
        at::from_blob(weights.data(), {std::ssize(weights)}, at::kDouble).to(device_, at::kFloat);
  }
}

Objective Model::Score(const at::Tensor& output, const at::Tensor& labels,
                       std::optional<double> weight, at::ScalarType /*compute_type*/) const {
  const at::Tensor loss = SummedLoss(loss_, output, labels, weight ? class_weights_ : at::Tensor());
  if (!weight)
    return {.loss_sum = loss, .correct = CountCorrect(output, labels), .outputs = output};
  return {.loss_sum = loss.detach(), .root = loss, .root_gradient = loss.new_full({}, *weight)};
}

at::Tensor Model::Initial(size_t parameter) {
  if (parameter < next_) {
    generator_.set_current_seed(seed_);
    next_ = 0;
  }
  at::Tensor value;
  for (; next_ <= parameter; ++next_) {
    const auto& [kind, scale, order, given, zero_row] = starts_[next_];
    value = at::empty(parameters_[next_].sizes());
    if (kind == Distribution::kConstant) value.fill_(scale);
    if (kind == Distribution::kUniform) value.uniform_(-scale, scale, generator_);
    if (kind == Distribution::kNormal) value.normal_(0, scale, generator_);
    if (kind == Distribution::kGiven && next_ == parameter) value.copy_(given);
    if (zero_row >= 0) value[zero_row].zero_();
  }
  return value;
}

at::Tensor Model::FindPretrained(const std::string& name, at::IntArrayRef shape,
                                 const std::vector<std::string>& aliases) {
  taken_.push_back(name);
  taken_.insert(taken_.end(), aliases.begin(), aliases.end());
  const PretrainedWeights::Tensor* found = pretrained_->Find(name);
  if (found == nullptr && !aliases.empty()) found = pretrained_->Find(aliases[0]);
  if (found != nullptr && std::ranges::equal(found->shape, shape)) {
    return at::from_blob(
        const_cast<float*>(found->values.get()), shape, [mapping = found->values](void*) {},
        at::kFloat);
  }
  misfit_.Update(absl::FailedPreconditionError(absl::StrCat(
      "model.pretrained: its config.json calls for a tensor ", Quoted(name), " of the shape [",
      absl::StrJoin(shape, ", "), "], but its weights have ",
      found == nullptr ? "none" : "one of [" + absl::StrJoin(found->shape, ", ") + "]", ".")));
  return at::zeros({}).expand(shape);
}

absl::Status Model::CheckAllTaken() const {
  if (pretrained_ == nullptr) return absl::OkStatus();
  const std::vector<std::string> unused = pretrained_->Unused(taken_);
  for (const std::string& name : unused) {
    const std::string part = name.substr(0, name.find('.')) + ".";
    const auto in_part = [&](const std::string& own) {
      return own.starts_with(part) || BareName(own).starts_with(part);
    };
    if (std::ranges::none_of(taken_, in_part)) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "model.pretrained: its weights have the tensor ", Quoted(name),
        ", but its config.json describes a model without it. Correct one of the two."));
  }
  // What is left is something like the head for another task, which changes none of this model's
  // outputs.
  if (!unused.empty()) {
    std::cerr << absl::StrCat("model.pretrained: leaving out ", Counted(unused.size(), "tensor"),
                              " outside the language model, such as ", Quoted(unused[0]), ".\n");
  }
  return absl::OkStatus();
}

at::Tensor Model::AddParameter(std::string name, at::IntArrayRef shape, Distribution start,
                               std::vector<std::string> aliases) {
  if (pretrained_ != nullptr) {
    start = {.kind = Distribution::kGiven, .given = FindPretrained(name, shape, aliases)};
    if (frozen_ || !misfit_.ok()) return start.given.to(device_);
  }
  return Register(std::move(name), shape, std::move(start), std::move(aliases));
}

at::Tensor Model::AddTrained(std::string name, const at::Tensor& start,
                             std::vector<std::string> aliases) {
  return Register(std::move(name), start.sizes(),
                  {.kind = Distribution::kGiven, .order = Order::kContiguous, .given = start},
                  std::move(aliases));
}

// Convolutions are fastest with channels last, on CPUs and on tensor cores.
at::Tensor Model::Allocate(at::IntArrayRef shape, Order order) const {
  if (shape.size() == 2 && order == Order::kOutputsLast)
    return at::empty_strided(shape, {1, shape[0]}, device_);
  const bool channels_last = shape.size() == 4 && order == Order::kFastest;
  return at::empty(shape, device_,
                   channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous);
}

at::Tensor Model::Register(std::string name, at::IntArrayRef shape, Distribution start,
                           std::vector<std::string> aliases) {
  at::Tensor value = Allocate(shape, start.order);
  parameters_.push_back(value);
  starts_.push_back(std::move(start));
  if (hollow_) {
    FreeStorage(value);
  } else {
    CopyInto(value, Initial(parameters_.size() - 1));
  }
  value.requires_grad_();
  state_.push_back({std::move(name), value, v1::TENSOR_ROLE_PARAMETER, std::move(aliases)});
  return value;
}

Model::Layer Model::AddLayer(const std::string& name, at::IntArrayRef weight_shape, bool with_bias,
                             Order order) {
  const Distribution start{Distribution::kUniform,
                           1 / std::sqrt(c10::multiply_integers(weight_shape.slice(1))), order};
  Layer layer;
  layer.weight = AddParameter(name + ".weight", weight_shape, start);
  if (with_bias) layer.bias = AddParameter(name + ".bias", {weight_shape[0]}, start);
  return layer;
}

Model::Layer Model::AddNorm(const std::string& name, int64_t width) {
  return {AddParameter(name + ".weight", {width}, {.scale = 1}),
          AddParameter(name + ".bias", {width}, {})};
}

at::Tensor Model::AddBuffer(std::string name, const at::Tensor& start, v1::TensorRole role,
                            std::vector<std::string> aliases) {
  state_.push_back({std::move(name), start.to(device_), role, std::move(aliases)});
  return state_.back().value;
}

void Model::AddPenalty(const at::Tensor& penalty) const {
  if (penalty.requires_grad()) penalty_ = penalty_.defined() ? penalty_.add(penalty) : penalty;
}

size_t Model::EndBlock() {
  blocks_.push_back({.begin = blocks_.empty() ? 0 : blocks_.back().end,
                     .end = parameters_.size(),
                     .first_stage = std::numeric_limits<size_t>::max()});
  return blocks_.size() - 1;
}

void Model::AddStage(Stage stage) {
  for (const size_t block : stage.blocks) {
    blocks_[block].first_stage = std::min(blocks_[block].first_stage, stages_.size());
  }
  stages_.push_back(std::move(stage));
}

absl::StatusOr<std::unique_ptr<Model>> MakeModel(const ModelContext& context) {
  const std::map<std::string_view, decltype(&MakeModel)> makers = {
      {"cnn", MakeCnn},   {"mlp", MakeMlp},     {"resnet50", MakeResNet50},
      {"gpt2", MakeGpt2}, {"llama", MakeLlama}, {"torchscript", MakeTorchScript}};
  const auto maker = makers.find(KindOf(context.spec.model()));
  if (maker == makers.end())
    return absl::UnimplementedError("this worker does not know the model.");
  ASSIGN_OR_RETURN(std::unique_ptr<Model> model, maker->second(context));
  RETURN_IF_ERROR(model->misfit_);
  RETURN_IF_ERROR(model->CheckAllTaken());
  return model;
}

}  // namespace regatta
