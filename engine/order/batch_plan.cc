#include "engine/order/batch_plan.h"

#include <algorithm>

#include "common/job/traits.h"

namespace regatta {

using NextBatch = absl::StatusOr<std::optional<PlannedBatch>>;

BatchPlan FixedPlan(const Plan& plan, uint64_t from_round, uint64_t round, uint64_t shard_size) {
  const uint64_t batch_size = plan.job().batch_size();
  const uint64_t per_epoch = DivideRoundingUp(shard_size, batch_size);
  const RoundWork work = plan.work;
  const uint64_t per_round = work.epochs * per_epoch + work.steps;
  const uint64_t first = from_round * per_round;
  const uint64_t last = round * per_round;
  return [=, step = first]() mutable -> NextBatch {
    if (step >= last || shard_size == 0) return std::nullopt;
    const uint64_t epoch_start = step / per_epoch * shard_size;
    const uint64_t begin = epoch_start + step % per_epoch * batch_size;
    const double progress = static_cast<double>(step++ - first) / static_cast<double>(last - first);
    return PlannedBatch{begin, std::min(begin + batch_size, epoch_start + shard_size), progress};
  };
}

uint64_t PositionAfter(const Plan& plan, uint64_t round, uint64_t shard_size) {
  const absl::StatusOr<std::optional<PlannedBatch>> next =
      FixedPlan(plan, round, round + 1, shard_size)();
  return next.value_or(std::nullopt).value_or(PlannedBatch()).begin;
}

BatchPlan RangesPlan(std::vector<v1::SampleRange> ranges, uint64_t batch_size) {
  uint64_t steps = 0;
  for (const v1::SampleRange& range : ranges) steps += DivideRoundingUp(SizeOf(range), batch_size);
  return [=, ranges = std::move(ranges), next = size_t{0}, done = 0.0]() mutable -> NextBatch {
    while (next < ranges.size() && ranges[next].begin() >= ranges[next].end()) ++next;
    if (next == ranges.size()) return std::nullopt;
    const uint64_t begin = ranges[next].begin();
    const uint64_t size = std::min(batch_size, SizeOf(ranges[next]));
    ranges[next].set_begin(begin + size);
    return PlannedBatch{begin, begin + size, done++ / static_cast<double>(steps)};
  };
}

}  // namespace regatta
