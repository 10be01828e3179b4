#include "engine/hub/round.h"

#include <algorithm>

#include "common/job/deal.h"
#include "common/job/traits.h"

namespace regatta {

Round::Round(const Plan& plan, const v1::Task::Train& task, uint64_t shard_size)
    : batch_size_(plan.job().batch_size()),
      own_rows_(plan.one_stream ? 0 : shard_size),
      span_(task.span()) {
  if (!plan.one_stream) {
    plan_ = FixedPlan(plan, task.from_round(), task.round(), shard_size);
    span_ = MakeRange(PositionAfter(plan, task.from_round(), shard_size),
                      PositionAfter(plan, task.round(), shard_size));
  } else if (!IsBalanced(plan.job())) {
    plan_ = RangesPlan({task.ranges().begin(), task.ranges().end()}, batch_size_);
  }
}

std::optional<uint32_t> Round::WantedLease() const {
  if (plan_ || leases_ended_ || leased_.begin < leased_.end) return std::nullopt;
  return leases_;
}

void Round::OnLease(const v1::LeaseResponse& lease) {
  ++leases_;
  leased_ = {lease.range().begin(), lease.range().end(), lease.progress()};
  leases_ended_ = leased_.begin >= leased_.end;
}

std::optional<PlannedBatch> Round::Next() {
  std::optional<PlannedBatch> batch;
  if (plan_) {
    batch = plan_().value_or(std::nullopt);
  } else if (leased_.begin < leased_.end) {
    batch = leased_;
    leased_.begin = batch->end = std::min(leased_.begin + batch_size_, leased_.end);
  }
  if (batch) samples_ += batch->end - batch->begin;
  return batch;
}

v1::TaskResult Round::Result() const {
  v1::TaskResult result;
  result.set_samples(samples_);
  result.set_shard_samples(own_rows_);
  return result;
}

}  // namespace regatta
