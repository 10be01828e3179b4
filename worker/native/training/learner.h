#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/job/output_counts.h"
#include "common/job/schedule.h"
#include "worker/native/data/dataset.h"
#include "worker/native/data/loader.h"
#include "worker/native/models/loss_divisors.h"
#include "worker/native/training/execution.h"
#include "worker/native/training/loss_scale.h"
#include "worker/native/training/optimizer.h"
#include "worker/native/training/parameter_use.h"
#include "worker/native/training/replayer.h"

namespace regatta {

// The samples of one step or evaluation. `seed` decides the dropout.
struct Selection {
  const Samples& samples;
  std::span<const uint32_t> indices;
  uint64_t seed = 0;
};

// A model on a device, with its optimiser: the one training step that every strategy takes.
// LibTorch's exceptions pass through.
class Learner {
 public:
  struct Score {
    double loss_sum = 0;
    std::optional<uint64_t> correct = {};
    // On the host, if the job has `evaluation.metrics`: a row for each sample.
    at::Tensor outputs = {};
  };

  // FailedPrecondition if the job cannot run on this data or device.
  static absl::StatusOr<std::unique_ptr<Learner>> Create(const v1::JobSpec& spec,
                                                         const v1::DataSummary& data,
                                                         const v1::Device& device,
                                                         const ModelFiles& files = {},
                                                         uint32_t client = 0);

  Learner(v1::JobSpec spec, v1::Column target, const Execution& execution,
          std::unique_ptr<Model> model);

  Model& model() { return *model_; }
  const State& model_state() const { return model_->state(); }
  const std::vector<at::Tensor>& parameters() const { return model_->parameters(); }
  // If the job is sharded, this optimiser steps nothing until it is replaced by one for the shards.
  Optimizer& optimizer() { return optimizer_; }
  // ComputeGradients may change the loss scale.
  LossScale& loss_scale() { return loss_scale_; }
  // Null for a model that uses every parameter in every step.
  ParameterUse* parameter_use() { return use_.get(); }
  State UseState() const { return use_ ? use_->state() : State(); }
  // The state of both optimisers, of the loss scale and of the parameters' use.
  State InnerState() const;
  void ResetInnerState();
  // From now on, steps are pulled towards the current weights by the job's `proximal_mu`.
  void Anchor();
  // Sets the learning rate for the steps from now on.
  void FollowSchedule(const StepSpan& span, double progress);
  double rate() const { return rate_; }
  // The mean gradient norm before clipping, over the steps since the last call. Only the first of
  // those steps and every sixteenth step are measured, which keeps the cost small. Each is weighted
  // by its samples. This waits for the device.
  v1::MetricSum TakeGradientNorm();
  // Null unless the job has `evaluation.metrics`.
  std::unique_ptr<OutputCounter> MakeCounter() const;

  // One optimiser step on the mean loss of the samples, in micro-batches. Gives the summed loss as
  // a double on the device, which the next step may overwrite. Except under fp16, it does not wait
  // for the device.
  at::Tensor Step(const Selection& batch);
  // Where routers alternate with the adapters, Step leaves them alone, and this steps only them.
  void StepRouters(const Selection& batch);
  // The two halves of Step. `sink` gets each gradient as early as it can, which except under fp16
  // is during the backward pass. `norm` is as for Optimizer::ClipGradients.
  at::Tensor ComputeGradients(const Selection& batch, const GradientSink& sink = nullptr);
  void ApplyGradients(const at::Tensor& norm = {});

  // The number of micro-batches in `batch`. Where ranks go through the stages together, all make
  // the same number of `passes`, and a rank's passes beyond its own micro-batches are empty.
  int64_t PassesFor(const Selection& batch) const;
  // Adds the gradient of `weight` times the summed loss.
  absl::StatusOr<at::Tensor> Accumulate(const Selection& batch, int64_t passes, Mode mode,
                                        double weight, StageHooks* hooks);
  // Evaluates in float32, whatever the training precision.
  absl::StatusOr<Score> Evaluate(const Selection& batch, int64_t passes, StageHooks* hooks);

  // On the host: the model's outputs, or for text its logits after the last token.
  at::Tensor Predict(const Selection& batch);
  // Begins to read a batch that is likely to be asked for soon, if its samples are on the disk.
  void Prefetch(const Selection& batch, bool training);
  // Like Prefetch, for samples in memory, which this gathers at once.
  void GatherAhead(const Selection& batch);

  bool has_recording() const { return replayer_ && replayer_->has_recording(); }
  at::Device device() const { return device_; }
  const std::string& precision() const { return precision_; }

 private:
  struct Gathered {
    const Samples* samples = nullptr;
    std::vector<uint32_t> indices = {};
    std::vector<Batch> micro_batches = {};
  };

  // One micro-batch, on the host.
  Batch GatherMicroBatch(const Selection& batch, int64_t pass, bool training);
  std::vector<Batch> GatherForTraining(const Selection& batch);
  // One micro-batch, on the device. Empty beyond the batch's own passes.
  Batch MicroBatch(const Selection& batch, int64_t pass, bool training);
  // Computes the gradients by replaying a recording. Returns nothing if it did not, so that they
  // are still to be computed.
  std::optional<at::Tensor> ReplayGradients(const Selection& batch, const GradientSink& sink);
  // What each micro-batch's summed loss is multiplied by, so that together they give the module's
  // own loss on the whole batch. Empty if that cannot be told.
  std::vector<double> FactorsFrom(std::span<const LossDivisors> divisors,
                                  const Selection& batch) const;
  // Like FactorsFrom, before a step. It finds the divisors by a forward pass of each micro-batch.
  absl::StatusOr<std::vector<double>> MeasureFactors(const Selection& batch, StageHooks* hooks);
  at::Tensor TargetsOf(const Samples& samples, std::span<const uint32_t> indices) const;
  // Computes the gradients of all the parameters, but removes the loss scale only from those that
  // `optimizer` steps.
  at::Tensor GradientsFor(const Optimizer& optimizer, const Selection& batch,
                          const GradientSink& sink);

  v1::JobSpec spec_;
  // The mean and the variance by which real labels are standardised.
  v1::Column target_;
  Loader loader_;
  at::Device device_;
  std::string precision_;
  at::ScalarType compute_type_ = at::kFloat;
  std::unique_ptr<Model> model_;
  std::vector<at::Tensor> anchors_;
  Optimizer optimizer_;
  std::optional<Optimizer> router_optimizer_;
  LossScale loss_scale_;
  std::unique_ptr<ParameterUse> use_;
  double rate_;
  // For TakeGradientNorm. The sum is on the device, or undefined.
  at::Tensor norm_sum_;
  double norm_samples_ = 0;
  Gathered ahead_;
  // Null unless steps are recorded.
  std::unique_ptr<Replayer> replayer_;
};

}  // namespace regatta
