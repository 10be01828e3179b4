#include "common/job/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/job/deal.h"

namespace regatta {

StepSpan StepsOf(const Plan& plan, const JobCounters& so_far, uint64_t to_round,
                 uint64_t shard_size) {
  const v1::JobSpec& job = plan.job();
  const auto real = [](uint64_t count) { return static_cast<double>(count); };
  const uint64_t size = so_far.epoch_size;
  if (plan.epochs > 0) {
    const uint64_t per_step = uint64_t{job.batch_size()} * job.workers().count();
    const uint64_t per_epoch = StepsPerEpoch(job, size);
    const double step = IsLocal(job) ? real(so_far.round)
                                     : real(so_far.samples / size * per_epoch) +
                                           real(so_far.samples % size) / real(per_step);
    return {step, step + 1, real(plan.epochs * per_epoch)};
  }
  if (IsBalanced(job)) shard_size = DivideRoundingUp(size, job.workers().count());
  const RoundWork& work = plan.work;
  const double per_round =
      real(work.steps + work.epochs * DivideRoundingUp(shard_size, job.batch_size()));
  // An extra round, for samples that are still owed at the end, uses the last round's learning
  // rates.
  const uint64_t total = TotalRounds(plan);
  return {real(std::min(so_far.round, total - 1)) * per_round,
          real(std::min(to_round, total)) * per_round, real(total) * per_round};
}

double PeakRate(const v1::Optimizer& optimizer) {
  return std::max({optimizer.sgd().lr(), optimizer.adam().lr(), optimizer.adamw().lr()});
}

double RateAt(const v1::Optimizer& optimizer, const StepSpan& span, double progress) {
  const v1::Schedule& schedule = optimizer.schedule();
  const double peak = PeakRate(optimizer);
  const double step = std::lerp(span.begin, span.end, progress);
  const double warmup =
      std::max(schedule.constant().warmup_steps(), schedule.cosine().warmup_steps());
  if (step < warmup) return peak * step / warmup;
  if (!schedule.has_cosine()) return peak;
  const double fallen = std::min(1.0, (step - warmup) / std::max(1.0, span.total - warmup));
  return std::lerp(schedule.cosine().min_lr(), peak, (1 + std::cos(std::numbers::pi * fallen)) / 2);
}

}  // namespace regatta
