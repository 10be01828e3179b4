#include "worker/native/strategies/mesh_strategy.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/base/status_macros.h"
#include "engine/mesh/outer_steps.h"

namespace regatta {
namespace {

// The square of this loss is about the largest float.
constexpr double kLargestLoss = 1.8e19;

struct StrategyRow {
  bool (*suits)(const Plan& plan);
  std::unique_ptr<MeshStrategy> (*make)(const Plan& plan, Learner& learner);
};

// A plan gets the first strategy that suits it.
constexpr std::array<StrategyRow, 4> kMeshStrategies = {{
    {[](const Plan& plan) { return plan.alone; }, MakeLoneSteps},
    {[](const Plan& plan) { return plan.sharded; }, MakeFsdp},
    {[](const Plan& plan) { return plan.exchange == Exchange::kGradients; }, MakeDdp},
    {[](const Plan& plan) { return plan.exchange == Exchange::kChanges; }, MakeLocalSteps},
}};

}  // namespace

std::unique_ptr<MeshStrategy> MakeMeshStrategy(const Plan& plan, Learner& learner) {
  const auto* row = std::ranges::find_if(kMeshStrategies,
                                         [&](const StrategyRow& one) { return one.suits(plan); });
  TORCH_CHECK(row != kMeshStrategies.end(), "this worker has no mesh strategy for the job");
  return row->make(plan, learner);
}

TrainingWork RoundContext::Share() const {
  const ProgressTracker& tracker = session.tracker();
  const Plan& plan = session.plan();
  TrainingWork share{
      source, tracker.BatchesOf(session.attempt(), session.worker(), source.stream.epoch_size()),
      tracker.ScheduleAt(tracker.counters(), plan.job().optimizer().schedule().has_cosine())};
  share.gather_ahead = plan.steps_together() && !plan.alone;
  return share;
}

absl::Status AddTraining(const absl::StatusOr<v1::TaskResult>& trained, v1::Contribution& work) {
  RETURN_IF_ERROR(trained.status());
  // A gradient overflows an optimiser long before the loss overflows, so a huge loss is refused
  // too. Under `fsdp`, only the loss tells whose samples caused the overflow.
  if (!std::isfinite(trained->loss_sum()) || std::abs(trained->loss_sum()) > kLargestLoss)
    return NotFinite(/*own_fault=*/true);
  work.set_samples(work.samples() + trained->samples());
  work.set_loss_sum(work.loss_sum() + trained->loss_sum());
  work.set_precision(trained->precision());
  for (const auto& [name, sum] : trained->metrics())
    AddToMean(sum.sum(), sum.weight(), (*work.mutable_metrics())[name]);
  if (trained->samples() > 0) {
    work.set_busy_seconds(work.busy_seconds() +
                          static_cast<double>(trained->samples()) / trained->samples_per_second());
  }
  return absl::OkStatus();
}

void AddJoinedNorm(double norm_of_sum, int rank, v1::Contribution& work) {
  AddToMean(rank == 0 ? norm_of_sum : 0, static_cast<double>(work.samples()),
            (*work.mutable_metrics())[kGradientNormMetric]);
}

absl::Status MeshStrategy::Load(const Bundle& checkpoint, Group& /*group*/) {
  RETURN_IF_ERROR(LoadState(checkpoint, Committed()));
  Rewind();
  return absl::OkStatus();
}

absl::Status MeshStrategy::Save(const Sink& sink, Group& /*group*/) {
  const State committed = sink ? Committed() : State();
  for (size_t i = 0; i < committed.size(); ++i) RETURN_IF_ERROR(sink(i, committed[i].value));
  return absl::OkStatus();
}

absl::StatusOr<v1::TaskResult> MeshStrategy::Evaluate(Learner& learner, const EvaluationWork& work,
                                                      const LoopControl& control,
                                                      Group& /*group*/) {
  return regatta::Evaluate(learner, work, control);
}

}  // namespace regatta
