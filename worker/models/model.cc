#include "worker/models/model.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>

#include <cmath>
#include <map>

#include "common/job/traits.h"

namespace regatta {

Model::Model(const ModelContext& context)
    : device_(context.device), generator_(at::detail::createCPUGenerator(context.spec.seed())) {}

at::Tensor Model::AddParameter(std::string name, at::IntArrayRef shape, double bound) {
  const at::Tensor start = at::empty(shape).uniform_(-bound, bound, generator_);
  // Convolutions are fastest with channels last, on CPUs and on tensor cores.
  const auto format =
      shape.size() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  at::Tensor value =
      at::empty(shape, at::TensorOptions(device_), format).copy_(start).requires_grad_();
  Add({std::move(name), value});
  return value;
}

Model::Layer Model::AddLayer(const std::string& name, at::IntArrayRef weight_shape,
                             bool with_bias) {
  const double bound = 1 / std::sqrt(c10::multiply_integers(weight_shape.slice(1)));
  Layer layer;
  layer.weight = AddParameter(name + ".weight", weight_shape, bound);
  if (with_bias) layer.bias = AddParameter(name + ".bias", {weight_shape[0]}, bound);
  return layer;
}

absl::StatusOr<std::unique_ptr<Model>> MakeModel(const ModelContext& context) {
  const std::map<std::string_view, decltype(&MakeModel)> makers = {{"cnn", MakeCnn},
                                                                   {"mlp", MakeMlp}};
  const auto maker = makers.find(KindOf(context.spec.model()));
  if (maker == makers.end())
    return absl::UnimplementedError("this worker does not know the model.");
  return maker->second(context);
}

}  // namespace regatta
