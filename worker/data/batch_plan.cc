#include "worker/data/batch_plan.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/job/traits.h"

namespace regatta {

using NextBatch = absl::StatusOr<std::optional<PlannedBatch>>;

BatchPlan FixedPlan(const v1::JobSpec& spec, const v1::Task::Train& task, uint64_t shard_size) {
  const uint64_t batch_size = spec.batch_size();
  const uint64_t per_epoch = DivideRoundingUp(shard_size, batch_size);
  const RoundWork work = WorkPerRound(spec);
  const uint64_t per_round = work.epochs * per_epoch + work.steps;
  const uint64_t first = task.from_round() * per_round;
  const uint64_t last = task.round() * per_round;
  return [=, step = first]() mutable -> NextBatch {
    if (step >= last || shard_size == 0) return std::nullopt;
    const uint64_t epoch_start = step / per_epoch * shard_size;
    const uint64_t begin = epoch_start + step % per_epoch * batch_size;
    const double progress = static_cast<double>(step++ - first) / static_cast<double>(last - first);
    return PlannedBatch{begin, std::min(begin + batch_size, epoch_start + shard_size), progress};
  };
}

BatchPlan LeasedPlan(uint64_t batch_size, LeaseCall lease) {
  return [batch_size, lease = std::move(lease), sequence = uint32_t{0},
          rest = PlannedBatch()]() mutable -> NextBatch {
    if (rest.begin >= rest.end) {
      ASSIGN_OR_RETURN(const v1::LeaseResponse next, lease(sequence++));
      rest = {next.range().begin(), next.range().end(), next.progress()};
      if (rest.begin >= rest.end) return std::nullopt;
    }
    PlannedBatch batch = rest;
    rest.begin = batch.end = std::min(rest.begin + batch_size, rest.end);
    return batch;
  };
}

}  // namespace regatta
