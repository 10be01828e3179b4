// The rules for combining one round's updates, a block of values at a time.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "regatta/v1/job.pb.h"

namespace regatta {

// The same stretch of one floating tensor in every update.
struct Block {
  size_t updates = 0;
  // Update i's values, valid until the next call. Call it exactly once for each i, in order.
  std::function<absl::StatusOr<std::span<const double>>(size_t i)> read;
  // The current global model's values.
  std::span<const double> global;
};

// Combines the updates' values into one block. The result depends only on the updates and their
// order.
class Aggregator {
 public:
  virtual ~Aggregator() = default;
  virtual absl::Status Combine(const Block& block, std::span<double> out) = 0;
};

// Returns the L2 distance of each update's parameters from the global model's. It reads every
// update through.
using MeasureDistances = std::function<absl::StatusOr<std::vector<double>>()>;

// How many of the smallest, and as many of the largest, of `updates` values a robust rule drops.
// This applies to buffers, and to parameters too unless the rule is `norm_clip`. Zero for the mean.
size_t DroppedAtEachEnd(const v1::Aggregator& settings, size_t updates);

// The mean of each value without its `dropped` smallest and largest. Two updates cannot outvote one
// another, so the global model then counts as a third.
std::unique_ptr<Aggregator> MakeTrimmedMean(size_t dropped);

// Makes the aggregator for parameters. `weights`, one per update, must not be negative and must
// have a positive sum. InvalidArgument if there are too few updates for the rule.
absl::StatusOr<std::unique_ptr<Aggregator>> MakeAggregator(const v1::Aggregator& settings,
                                                           std::vector<double> weights,
                                                           const MeasureDistances& measure);

}  // namespace regatta
