#include "common/job/plan.h"

#include <algorithm>

#include "common/job/deal.h"
#include "common/job/strategy.h"

namespace regatta {

Plan::Plan(const v1::JobSpec& job)
    : spec(std::make_shared<v1::JobSpec>(job)), shards_per_round(job.workers().count()) {
  if (const StrategyDefinition* strategy = StrategyOf(job)) strategy->compile(job, *this);
  const bool deals_each_round = steps_together() || exchange == Exchange::kChanges;
  one_stream = IsBalanced(job) || (!IsLocal(job) && deals_each_round);
  has_owners = IsLocal(job) || personalized();
  hub_keeps_shard_states = IsScript(job) && !IsLocal(job) && !mesh;
  shard_state_travels = hub_keeps_shard_states &&
                        (exchange != Exchange::kChanges || SeatsOf(job) < job.workers().count());
  joined_batch_shrinks = job.model().has_script() && steps_together() && !IsBalanced(job) &&
                         !IsLocal(job) && !job.has_micro_batch_size();
}

uint64_t TotalRounds(const Plan& plan, const JobCounters& so_far) {
  if (plan.epochs == 0) return std::max(plan.rounds, so_far.round + (so_far.owes ? 1 : 0));
  const v1::JobSpec& job = plan.job();
  const uint64_t size = so_far.epoch_size;
  if (size == 0 || so_far.samples / size >= plan.epochs) return so_far.round;
  // No other site can make up for the rows of one that is absent.
  if (IsLocal(job)) return std::max(so_far.round, plan.epochs * StepsPerEpoch(job, size));
  const uint64_t step = uint64_t{job.batch_size()} * job.workers().count();
  const uint64_t whole_epochs = plan.epochs - so_far.samples / size - 1;
  return so_far.round + DivideRoundingUp(size - so_far.samples % size, step) +
         whole_epochs * StepsPerEpoch(job, size);
}

void DescribeLength(const Plan& plan, v1::JobStatus& status) {
  const bool steps = plan.steps_together() || (plan.alone && plan.work.steps > 0);
  const char* otherwise = plan.alone ? "epoch" : "round";
  status.set_round_unit(steps ? "step" : otherwise);
  status.set_total_rounds(TotalRounds(plan));
  status.set_total_epochs(plan.epochs);
}

}  // namespace regatta
