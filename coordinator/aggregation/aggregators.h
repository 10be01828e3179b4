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

// Its result depends only on the updates and their order.
class Aggregator {
 public:
  virtual ~Aggregator() = default;
  virtual absl::Status Combine(const Block& block, std::span<double> out) = 0;
};

// The L2 distance of each update's parameters from the global model's. It reads them all.
using MeasureDistances = std::function<absl::StatusOr<std::vector<double>>()>;

// Under a rule that withstands a bad update: how many of `updates` values are dropped at each end
// of a buffer, and unless it is `norm_clip` of a parameter too. Zero for the mean.
size_t DroppedAtEachEnd(const v1::Aggregator& settings, size_t updates);

// The mean of each value without its `dropped` smallest and largest. Two updates cannot outvote one
// another, so the global model then counts as a third.
std::unique_ptr<Aggregator> MakeTrimmedMean(size_t dropped);

// For parameters. `weights`, one per update, are not negative and have a positive sum.
// InvalidArgument if there are too few for the rule.
absl::StatusOr<std::unique_ptr<Aggregator>> MakeAggregator(const v1::Aggregator& settings,
                                                           std::vector<double> weights,
                                                           const MeasureDistances& measure);

}  // namespace regatta
