#include "worker/native/training/pass.h"

#include <ATen/Context.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "common/base/status_macros.h"
#include "worker/native/models/autocast.h"

namespace regatta {
namespace {

class NoHooks final : public StageHooks {
 public:
  void BeginTraining(bool /*last*/) override {}
  absl::Status AfterBackward(size_t /*stage*/) override { return absl::OkStatus(); }
};

// Gives the state of the device's random numbers, and sets it to `next` if that is defined.
at::Tensor SwapRandomState(at::Device device, const at::Tensor& next = {}) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  at::Tensor state = generator.get_state();
  if (next.defined()) generator.set_state(next);
  return state;
}

// `penalty` may be undefined. It counts as if it were part of each sample's loss.
void Propagate(const at::Tensor& root, const at::Tensor& gradient, const at::Tensor& penalty,
               double penalty_weight) {
  if (!penalty.defined()) return root.backward(gradient);
  torch::autograd::backward({root, penalty}, {gradient, penalty.new_full({}, penalty_weight)});
}

double BatchWeight(const Batch& batch, const PassOptions& options) {
  return options.weight * static_cast<double>(batch.inputs.size(0));
}

// With nothing to do between the stages, a single graph spares the cost of starting one for each
// stage.
at::Tensor WholePass(const Model& model, const Batch& batch, const PassOptions& options) {
  at::Tensor x = batch.inputs;
  {
    const Autocast autocast(x.device().type(), options.compute_type);
    for (const Model::Stage& stage : model.stages()) x = stage.run(x, options.mode);
  }
  const Objective objective = model.Score(x, batch.labels, options.weight, options.compute_type);
  Propagate(objective.root, objective.root_gradient, model.TakePenalty(),
            BatchWeight(batch, options));
  return objective.loss_sum;
}

// Gives each stage a graph of its own, and hands the gradient back from one to the next.
class StagedPass {
 public:
  StagedPass(const Model& model, const Batch& batch, const PassOptions& options, StageHooks& hooks)
      : model_(model), batch_(batch), options_(options), hooks_(hooks), flow_(batch.inputs) {}

  absl::StatusOr<at::Tensor> Run() {
    for (size_t stage = 0; stage <= last_; ++stage) {
      RETURN_IF_ERROR(hooks_.BeforeForward(stage));
      if (batch_.inputs.defined()) {
        Forward(stage);
      } else if (stage < last_) {
        hooks_.AfterForward(stage, /*saved=*/false);
      }
    }
    for (size_t stage = last_ + 1; stage-- > 0;) {
      RETURN_IF_ERROR(hooks_.BeforeBackward(stage));
      if (batch_.inputs.defined()) Backward(stage);
      RETURN_IF_ERROR(hooks_.AfterBackward(stage));
    }
    return loss_sum_;
  }

 private:
  struct Trace {
    at::Tensor input;
    // Either `output` holds the stage's graph, or `random_state` has what it takes to make the same
    // graph again.
    at::Tensor output = {};
    at::Tensor random_state = {};
    at::Tensor penalty = {};
  };

  void Forward(size_t index) {
    const Model::Stage& stage = model_.stages()[index];
    const bool dropped = options_.recompute && index < last_ && stage.backward_reads_weights;
    Trace& trace = traces_.emplace_back(index == 0 ? flow_ : flow_.detach().requires_grad_());
    if (dropped) trace.random_state = SwapRandomState(flow_.device());
    const c10::AutoGradMode with_graph(!dropped);
    const Autocast autocast(flow_.device().type(), options_.compute_type);
    flow_ = stage.run(trace.input, options_.mode);
    if (!dropped) trace.output = flow_;
    trace.penalty = model_.TakePenalty();
    if (index < last_) hooks_.AfterForward(index, !dropped && stage.backward_reads_weights);
  }

  void Backward(size_t index) {
    Trace trace = std::move(traces_.back());
    traces_.pop_back();
    const at::Device device = trace.input.device();
    if (index == last_) {
      const Objective objective =
          model_.Score(trace.output, batch_.labels, options_.weight, options_.compute_type);
      loss_sum_ = objective.loss_sum;
      trace.output = objective.root;
      flow_ = objective.root_gradient;
    } else if (!trace.output.defined()) {
      const at::Tensor later = SwapRandomState(device, trace.random_state);
      const Autocast autocast(device.type(), options_.compute_type);
      trace.output = model_.stages()[index].run(trace.input, Mode::kRepeat);
      SwapRandomState(device, later);
      trace.penalty = model_.TakePenalty();
    }
    // A frozen embedding has no graph.
    if (trace.output.requires_grad())
      Propagate(trace.output, flow_, trace.penalty, BatchWeight(batch_, options_));
    flow_ = trace.input.grad();
  }

  const Model& model_;
  const Batch& batch_;
  const PassOptions& options_;
  StageHooks& hooks_;
  const size_t last_ = model_.stages().size() - 1;
  std::vector<Trace> traces_;
  // Going forward, the output of the latest stage. Going backward, the gradient of the output of
  // the stage that comes next.
  at::Tensor flow_;
  at::Tensor loss_sum_;
};

}  // namespace

absl::StatusOr<at::Tensor> TrainingPass(const Model& model, const Batch& batch,
                                        const PassOptions& options) {
  if (options.hooks == nullptr && !options.recompute) return WholePass(model, batch, options);
  NoHooks none;
  return StagedPass(model, batch, options, options.hooks == nullptr ? none : *options.hooks).Run();
}

absl::StatusOr<at::Tensor> TrainingPasses(const Model& model, at::Device device, int64_t passes,
                                          const std::function<Batch(int64_t pass)>& micro_batch,
                                          const PassOptions& options) {
  at::Tensor total;
  PassOptions one = options;
  for (int64_t pass = 0; pass < passes; ++pass) {
    if (options.hooks != nullptr) options.hooks->BeginTraining(pass + 1 == passes);
    const double factor = pass < std::ssize(options.factors) ? options.factors[pass] : 1;
    one.weight = options.weight * factor;
    ASSIGN_OR_RETURN(at::Tensor loss, TrainingPass(model, micro_batch(pass), one));
    if (!loss.defined()) continue;
    if (factor != 1) loss = loss.mul(factor);
    total = total.defined() ? total.add(loss) : loss.to(at::kDouble);
  }
  return total.defined() ? total : at::zeros({}, at::TensorOptions(device).dtype(at::kDouble));
}

absl::StatusOr<Objective> EvaluationPass(const Model& model, const Batch& batch,
                                         StageHooks* hooks) {
  const c10::NoGradGuard no_grad;
  Objective objective;
  at::Tensor x = batch.inputs;
  for (size_t stage = 0; stage < model.stages().size(); ++stage) {
    if (hooks != nullptr) RETURN_IF_ERROR(hooks->BeforeForward(stage));
    if (x.defined()) x = model.stages()[stage].run(x, Mode::kEvaluate);
    if (x.defined() && stage + 1 == model.stages().size()) {
      objective = model.Score(x, batch.labels, std::nullopt, at::kFloat);
    }
    if (hooks != nullptr) hooks->AfterForward(stage, /*saved=*/false);
  }
  return objective;
}

}  // namespace regatta
