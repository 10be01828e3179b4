// One batch's way through a model's stages.
#pragma once

#include "absl/status/statusor.h"
#include "worker/native/models/model.h"

namespace regatta {

// On the model's device. Both are undefined in an empty pass, which only calls the hooks.
struct Batch {
  at::Tensor inputs;
  at::Tensor labels;
};

// What a strategy does between stages. An error ends the pass.
class StageHooks {
 public:
  virtual ~StageHooks() = default;

  // `last`: no further pass adds to these gradients.
  virtual void BeginTraining(bool last) = 0;
  virtual absl::Status BeforeForward(size_t /*stage*/) { return absl::OkStatus(); }
  // Is called within the stage's Autocast scope. `saved` says that the stage's graph holds on to
  // the weights that it was given. In training, the last stage goes straight on to BeforeBackward
  // instead.
  virtual void AfterForward(size_t /*stage*/, bool /*saved*/) {}
  virtual absl::Status BeforeBackward(size_t /*stage*/) { return absl::OkStatus(); }
  virtual absl::Status AfterBackward(size_t stage) = 0;
};

struct PassOptions {
  Mode mode = Mode::kTrain;
  at::ScalarType compute_type = at::kFloat;
  // Activation checkpointing. It changes no result, even with dropout.
  bool recompute = false;
  // The factor on the summed loss.
  double weight = 1;
  // May be null.
  StageHooks* hooks = nullptr;
  // For TrainingPasses: a factor on the summed loss of each of the first passes.
  std::vector<double> factors = {};
};

// Adds to the parameters' gradients. Gives the summed loss, on the device.
absl::StatusOr<at::Tensor> TrainingPass(const Model& model, const Batch& batch,
                                        const PassOptions& options);

// Like TrainingPass, for several micro-batches in turn. The summed loss is a double.
absl::StatusOr<at::Tensor> TrainingPasses(const Model& model, at::Device device, int64_t passes,
                                          const std::function<Batch(int64_t pass)>& micro_batch,
                                          const PassOptions& options);

// The pass is in float32.
absl::StatusOr<Objective> EvaluationPass(const Model& model, const Batch& batch, StageHooks* hooks);

}  // namespace regatta
