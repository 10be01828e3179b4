#include "worker/native/training/trial.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>

#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "common/job/job_file.h"
#include "worker/native/training/learner.h"
#include "worker/native/training/runtime.h"
#include "worker/native/training/state.h"
#include "worker/native/training/workload.h"

namespace regatta {
namespace {

constexpr int kComparedSteps = 5;
constexpr absl::Duration kTimedFor = absl::Milliseconds(300);

constexpr TrialModel::Timed kTimedMlp = {
    R"("model": {"mlp": {}}, "batch_size": 128, "data": {"synthetic": {"shape": [1, 28, 28]}})",
    "mlp, 128 images of 28 x 28"};
constexpr TrialModel::Timed kTimedCnn = {
    R"("model": {"cnn": {}}, "batch_size": 128, "data": {"synthetic": {"shape": [1, 28, 28]}})",
    "cnn, 128 images of 28 x 28"};
constexpr const char* kSmallResNet = R"("model": {"resnet50": {}}, "batch_size": 8,
    "data": {"synthetic": {"shape": [3, 64, 64]}})";

constexpr std::array<TrialModel, 7> kTrialModels = {{
    {.kind = "mlp",
     .dropout = false,
     .compared = R"("model": {"mlp": {"dropout": 0}}, "batch_size": 96, "micro_batch_size": 64,
         "data": {"synthetic": {"shape": [1, 28, 28]}})",
     .rate = 0.1,
     .on_gpu = kTimedMlp,
     .on_cpu = kTimedMlp},
    {.kind = "mlp",
     .dropout = true,
     .compared = R"("model": {"mlp": {"dropout": 0.5}}, "batch_size": 64,
         "data": {"synthetic": {"shape": [1, 28, 28]}})",
     .rate = 0.1},
    {.kind = "cnn",
     .dropout = false,
     .compared = R"("model": {"cnn": {}}, "batch_size": 64,
         "data": {"synthetic": {"shape": [1, 28, 28]}})",
     .rate = 0.01,
     .on_gpu = kTimedCnn,
     .on_cpu = kTimedCnn},
    {.kind = "resnet50",
     .dropout = false,
     .compared = kSmallResNet,
     .rate = 0.001,
     .drained = true,
     .on_gpu = {R"("model": {"resnet50": {}}, "batch_size": 16,
         "data": {"synthetic": {"shape": [3, 224, 224]}})",
                "resnet50, 16 images of 224 x 224"},
     .on_cpu = {kSmallResNet, "resnet50, 8 images of 64 x 64"}},
    {.kind = "gpt2",
     .dropout = false,
     .compared = R"("model": {"gpt2": {"n_layer": 2, "n_head": 2, "n_embd": 128, "vocab_size": 1001,
         "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}},
         "batch_size": 4, "data": {"synthetic": {}, "sequence_length": 128})",
     .rate = 0.1,
     .on_gpu = {R"("model": {"gpt2": {"n_layer": 4, "n_head": 4, "n_embd": 256}},
         "batch_size": 32, "data": {"synthetic": {}, "sequence_length": 128})",
                "gpt2 of 4 layers, 32 sequences of 128 tokens"},
     .on_cpu = {R"("model": {"gpt2": {"n_layer": 4, "n_head": 4, "n_embd": 256}},
         "batch_size": 1, "data": {"synthetic": {}, "sequence_length": 128})",
                "gpt2 of 4 layers, a sequence of 128 tokens"}},
    {.kind = "gpt2",
     .dropout = true,
     .compared = R"("model": {"gpt2": {"n_layer": 2, "n_head": 5, "n_embd": 320, "vocab_size": 1001,
         "embd_pdrop": 0.5, "attn_pdrop": 0.5, "resid_pdrop": 0.5}},
         "batch_size": 2, "data": {"synthetic": {}, "sequence_length": 128})",
     .rate = 0.05,
     .drained = true},
    {.kind = "llama",
     .dropout = false,
     .compared = R"("model": {"llama": {"num_hidden_layers": 2, "hidden_size": 256,
         "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2,
         "vocab_size": 1001}}, "batch_size": 4, "data": {"synthetic": {}, "sequence_length": 128})",
     .rate = 0.1,
     .on_gpu = {R"("model": {"llama": {"num_hidden_layers": 4, "hidden_size": 256,
         "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2,
         "vocab_size": 32000}}, "batch_size": 32, "data": {"synthetic": {}, "sequence_length": 128})",
                "llama of 4 layers, 32 sequences of 128 tokens"},
     .on_cpu = {R"("model": {"llama": {"num_hidden_layers": 4, "hidden_size": 256,
         "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2,
         "vocab_size": 32000}}, "batch_size": 1, "data": {"synthetic": {}, "sequence_length": 128})",
                "llama of 4 layers, a sequence of 128 tokens"}},
}};

absl::StatusOr<v1::JobSpec> TrialJob(const char* members, const std::string& optimizer) {
  return ParseJob(absl::StrFormat(R"({%s, "optimizer": %s, "strategy": {"single": {"steps": 1}},
                                      "evaluation": {"holdout": 0}})",
                                  members, optimizer));
}

// A job's model with some batches of its data.
class TrialLearner {
 public:
  static absl::StatusOr<TrialLearner> Create(v1::JobSpec job, const Execution& execution,
                                             uint32_t batches) {
    job.mutable_data()->mutable_synthetic()->set_samples(batches * job.batch_size());
    TrialLearner made;
    ASSIGN_OR_RETURN(made.workload_, LoadWorkload(job, {}, 0, [] {}));
    ASSIGN_OR_RETURN(std::unique_ptr<Model> model, MakeModel({.spec = job,
                                                              .data = made.workload_.summary,
                                                              .device = execution.device,
                                                              .operators = execution.operators}));
    made.learner_ = std::make_unique<Learner>(job, v1::Column(), execution, std::move(model));
    made.indices_.resize(job.batch_size());
    return made;
  }

  Learner& learner() { return *learner_; }
  // Call this after some steps. If there was no memory to record in, they have shown nothing about
  // replays.
  absl::Status CheckRecorded(const Execution& execution) const {
    if (execution.recorder == nullptr || learner_->has_recording()) return absl::OkStatus();
    return OutOfMemory("a step could not be recorded");
  }
  size_t batch_size() const { return indices_.size(); }

  // Valid until the next call.
  Selection NextBatch() {
    const Samples& samples = workload_.data.train;
    std::iota(indices_.begin(), indices_.end(), steps_ * indices_.size() % samples.size());
    return {samples, indices_, ++steps_};
  }

 private:
  Workload workload_;
  std::unique_ptr<Learner> learner_;
  std::vector<uint32_t> indices_;
  uint64_t steps_ = 0;
};

// From its usual starting weights, ResNet-50 magnifies rounding until two right answers have little
// in common. So its residual branches are scaled down, as they are in a trained network. Each
// channel is also shifted well to one side of its ReLU, where rounding seldom takes it to the
// other.
void SteadyBatchNorms(const State& model) {
  const c10::NoGradGuard no_grad;
  // A layer's tensors are its scale, its shift and then its running mean.
  for (size_t i = 2; i < model.size(); ++i) {
    if (!model[i].name.ends_with(".running_mean")) continue;
    const double scale = model[i].name.ends_with(".bn3.running_mean") ? 0.1 : 1;
    model[i - 2].value.fill_(scale);
    model[i - 1].value.fill_(4 * scale).slice(0, 1, std::nullopt, 2).neg_();
  }
}

// What an error in tensor `i` is measured against. The next norm can cancel nearly all of the
// gradient of a norm's shift, so that is taken to be as large as the gradient of its scale.
double SizeOf(const State& tensors, size_t i) {
  const auto norm = [&](size_t j) { return tensors[j].value.to(at::kFloat).norm().item<double>(); };
  const bool shift = tensors[i].name.ends_with(".bias") && tensors[i - 1].value.dim() == 1;
  return shift ? std::max(norm(i), norm(i - 1)) : norm(i);
}

at::Tensor DrainedStep(Learner& learner, const Selection& batch) {
  std::vector<at::Tensor> copies(learner.parameters().size());
  at::Tensor loss = learner.ComputeGradients(batch, [&](size_t i, const at::Tensor& gradient) {
    copies[i] = at::empty_like(learner.parameters()[i]).copy_(gradient);
  });
  for (size_t i = 0; i < copies.size(); ++i) learner.parameters()[i].mutable_grad() = copies[i];
  learner.ApplyGradients();
  return loss;
}

double Relative(double distance, double size) {
  if (!std::isfinite(distance)) return std::numeric_limits<double>::infinity();
  return distance == 0 ? 0 : distance / size;
}

}  // namespace

std::span<const TrialModel> TrialModels() { return kTrialModels; }

absl::StatusOr<v1::JobSpec> ComparedJob(const TrialModel& model) {
  return TrialJob(model.compared,
                  absl::StrFormat(R"({"sgd": {"lr": %g, "momentum": 0.9}})", model.rate));
}

absl::StatusOr<TrialOutcome> TakeTrialSteps(const TrialModel& model, const Execution& execution) {
  ASSIGN_OR_RETURN(const v1::JobSpec job, ComparedJob(model));
  ASSIGN_OR_RETURN(TrialLearner trial, TrialLearner::Create(job, execution, kComparedSteps));
  Learner& learner = trial.learner();
  SteadyBatchNorms(learner.model_state());
  TrialOutcome outcome;
  for (int step = 0; step < kComparedSteps; ++step) {
    const Selection batch = trial.NextBatch();
    const at::Tensor loss = model.drained ? DrainedStep(learner, batch) : learner.Step(batch);
    outcome.losses.push_back(loss.item<double>());
  }
  RETURN_IF_ERROR(trial.CheckRecorded(execution));
  State kept = Joined(learner.optimizer().state(), learner.model_state());
  std::erase_if(kept, [](const NamedTensor& t) { return t.role == v1::TENSOR_ROLE_PARAMETER; });
  outcome.tensors = CopyToHost(kept);
  return outcome;
}

internal::Difference DifferenceOf(const TrialOutcome& outcome, const TrialOutcome& baseline) {
  internal::Difference worst;
  for (size_t step = 0; step < baseline.losses.size(); ++step) {
    const double loss = baseline.losses[step];
    worst.set_loss(std::max(worst.loss(), Relative(std::abs(outcome.losses[step] - loss), loss)));
  }
  for (size_t i = 0; i < baseline.tensors.size(); ++i) {
    const at::Tensor wanted = baseline.tensors[i].value.to(at::kFloat);
    const double distance = Relative(outcome.tensors[i].value.sub(wanted).norm().item<double>(),
                                     SizeOf(baseline.tensors, i));
    if (distance <= worst.gradient()) continue;
    std::string_view name = baseline.tensors[i].name;
    const bool gradient = absl::ConsumePrefix(&name, Optimizer::StateName("momentum_buffer", ""));
    worst.set_gradient(distance);
    worst.set_parameter(absl::StrCat(gradient ? "the gradient of " : "", name));
  }
  return worst;
}

absl::Status TimeTrial(const TrialModel& model, const Execution& execution,
                       internal::Trial& trial) {
  const TrialModel::Timed& timed = execution.device.is_cpu() ? model.on_cpu : model.on_gpu;
  ASSIGN_OR_RETURN(const v1::JobSpec job, TrialJob(timed.job, R"({"adamw": {"lr": 1e-4}})"));
  ASSIGN_OR_RETURN(TrialLearner subject, TrialLearner::Create(job, execution, 2));
  const auto time_of = [&](int64_t steps) {
    const absl::Time start = MonotonicNow();
    at::Tensor loss;
    for (int64_t step = 0; step < steps; ++step) loss = subject.learner().Step(subject.NextBatch());
    loss.item();  // Waits for a GPU to finish.
    return MonotonicNow() - start;
  };
  time_of(execution.recorder == nullptr ? 1 : kComparedSteps - 1);
  RETURN_IF_ERROR(subject.CheckRecorded(execution));
  // The best of several stretches, since other processes can only slow one down.
  constexpr int kStretches = 3;
  absl::Duration step = time_of(1);
  const int64_t steps = std::max<int64_t>(1, kTimedFor / kStretches / step);
  for (int stretch = 1; stretch < kStretches; ++stretch)
    step = std::min(step, time_of(steps) / steps);
  trial.set_samples_per_second(static_cast<double>(subject.batch_size()) /
                               absl::ToDoubleSeconds(step));
  trial.set_timed(timed.description);
  return absl::OkStatus();
}

}  // namespace regatta
