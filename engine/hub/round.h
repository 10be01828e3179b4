#pragma once

#include <cstdint>
#include <optional>

#include "engine/order/batch_plan.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

// The batches of one Train task. It does no I/O: under `balanced` it says which lease it wants, and
// is given the answer.
class Round {
 public:
  // `shard_size` is the length of an epoch in the task's stream of samples.
  Round(const Plan& plan, const v1::Task::Train& task, uint64_t shard_size);

  // The number of the lease that must come before the next batch, if one must.
  std::optional<uint32_t> WantedLease() const;
  void OnLease(const v1::LeaseResponse& lease);
  // Nothing at the end of the task, or while a lease is wanted.
  std::optional<PlannedBatch> Next();

  // The positions that the whole round covers in the stream of samples, over all the workers that
  // share the stream.
  const v1::SampleRange& span() const { return span_; }
  // The result of the batches so far: their samples, and the update's weight.
  v1::TaskResult Result() const;

 private:
  uint64_t batch_size_;
  // The shard's size. Zero where workers share one stream.
  uint64_t own_rows_;
  v1::SampleRange span_;
  // Empty under `balanced`.
  BatchPlan plan_;
  uint32_t leases_ = 0;
  // What is left of the last lease.
  PlannedBatch leased_;
  bool leases_ended_ = false;
  uint64_t samples_ = 0;
};

}  // namespace regatta
