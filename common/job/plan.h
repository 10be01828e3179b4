// What a job's strategy and partition mean for the programs that run it. It is worked out once, so
// that no other code needs to know a strategy by its name.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "common/job/traits.h"

namespace regatta {

// What workers make of their samples, and the job combines.
enum class Exchange {
  // Each shard's trained weights, as under `single` and `fedavg`.
  kWeights,
  // Each client's shared tensors, which are mixed for each client, as under `personalized`.
  kClientWeights,
  // The changes of `sync_every` local steps, by optimisers that outlast the round.
  kChanges,
  // One step's gradients, so that a round is a step.
  kGradients,
};

// A Plan is cheap to copy.
struct Plan {
  // Any job will do, but a field is right only once the settings that it follows from are resolved.
  explicit Plan(const v1::JobSpec& job);

  const v1::JobSpec& job() const { return *spec; }
  bool steps_together() const { return exchange == Exchange::kGradients; }
  bool personalized() const { return exchange == Exchange::kClientWeights; }

  std::shared_ptr<const v1::JobSpec> spec;

  // The strategy sets these.
  Exchange exchange = Exchange::kWeights;
  // Replicas exchange tensors among themselves, and not through the coordinator.
  bool mesh = false;
  // Each replica holds only a share of the state.
  bool sharded = false;
  // There is one worker, whose optimiser lives as long as the job.
  bool alone = false;
  // The job's length: in rounds, or for gradients perhaps in epochs. The other is zero.
  uint64_t rounds = 0;
  uint64_t epochs = 0;
  // How much one shard trains in a round.
  RoundWork work;
  // The steps of a round under kChanges. Otherwise zero.
  uint32_t sync_every = 0;
  // How many of the shards train in a round.
  size_t shards_per_round = 0;
  // Those shards are drawn at random for each round.
  bool draws_shards = false;
  // What workers send is a change to the weights, which the job may compress.
  bool compressible = false;
  std::optional<v1::OuterOptimizer> outer_optimizer;

  // The remaining fields follow from those above, the model and the partition.
  // Workers train on positions of one stream of all the samples, and not on shards.
  bool one_stream = false;
  // A shard's work can be done only by the worker that first took its slot.
  bool has_owners = false;
  // The coordinator stores a shard state with each update of a script. It does not for a site,
  // whose state may hold its data and so stays on its disk.
  bool hub_keeps_shard_states = false;
  // The stored shard state is the script's whole state. Under kChanges the optimisers would triple
  // the traffic, so there the coordinator usually stores only a portable state without them, and
  // the whole state is on the worker's disk.
  bool shard_state_travels = false;
  // A step has fewer samples while a worker is missing, because a script cannot take more than its
  // own batch.
  bool joined_batch_shrinks = false;
};

// The value of the `round` counter at which the job ends. For a length in epochs that is zero
// before the data is known, and it rises whenever a step falls short of the joined batch. A job
// that owes samples after its last round takes another for them.
uint64_t TotalRounds(const Plan& plan, const JobCounters& so_far = {});

// Sets what a status says of the job's length before it has begun.
void DescribeLength(const Plan& plan, v1::JobStatus& status);

}  // namespace regatta
