#include "worker/native/training/loops.h"

#include <ATen/ops/zeros.h>

#include <ctime>
#include <numeric>

#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "common/job/row_floor.h"
#include "common/job/traits.h"
#include "worker/native/data/watched_files.h"
#include "worker/native/training/duty_cycle.h"
#include "worker/native/training/snapshot.h"

namespace regatta {
namespace {

// Reports each batch, and rests as the duty cycle asks.
class Pacer {
 public:
  Pacer(const LoopControl& control, at::Device device)
      : control_(control),
        device_(device),
        cycle_(control.duty_cycle, MonotonicNow()),
        mark_(BusyClock()) {}

  // `result` is the batch's last tensor.
  absl::Status AfterBatch(double progress, const at::Tensor& result = {}) {
    if (control_.duty_cycle == 1) return control_.on_batch(progress, absl::ZeroDuration());
    if (result.defined()) result.item();  // Waits for a GPU to finish.
    absl::Status status =
        control_.on_batch(progress, cycle_.RestAfter(BusyClock() - mark_, MonotonicNow()));
    mark_ = BusyClock();
    return status;
  }

 private:
  // On a CPU, waiting for a core that others are using is not computing.
  absl::Duration BusyClock() const {
    timespec now{};
    clock_gettime(device_.is_cpu() ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &now);
    return absl::DurationFromTimespec(now);
  }

  const LoopControl& control_;
  at::Device device_;
  DutyCycle cycle_;
  absl::Duration mark_;
};

// Guesses the next batch, because asking the plan could lease samples. Batches are evenly spaced,
// so the guess is nearly always right. Returns nothing at the end of an epoch.
std::optional<PlannedBatch> GuessAfter(const PlannedBatch& batch, SampleSource& source) {
  const uint64_t last = std::exchange(source.last_begin, batch.begin).value_or(batch.begin);
  const uint64_t epoch_end =
      (batch.begin / source.stream.epoch_size() + 1) * source.stream.epoch_size();
  PlannedBatch next = batch;
  next.begin = last < batch.begin ? 2 * batch.begin - last : batch.end;
  next.end = std::min(epoch_end, next.begin + batch.end - batch.begin);
  return next.begin < epoch_end ? std::optional(next) : std::nullopt;
}

std::vector<uint32_t> EvaluationBatch(uint64_t begin, uint64_t end) {
  std::vector<uint32_t> indices(std::min(kEvaluationBatch, end - std::min(begin, end)));
  std::iota(indices.begin(), indices.end(), begin);
  return indices;
}

absl::Status Count(const at::Tensor& outputs, const Selection& batch, OutputCounter& counter) {
  const auto width = static_cast<size_t>(outputs.size(1));
  const std::span<const float> rows(outputs.data_ptr<float>(), outputs.numel());
  const std::span<const double> targets = batch.samples.targets;
  if (!targets.empty() && targets.size() != width * batch.samples.size()) {
    return absl::FailedPreconditionError(
        "evaluation.metrics: the module must give an output for each number of a label.");
  }
  for (size_t i = 0; const size_t index : batch.indices) {
    const std::span<const float> row = rows.subspan(i++ * width, width);
    if (targets.empty()) {
      counter.AddClass(row, batch.samples.labels[index]);
    } else {
      counter.AddTargets(row, targets.subspan(index * width, width));
    }
  }
  return absl::OkStatus();
}

}  // namespace

SampleSource::SampleSource(const Plan& plan, const Samples& all, const ShardSplit& split,
                           uint32_t shard)
    : samples(all),
      stream(plan.personalized() ? FirstIndices(all.size()) : split.IndicesOf(shard),
             plan.job().seed(), shard) {}

absl::StatusOr<v1::TaskResult> Train(Learner& learner, TrainingWork work,
                                     const LoopControl& control) {
  const bool read_loss = !work.unread_loss.defined();
  const at::Tensor loss_sum =
      read_loss ? at::zeros({}, at::TensorOptions(learner.device()).dtype(at::kDouble))
                : work.unread_loss;
  const at::Tensor steps_taken = at::zeros({}, at::kLong);
  learner.Anchor();
  learner.FollowSchedule(work.steps, 0);
  std::optional<Snapshot> snapshot;
  if (!work.snapshot_path.empty()) {
    State live = learner.InnerState();
    live.insert(live.end(), learner.model_state().begin(), learner.model_state().end());
    live.insert(live.end(), {{"task/loss_sum", loss_sum}, {"task/steps", steps_taken}});
    snapshot.emplace(work.snapshot_path, work.snapshot_key, std::move(live)).Restore();
  }

  // This drops any norms that are left from an earlier task that was cut short.
  if (read_loss) learner.TakeGradientNorm();
  v1::TaskResult result;
  Pacer pacer(control, learner.device());
  const absl::Time start = MonotonicNow();
  uint64_t samples = 0;
  uint64_t samples_now = 0;
  v1::MetricSum& rate = (*result.mutable_metrics())[kRateMetric];
  for (int64_t step = 0;; ++step) {
    ASSIGN_OR_RETURN(const std::optional<PlannedBatch> batch, work.plan());
    if (!batch) break;
    samples += batch->end - batch->begin;
    learner.FollowSchedule(work.steps, batch->progress);
    const auto size = static_cast<double>(batch->end - batch->begin);
    AddToMean(learner.rate() * size, size, rate);
    if (step < *steps_taken.data_ptr<int64_t>()) continue;  // The snapshot holds this step.
    samples_now += batch->end - batch->begin;

    const std::vector<uint32_t> indices = work.source.stream.Slice(batch->begin, batch->end);
    const Selection selection{work.source.samples, indices,
                              work.source.stream.SeedAt(batch->begin)};
    const std::optional<PlannedBatch> next = GuessAfter(*batch, work.source);
    const auto next_indices = [&] { return work.source.stream.Slice(next->begin, next->end); };
    const bool on_disk = work.source.samples.reader != nullptr;
    if (next && on_disk) {
      learner.Prefetch(
          {work.source.samples, next_indices(), work.source.stream.SeedAt(next->begin)},
          /*training=*/true);
    }
    ASSIGN_OR_RETURN(const at::Tensor loss,
                     work.step ? work.step(selection) : learner.Step(selection));
    loss_sum.add_(loss);
    if (next && !on_disk && work.gather_ahead && !learner.device().is_cpu())
      learner.GatherAhead({work.source.samples, next_indices()});
    ++*steps_taken.data_ptr<int64_t>();
    RETURN_IF_ERROR(CheckWatchedFiles());
    if (snapshot) snapshot->SaveIfDue();
    RETURN_IF_ERROR(pacer.AfterBatch(batch->progress, loss_sum));
  }
  result.set_samples(samples);
  if (read_loss) {
    result.set_loss_sum(loss_sum.item<double>());
    (*result.mutable_metrics())[kGradientNormMetric] = learner.TakeGradientNorm();
    WithholdGradientNorm(std::max(control.min_rows, 1U), result);
  }
  result.set_precision(learner.precision());
  if (samples_now > 0) {
    result.set_samples_per_second(static_cast<double>(samples_now) /
                                  absl::ToDoubleSeconds(MonotonicNow() - start));
  }
  return result;
}

absl::StatusOr<v1::TaskResult> Evaluate(Learner& learner, const EvaluationWork& work,
                                        const LoopControl& control) {
  const v1::SampleRange& range = work.range;
  const uint64_t end = std::min<uint64_t>(range.end(), work.samples.size());
  Pacer pacer(control, learner.device());
  // What earlier passes have left is no part of this evaluation.
  v1::TaskResult earlier;
  learner.model().TakeFigures(0, earlier);
  const std::unique_ptr<OutputCounter> counter = learner.MakeCounter();
  v1::TaskResult result;
  for (uint64_t begin = range.begin(); begin < end; begin += kEvaluationBatch) {
    if (control.cut_short && control.cut_short()) break;
    const std::vector<uint32_t> indices = EvaluationBatch(begin, end);
    learner.Prefetch({work.samples, EvaluationBatch(begin + kEvaluationBatch, end)},
                     /*training=*/false);
    const Selection batch{work.samples, indices};
    ASSIGN_OR_RETURN(const Learner::Score score,
                     work.score ? work.score(batch)
                                : learner.Evaluate(batch, learner.PassesFor(batch), nullptr));
    RETURN_IF_ERROR(CheckWatchedFiles());
    result.set_samples(result.samples() + indices.size());
    result.set_loss_sum(result.loss_sum() + score.loss_sum);
    if (score.correct) result.set_correct(result.correct() + *score.correct);
    if (counter && score.outputs.defined()) RETURN_IF_ERROR(Count(score.outputs, batch, *counter));
    RETURN_IF_ERROR(pacer.AfterBatch(static_cast<double>(result.samples()) /
                                     static_cast<double>(end - range.begin())));
  }
  learner.model().TakeFigures(static_cast<double>(result.samples()), result);
  if (counter) *result.mutable_outputs() = std::move(*counter).Finish();
  return result;
}

}  // namespace regatta
