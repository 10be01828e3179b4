#include "worker/native/training/learner.h"

#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>

#include "common/base/status_macros.h"
#include "common/job/adapters.h"
#include "common/job/encoding.h"
#include "worker/native/data/subset.h"
#include "worker/native/models/torchscript.h"
#include "worker/native/training/state.h"

namespace regatta {
namespace {

constexpr int64_t kStepsPerNorm = 16;

bool CountsOutputs(const v1::JobSpec& spec) {
  return std::ranges::any_of(spec.evaluation().metrics(), [](const std::string& name) {
    return std::ranges::count(kClassMetrics, name) + std::ranges::count(kTargetMetrics, name) > 0;
  });
}

void SeedDropout(at::Device device, uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

std::optional<uint64_t> SeedIf(bool training, const Selection& batch) {
  return training ? std::optional(batch.seed) : std::nullopt;
}

// The tensors that the main optimiser steps, or the routers' own.
State SteppedBy(bool router_optimizer, const v1::JobSpec& spec, State state) {
  if (Plan(spec).sharded) return {};
  const bool alternating = spec.model().lora().router().has_alternating();
  std::erase_if(state, [&](const NamedTensor& tensor) {
    return (alternating && IsRouter(tensor.name)) != router_optimizer;
  });
  return state;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Learner>> Learner::Create(const v1::JobSpec& spec,
                                                         const v1::DataSummary& data,
                                                         const v1::Device& device,
                                                         const ModelFiles& files, uint32_t client) {
  ASSIGN_OR_RETURN(const Execution execution, ChooseExecution(spec, device));
  ASSIGN_OR_RETURN(std::unique_ptr<Model> model,
                   MakeModel({spec, data, execution.device, files, client, execution.operators}));
  auto learner =
      std::make_unique<Learner>(spec, data.table().target(), execution, std::move(model));
  // The checkpoints of a job of data format 0 have no place for ParameterUse's counts.
  if (spec.model().has_torchscript())
    learner->use_ = std::make_unique<ParameterUse>(learner->parameters(), data.format() > 0);
  return learner;
}

Learner::Learner(v1::JobSpec spec, v1::Column target, const Execution& execution,
                 std::unique_ptr<Model> model)
    : spec_(std::move(spec)),
      target_(std::move(target)),
      loader_(spec_.data().loader_threads()),
      device_(execution.device),
      precision_(execution.precision),
      model_(std::move(model)),
      optimizer_(spec_.optimizer(), SteppedBy(/*router_optimizer=*/false, spec_, model_->state())),
      loss_scale_(precision_ == "fp16"),
      rate_(PeakRate(spec_.optimizer())) {
  if (precision_ == "bf16") compute_type_ = at::kBFloat16;
  if (precision_ == "fp16") compute_type_ = at::kHalf;
  if (execution.recorder != nullptr)
    replayer_ = std::make_unique<Replayer>(*execution.recorder, *model_, device_, compute_type_);
  if (const State routers = SteppedBy(/*router_optimizer=*/true, spec_, model_->state());
      !routers.empty()) {
    router_optimizer_.emplace(spec_.optimizer(), routers, "inner/router_steps");
  }
}

State Learner::InnerState() const {
  const State state = Joined(Joined(optimizer_.state(), loss_scale_.state()), UseState());
  return Joined(state, router_optimizer_ ? router_optimizer_->state() : State());
}

void Learner::ResetInnerState() {
  optimizer_.Reset();
  if (router_optimizer_) router_optimizer_->Reset();
  loss_scale_.Reset();
  if (use_) use_->Reset();
}

void Learner::Anchor() {
  anchors_.clear();
  if (spec_.strategy().fedavg().proximal_mu() == 0) return;
  for (const at::Tensor& parameter : parameters()) anchors_.push_back(parameter.detach().clone());
}

void Learner::FollowSchedule(const StepSpan& span, double progress) {
  rate_ = RateAt(spec_.optimizer(), span, progress);
}

int64_t Learner::PassesFor(const Selection& batch) const {
  return static_cast<int64_t>(DivideRoundingUp(batch.indices.size(), spec_.micro_batch_size()));
}

void Learner::Prefetch(const Selection& batch, bool training) {
  if (batch.samples.reader != nullptr)
    loader_.Prefetch(batch.samples, batch.indices, SeedIf(training, batch));
}

void Learner::GatherAhead(const Selection& batch) {
  ahead_ = {&batch.samples, {batch.indices.begin(), batch.indices.end()}, GatherForTraining(batch)};
}

at::Tensor Learner::TargetsOf(const Samples& samples, std::span<const uint32_t> indices) const {
  const size_t count = samples.targets.size() / samples.size();
  at::Tensor targets = at::empty({std::ssize(indices), static_cast<int64_t>(count)},
                                 at::TensorOptions().pinned_memory(device_.is_cuda()));
  auto* next = targets.data_ptr<float>();
  for (const size_t index : indices) {
    for (const double value : std::span(samples.targets).subspan(index * count, count))
      *next++ = static_cast<float>((value - target_.mean()) / SpreadOf(target_));
  }
  return targets;
}

Batch Learner::GatherMicroBatch(const Selection& batch, int64_t pass, bool training) {
  if (ahead_.samples == &batch.samples && std::ranges::equal(ahead_.indices, batch.indices))
    return ahead_.micro_batches[pass];
  if (batch.samples.reader != nullptr) {
    const absl::StatusOr<Samples>& loaded =
        loader_.Load(batch.samples, batch.indices, SeedIf(training, batch));
    TORCH_CHECK(loaded.ok(), loaded.status().message());
    return GatherMicroBatch({*loaded, FirstIndices(loaded->size())}, pass, training);
  }
  const auto rest = batch.indices.subspan(pass * spec_.micro_batch_size());
  const auto part = rest.first(std::min<size_t>(rest.size(), spec_.micro_batch_size()));
  // From pinned memory, the copy to a GPU overlaps with its work.
  const auto host = at::TensorOptions().pinned_memory(device_.is_cuda());
  std::vector<int64_t> shape = {std::ssize(part)};
  shape.insert(shape.end(), batch.samples.shape.begin(), batch.samples.shape.end());
  Batch made;
  if (IsLanguageModel(spec_)) {
    made = {at::empty(shape, host.dtype(at::kLong)), at::empty(shape, host.dtype(at::kLong))};
    GatherText(batch.samples, part, made.inputs.data_ptr<int64_t>(),
               made.labels.data_ptr<int64_t>());
  } else {
    made = {at::empty(shape, host), at::empty({shape[0]}, host.dtype(at::kLong))};
    Gather(batch.samples, part, spec_.data().normalize(), made.inputs.data_ptr<float>(),
           made.labels.data_ptr<int64_t>());
    if (!batch.samples.targets.empty()) made.labels = TargetsOf(batch.samples, part);
  }
  return made;
}

std::vector<Batch> Learner::GatherForTraining(const Selection& batch) {
  std::vector<Batch> micro_batches(PassesFor(batch));
  for (int64_t pass = 0; Batch& part : micro_batches)
    part = GatherMicroBatch(batch, pass++, /*training=*/true);
  return micro_batches;
}

Batch Learner::MicroBatch(const Selection& batch, int64_t pass, bool training) {
  if (pass >= PassesFor(batch)) return {};
  // MakeRoom comes before the first pass, since later it would drop the gradients of the passes so
  // far.
  if (replayer_ && pass == 0) replayer_->MakeRoom();
  const Batch made = GatherMicroBatch(batch, pass, training);
  return {made.inputs.to(device_, made.inputs.scalar_type(), /*non_blocking=*/true),
          made.labels.to(device_, made.labels.scalar_type(), /*non_blocking=*/true)};
}

std::vector<double> Learner::FactorsFrom(std::span<const LossDivisors> divisors,
                                         const Selection& batch) const {
  if (divisors.size() < 2) return {};
  std::vector<double> factors = SharesOfLoss(divisors).value_or(std::vector<double>());
  const size_t all = batch.indices.size();
  const size_t most = spec_.micro_batch_size();
  for (size_t i = 0; i < factors.size(); ++i)
    factors[i] *= static_cast<double>(all) / static_cast<double>(std::min(most, all - i * most));
  return factors;
}

absl::StatusOr<std::vector<double>> Learner::MeasureFactors(const Selection& batch,
                                                            StageHooks* hooks) {
  const LossDivisors* latest = LatestDivisorsOf(*model_);
  if (latest == nullptr || PassesFor(batch) < 2) return std::vector<double>();
  // A module is one stage, and its weights stay gathered.
  if (hooks != nullptr) RETURN_IF_ERROR(hooks->BeforeForward(0));
  SeedDropout(device_, batch.seed);
  std::vector<LossDivisors> divisors;
  for (int64_t pass = 0; pass < PassesFor(batch); ++pass) {
    const Batch part = MicroBatch(batch, pass, /*training=*/true);
    model_->Score(model_->stages()[0].run(part.inputs, Mode::kRepeat), part.labels, std::nullopt,
                  compute_type_);
    divisors.push_back(*latest);
  }
  std::vector<double> factors = FactorsFrom(divisors, batch);
  // Without factors, a share of more than batch_size is weighted by its samples, as the workers'
  // shares are.
  TORCH_CHECK(!factors.empty() || spec_.micro_batch_size() == spec_.batch_size(),
              "the module's loss is not a mean over one set of targets, so micro-batches would "
              "change the step. Remove micro_batch_size, and lower batch_size.");
  return factors;
}

absl::StatusOr<at::Tensor> Learner::Accumulate(const Selection& batch, int64_t passes, Mode mode,
                                               double weight, StageHooks* hooks) {
  PassOptions options{mode, compute_type_, spec_.model().activation_checkpointing(), weight, hooks};
  ASSIGN_OR_RETURN(options.factors, MeasureFactors(batch, hooks));
  if (use_) use_->BeginStep();
  SeedDropout(device_, batch.seed);
  const auto micro_batch = [&](int64_t pass) { return MicroBatch(batch, pass, /*training=*/true); };
  return TrainingPasses(*model_, device_, passes, micro_batch, options);
}

std::optional<at::Tensor> Learner::ReplayGradients(const Selection& batch,
                                                   const GradientSink& sink) {
  if (!replayer_ || !replayer_->Wants(batch.indices.size(), sink != nullptr)) return std::nullopt;
  SeedDropout(device_, batch.seed);
  return replayer_->Run(GatherForTraining(batch), sink);
}

at::Tensor Learner::ComputeGradients(const Selection& batch, const GradientSink& sink) {
  const std::optional<at::Tensor> replayed = ReplayGradients(batch, sink);
  return replayed ? *replayed : GradientsFor(optimizer_, batch, sink);
}

at::Tensor Learner::GradientsFor(const Optimizer& optimizer, const Selection& batch,
                                 const GradientSink& sink) {
  Drain drain(*model_, sink);
  const auto compute = [&](Mode mode, StageHooks* hooks) {
    for (const at::Tensor& parameter : parameters()) parameter.mutable_grad().reset();
    const double weight = loss_scale_.value() / static_cast<double>(batch.indices.size());
    return Accumulate(batch, PassesFor(batch), mode, weight, hooks).value();
  };
  if (!loss_scale_.used()) return compute(Mode::kTrain, sink ? &drain : nullptr);
  loss_scale_.BeginStep();
  at::Tensor loss = compute(Mode::kTrain, nullptr);
  while (!std::isfinite(optimizer.GradientNorm().item<double>()) && loss_scale_.Shrink()) {
    loss = compute(Mode::kRepeat, nullptr);
  }
  optimizer.ScaleGradients(at::scalar_tensor(1 / loss_scale_.value()));
  if (sink) drain.HandOver(0, parameters().size());
  return loss;
}

at::Tensor Learner::Step(const Selection& batch) {
  at::Tensor loss = ComputeGradients(batch);
  if (!norm_sum_.defined() || optimizer_.steps() % kStepsPerNorm == 0) {
    const auto samples = static_cast<double>(batch.indices.size());
    const at::Tensor term = optimizer_.GradientNorm().mul(samples);
    norm_sum_ = norm_sum_.defined() ? norm_sum_.add(term) : term;
    norm_samples_ += samples;
  }
  ApplyGradients();
  return loss;
}

v1::MetricSum Learner::TakeGradientNorm() {
  v1::MetricSum norm;
  if (norm_sum_.defined()) AddToMean(norm_sum_.item<double>(), norm_samples_, norm);
  norm_sum_.reset();
  norm_samples_ = 0;
  return norm;
}

std::unique_ptr<OutputCounter> Learner::MakeCounter() const {
  return CountsOutputs(spec_) ? std::make_unique<OutputCounter>(spec_, target_) : nullptr;
}

void Learner::StepRouters(const Selection& batch) {
  if (!router_optimizer_) return;
  Optimizer& optimizer = *router_optimizer_;
  GradientsFor(optimizer, batch, nullptr);
  optimizer.ClipGradients();
  optimizer.Step(PeakRate(spec_.optimizer()) *
                 spec_.model().lora().router().alternating().lr_scale());
}

void Learner::ApplyGradients(const at::Tensor& norm) {
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < anchors_.size(); ++i) {
    parameters()[i].grad().add_(parameters()[i].sub(anchors_[i]),
                                spec_.strategy().fedavg().proximal_mu());
  }
  optimizer_.ClipGradients(norm);
  // The proximal term uses every parameter.
  use_&& anchors_.empty() ? use_->Step(optimizer_, rate_) : optimizer_.Step(rate_);
}

at::Tensor Learner::Predict(const Selection& batch) {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> parts;
  for (int64_t pass = 0; pass < PassesFor(batch); ++pass) {
    at::Tensor x = MicroBatch(batch, pass, /*training=*/false).inputs;
    for (const Model::Stage& stage : model_->stages()) x = stage.run(x, Mode::kEvaluate);
    parts.push_back(model_->Logits(IsLanguageModel(spec_) ? x.select(1, -1) : x));
    TORCH_CHECK(parts.back().defined(),
                "the module gives only its loss. To predict, it must give (loss, outputs).");
  }
  return at::cat(parts).cpu();
}

absl::StatusOr<Learner::Score> Learner::Evaluate(const Selection& batch, int64_t passes,
                                                 StageHooks* hooks) {
  Score score;
  const LossDivisors* latest = LatestDivisorsOf(*model_);
  std::vector<double> losses;
  std::vector<LossDivisors> divisors;
  std::vector<at::Tensor> outputs;
  for (int64_t pass = 0; pass < passes; ++pass) {
    ASSIGN_OR_RETURN(const Objective part,
                     EvaluationPass(*model_, MicroBatch(batch, pass, /*training=*/false), hooks));
    if (!part.loss_sum.defined()) continue;
    losses.push_back(part.loss_sum.item<double>());
    if (latest != nullptr) divisors.push_back(*latest);
    if (part.correct.defined())
      score.correct = score.correct.value_or(0) + part.correct.item<int64_t>();
    if (!CountsOutputs(spec_)) continue;
    if (!part.outputs.defined()) {
      return absl::FailedPreconditionError(
          "evaluation.metrics: the module must give (loss, outputs), with a row of outputs for "
          "each "
          "sample. Make it so, or remove the metrics.");
    }
    outputs.push_back(part.outputs.to(at::kCPU, at::kFloat));
  }
  if (!outputs.empty()) score.outputs = at::cat(outputs).contiguous();
  const std::vector<double> factors = FactorsFrom(divisors, batch);
  for (size_t i = 0; i < losses.size(); ++i)
    score.loss_sum += losses[i] * (factors.empty() ? 1 : factors[i]);
  return score;
}

}  // namespace regatta
