#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <utility>
#include "absl/status/statusor.h"
#include "regatta/v1/hub.pb.h"
#include "worker/native/models/operators.h"

namespace regatta {

class PretrainedWeights;

struct NamedTensor {
  std::string name;
  at::Tensor value;
  v1::TensorRole role = v1::TENSOR_ROLE_PARAMETER;
  // Further names that are tied to it.
  std::vector<std::string> aliases = {};
};

// A state dict, in order.
using State = std::vector<NamedTensor>;

// The files that a model is loaded from, if the job has any. The model keeps what it needs of them.
struct ModelFiles {
  const PretrainedWeights* pretrained = nullptr;
  std::string_view module = {};
};

struct ModelContext {
  const v1::JobSpec& spec;
  const v1::DataSummary& data;
  at::Device device;
  ModelFiles files = {};
  // The client whose adapter rank and experts the model gets.
  uint32_t client = 0;
  // The operators must outlive the model.
  const Operators* operators = &AtenOperators();
};

// kRepeat computes what kTrain does, and changes no buffer.
enum class Mode { kTrain, kRepeat, kEvaluate };

// A network whose tensors have the names and shapes of a PyTorch module's. It is built on ATen
// rather than torch::nn, whose headers take several times as long to compile.
//
// It is a chain of stages. Between two of them, a strategy can gather or free weights and send
// gradients, and activations can be dropped.
class Model {
 public:
  // Neighbouring parameters that are used by the same stages: [begin, end) of `parameters`.
  struct Block {
    size_t begin = 0;
    size_t end = 0;
    // The first stage that uses the block. After that stage's backward pass, the block's gradient
    // is complete.
    size_t first_stage = 0;
  };
  struct Stage {
    std::vector<size_t> blocks;
    // `run` must not write to its input.
    std::function<at::Tensor(const at::Tensor& input, Mode mode)> run;
    // False for an embedding lookup, which is also not worth recomputing under activation
    // checkpointing.
    bool backward_reads_weights = true;
  };

  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  const State& state() const { return state_; }
  // In the order of the state. If the job is sharded they start with no memory behind them.
  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  const std::vector<Block>& blocks() const { return blocks_; }
  const std::vector<Stage>& stages() const { return stages_; }

  // Logits and Score take the last stage's output, and may use that stage's blocks.
  virtual at::Tensor Logits(const at::Tensor& output) const { return output; }
  // Computes the loss. With a `weight`, this prepares the backward pass of weight * loss_sum, and
  // may already add to gradients. Matrix products are in `compute_type`.
  virtual Objective Score(const at::Tensor& output, const at::Tensor& labels,
                          std::optional<double> weight, at::ScalarType compute_type) const;

  // The penalty that the stages have added since the last call. It counts in the mean loss that is
  // optimised, but not in the loss that is reported. Undefined if there is none.
  at::Tensor TakePenalty() const { return std::exchange(penalty_, {}); }

  // Adds the model's own metrics from the evaluation passes since the last call. They are means, in
  // which this model has the weight `weight`.
  virtual void TakeFigures(double /*weight*/, v1::TaskResult& /*result*/) const {}

  // A parameter's starting value, on the host. It is quickest to ask for them in order.
  at::Tensor Initial(size_t parameter);

 protected:
  struct Layer {
    at::Tensor weight;
    // May be undefined.
    at::Tensor bias;
  };
  // How a tensor lies in memory, which changes none of its values.
  enum class Order { kFastest, kOutputsLast, kContiguous };
  struct Distribution {
    enum { kConstant, kUniform, kNormal, kGiven } kind = kConstant;
    // The constant value, the uniform bound or the standard deviation, according to `kind`.
    double scale = 0;
    Order order = Order::kFastest;
    at::Tensor given = {};
    // A row that starts at zero instead, unless this is negative.
    int64_t zero_row = -1;
  };

  explicit Model(const ModelContext& context);

  const Operators& ops() const { return operators_; }

  // For a pretrained model, the checkpoint gives the starting value. If the job has adapters, that
  // parameter is then frozen, and is not part of the state.
  at::Tensor AddParameter(std::string name, at::IntArrayRef shape, Distribution start,
                          std::vector<std::string> aliases = {});
  // Adds NAME.weight and NAME.bias of a linear or convolution layer. Added in the module's order,
  // they start as they would in PyTorch after torch.manual_seed(seed), on any device.
  Layer AddLayer(const std::string& name, at::IntArrayRef weight_shape, bool with_bias = true,
                 Order order = Order::kFastest);
  // Adds NAME.weight and NAME.bias of a normalisation layer.
  Layer AddNorm(const std::string& name, int64_t width);
  // Adds a parameter that no pretrained checkpoint has. It is contiguous, whatever its shape.
  at::Tensor AddTrained(std::string name, const at::Tensor& start,
                        std::vector<std::string> aliases = {});
  at::Tensor AddBuffer(std::string name, const at::Tensor& start,
                       v1::TensorRole role = v1::TENSOR_ROLE_BUFFER,
                       std::vector<std::string> aliases = {});
  void AddPenalty(const at::Tensor& penalty) const;
  // Makes a block of the parameters that were added since the last block, and returns its number.
  size_t EndBlock();
  void AddStage(Stage stage);

 private:
  friend absl::StatusOr<std::unique_ptr<Model>> MakeModel(const ModelContext& context);

  at::Tensor FindPretrained(const std::string& name, at::IntArrayRef shape,
                            const std::vector<std::string>& aliases);
  absl::Status CheckAllTaken() const;
  at::Tensor Register(std::string name, at::IntArrayRef shape, Distribution start,
                      std::vector<std::string> aliases);
  at::Tensor Allocate(at::IntArrayRef shape, Order order) const;

  const Operators& operators_;
  // These four serve only while the model is being built.
  const PretrainedWeights* pretrained_;
  std::vector<std::string> taken_;
  bool frozen_;
  absl::Status misfit_;
  mutable at::Tensor penalty_;
  std::string loss_;
  // The class weights apply only to the training loss.
  at::Tensor class_weights_;
  at::Device device_;
  bool hollow_;
  uint64_t seed_;
  State state_;
  std::vector<at::Tensor> parameters_;
  std::vector<Distribution> starts_;
  std::vector<Block> blocks_;
  std::vector<Stage> stages_;
  // The generator's next draws are the starting values of parameter `next_`.
  at::Generator generator_;
  size_t next_ = 0;
};

// FailedPrecondition if the model cannot take the data.
absl::StatusOr<std::unique_ptr<Model>> MakeModel(const ModelContext& context);

// One function for each model, defined in the file of the model's name.
absl::StatusOr<std::unique_ptr<Model>> MakeCnn(const ModelContext& context);
absl::StatusOr<std::unique_ptr<Model>> MakeMlp(const ModelContext& context);
absl::StatusOr<std::unique_ptr<Model>> MakeResNet50(const ModelContext& context);
absl::StatusOr<std::unique_ptr<Model>> MakeGpt2(const ModelContext& context);
absl::StatusOr<std::unique_ptr<Model>> MakeLlama(const ModelContext& context);
absl::StatusOr<std::unique_ptr<Model>> MakeTorchScript(const ModelContext& context);

}  // namespace regatta
