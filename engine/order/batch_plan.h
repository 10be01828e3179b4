#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/plan.h"

namespace regatta {

// One optimiser step's positions in a SampleStream.
struct PlannedBatch {
  uint64_t begin = 0;
  uint64_t end = 0;
  // How much of the task is done before it, from 0 to 1.
  double progress = 0;
};

// Gives a task's batches in turn, then nothing.
using BatchPlan = std::function<absl::StatusOr<std::optional<PlannedBatch>>()>;

// For a fixed shard of `shard_size` samples. No batch spans two epochs, so an epoch's last may be
// short, and a round of steps begins where the rounds before it would have stopped.
BatchPlan FixedPlan(const Plan& plan, uint64_t from_round, uint64_t round, uint64_t shard_size);

// Where such a shard stands in its stream after that round.
uint64_t PositionAfter(const Plan& plan, uint64_t round, uint64_t shard_size);

// For a share of a deal: its ranges, a batch at a time.
BatchPlan RangesPlan(std::vector<v1::SampleRange> ranges, uint64_t batch_size);

}  // namespace regatta
