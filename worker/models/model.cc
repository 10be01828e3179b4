#include "worker/models/model.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>

#include <cmath>
#include <limits>
#include <map>

#include <ATen/ops/empty_strided.h>
#include "common/job/traits.h"
#include "worker/models/storage.h"

namespace regatta {

namespace {

// Convolutions are fastest with channels last, on CPUs and on tensor cores, and DenseBlock with its
// outputs last.
at::Tensor Allocate(at::IntArrayRef shape, at::Device device, bool outputs_last) {
  if (shape.size() == 2 && outputs_last) return at::empty_strided(shape, {1, shape[0]}, device);
  return at::empty(
      shape, device,
      shape.size() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous);
}

}  // namespace

Model::Model(const ModelContext& context)
    : device_(context.device),
      hollow_(IsSharded(context.spec)),
      seed_(context.spec.seed()),
      generator_(at::detail::createCPUGenerator(seed_)) {}

Objective Model::Score(const at::Tensor& output, const at::Tensor& labels,
                       std::optional<double> weight, at::ScalarType /*compute_type*/) const {
  const at::Tensor loss =
      at::cross_entropy_loss(output.to(at::kFloat), labels, {}, at::Reduction::Sum);
  if (!weight) return {.loss_sum = loss, .correct = output.argmax(1).eq(labels).sum()};
  return {.loss_sum = loss.detach(), .root = loss, .root_gradient = loss.new_full({}, *weight)};
}

at::Tensor Model::Initial(size_t parameter) {
  if (parameter < next_) {
    generator_.set_current_seed(seed_);
    next_ = 0;
  }
  at::Tensor value;
  for (; next_ <= parameter; ++next_) {
    const auto [kind, scale, outputs_last] = starts_[next_];
    value = at::empty(parameters_[next_].sizes());
    if (kind == Distribution::kConstant) value.fill_(scale);
    if (kind == Distribution::kUniform) value.uniform_(-scale, scale, generator_);
    if (kind == Distribution::kNormal) value.normal_(0, scale, generator_);
  }
  return value;
}

at::Tensor Model::AddParameter(std::string name, at::IntArrayRef shape, Distribution start,
                               std::vector<std::string> aliases) {
  at::Tensor value = Allocate(shape, device_, start.outputs_last);
  parameters_.push_back(value);
  starts_.push_back(start);
  if (hollow_) {
    FreeStorage(value);
  } else {
    value.copy_(Initial(parameters_.size() - 1));
  }
  value.requires_grad_();
  state_.push_back({std::move(name), value, v1::TENSOR_ROLE_PARAMETER, std::move(aliases)});
  return value;
}

Model::Layer Model::AddLayer(const std::string& name, at::IntArrayRef weight_shape, bool with_bias,
                             bool outputs_last) {
  const Distribution start{Distribution::kUniform,
                           1 / std::sqrt(c10::multiply_integers(weight_shape.slice(1))),
                           outputs_last};
  Layer layer;
  layer.weight = AddParameter(name + ".weight", weight_shape, start);
  if (with_bias) layer.bias = AddParameter(name + ".bias", {weight_shape[0]}, start);
  return layer;
}

Model::Layer Model::AddNorm(const std::string& name, int64_t width) {
  return {AddParameter(name + ".weight", {width}, {.scale = 1}),
          AddParameter(name + ".bias", {width}, {})};
}

at::Tensor Model::AddBuffer(std::string name, const at::Tensor& start) {
  state_.push_back({std::move(name), start.to(device_), v1::TENSOR_ROLE_BUFFER});
  return state_.back().value;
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
      {"cnn", MakeCnn}, {"mlp", MakeMlp}, {"resnet50", MakeResNet50}, {"gpt2", MakeGpt2}};
  const auto maker = makers.find(KindOf(context.spec.model()));
  if (maker == makers.end())
    return absl::UnimplementedError("this worker does not know the model.");
  return maker->second(context);
}

}  // namespace regatta
