#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "worker/data/dataset.h"
#include "worker/models/model.h"
#include "worker/training/optimizer.h"

namespace regatta {

// A model on a device, with its optimiser: the one training step that every strategy takes.
// LibTorch's exceptions pass through.
class Learner {
 public:
  struct Score {
    double loss_sum = 0;
    uint64_t correct = 0;
  };

  // Is given a parameter's index and its whole gradient.
  using GradientSink = std::function<void(size_t parameter, const at::Tensor& gradient)>;

  // FailedPrecondition if the job cannot run on this data or device.
  static absl::StatusOr<std::unique_ptr<Learner>> Create(const v1::JobSpec& spec,
                                                         const v1::DataSummary& data,
                                                         const v1::Device& device);

  Learner(v1::JobSpec spec, at::Device device, std::string precision, std::unique_ptr<Model> model);
  Learner(const Learner&) = delete;
  Learner& operator=(const Learner&) = delete;

  const State& model_state() const { return model_->state(); }
  // In the order of that state.
  const std::vector<at::Tensor>& parameters() const { return parameters_; }
  // It changes only in ApplyGradients.
  const State& optimizer_state() const { return optimizer_.state(); }
  // Empty except under fp16. It changes in ComputeGradients.
  State LossScale() const;
  // Those two.
  State InnerState() const;
  void ResetInnerState();
  // From now on, steps are pulled towards the current weights by the job's `proximal_mu`.
  void Anchor();

  // One optimiser step on the mean loss of the samples, in micro-batches. `seed` decides the
  // dropout. Gives the summed loss as a double on the device, without waiting for it.
  at::Tensor Step(const Samples& samples, std::span<const uint32_t> indices, uint64_t seed);
  // The two halves of Step. `sink` gets each gradient as early as it can, which except under fp16
  // is during the backward pass.
  at::Tensor ComputeGradients(const Samples& samples, std::span<const uint32_t> indices,
                              uint64_t seed, const GradientSink& sink = nullptr);
  void ApplyGradients();
  // In float32, whatever the training precision.
  Score Evaluate(const Samples& samples, std::span<const uint32_t> indices);

  at::Device device() const { return device_; }
  const std::string& precision() const { return precision_; }

 private:
  struct Batch {
    at::Tensor inputs;
    at::Tensor labels;
  };

  // Calls `use` with each micro-batch, on the device.
  template <typename Use>
  void ForEachBatch(const Samples& samples, std::span<const uint32_t> indices, Use use) const;
  at::Tensor Accumulate(const Samples& samples, std::span<const uint32_t> indices, uint64_t seed,
                        double scale, const GradientSink& sink = nullptr);
  void HookParameters();
  at::Tensor ComputeScaledGradients(const Samples& samples, std::span<const uint32_t> indices,
                                    uint64_t seed);

  v1::JobSpec spec_;
  at::Device device_;
  std::string precision_;
  at::ScalarType compute_type_ = at::kFloat;
  std::unique_ptr<Model> model_;
  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> anchors_;
  Optimizer optimizer_;
  // For fp16, on the CPU: the loss scale, and the steps since it changed.
  at::Tensor scaling_;
  bool hooked_ = false;
  // Set during a step's last backward pass.
  GradientSink sink_;
};

// Sets this process up for training on `threads` threads.
void PrepareRuntime(int threads);

}  // namespace regatta
