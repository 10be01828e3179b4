#include "common/job/plan.h"

#include "common/job/deal.h"

namespace regatta {

Plan::Plan(const v1::JobSpec& job) : spec(std::make_shared<v1::JobSpec>(job)) {
  if (IsPersonalized(job)) exchange = Exchange::kClientWeights;
  if (SyncEvery(job) > 0) exchange = Exchange::kChanges;
  if (StepsTogether(job)) exchange = Exchange::kGradients;
  mesh = IsMesh(job);
  sharded = IsSharded(job);
  alone = job.strategy().has_single();
  epochs = EpochsTogether(job);
  rounds = TotalRounds(job);
  work = WorkPerRound(job);
  sync_every = SyncEvery(job);
  shards_per_round = ShardsPerRound(job);
  if (const v1::OuterOptimizer* outer = OuterOptimizerOf(job)) outer_optimizer = *outer;
  one_stream = SharesOneStream(job);
  has_owners = HasOwners(job);
  hub_keeps_shard_states = HubKeepsShardStates(job) && !mesh;
  shard_state_travels = ShardStateTravels(job) && !mesh;
  joined_batch_shrinks = IsScript(job) && steps_together() && !IsBalanced(job) && !IsLocal(job) &&
                         !job.has_micro_batch_size();
}

}  // namespace regatta
