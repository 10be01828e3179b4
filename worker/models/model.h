#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

struct NamedTensor {
  std::string name;
  at::Tensor value;
  v1::TensorRole role = v1::TENSOR_ROLE_PARAMETER;
  // Further names that are tied to it.
  std::vector<std::string> aliases = {};
};

// A state dict, in order.
using State = std::vector<NamedTensor>;

struct ModelContext {
  const v1::JobSpec& spec;
  const v1::DataSummary& data;
  at::Device device;
};

// A network whose tensors have the names and shapes of a PyTorch module's. It is built on ATen
// rather than torch::nn, whose headers take several times as long to compile.
class Model {
 public:
  virtual ~Model() = default;

  // Logits, from a batch on the model's device.
  virtual at::Tensor Forward(const at::Tensor& input, bool training) = 0;
  const State& state() const { return state_; }

 protected:
  struct Layer {
    at::Tensor weight;
    // May be undefined.
    at::Tensor bias;
  };

  explicit Model(const ModelContext& context);

  void Add(NamedTensor tensor) { state_.push_back(std::move(tensor)); }
  // Adds NAME.weight and NAME.bias of a linear or convolution layer. Added in the module's order,
  // they start as they would in PyTorch after torch.manual_seed(seed), on any device.
  Layer AddLayer(const std::string& name, at::IntArrayRef weight_shape, bool with_bias = true);

 private:
  at::Tensor AddParameter(std::string name, at::IntArrayRef shape, double bound);

  at::Device device_;
  at::Generator generator_;
  State state_;
};

// FailedPrecondition if the model cannot take the data.
absl::StatusOr<std::unique_ptr<Model>> MakeModel(const ModelContext& context);

// One for each model, in the file of its name.
absl::StatusOr<std::unique_ptr<Model>> MakeCnn(const ModelContext& context);
absl::StatusOr<std::unique_ptr<Model>> MakeMlp(const ModelContext& context);

}  // namespace regatta
