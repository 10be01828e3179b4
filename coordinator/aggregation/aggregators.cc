#include "coordinator/aggregation/aggregators.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/status_macros.h"

namespace regatta {
namespace {

// The sum of weights[i] * update i, plus `rest` * the global model.
class WeightedSum final : public Aggregator {
 public:
  WeightedSum(std::vector<double> weights, double rest)
      : weights_(std::move(weights)), rest_(rest) {}

  absl::Status Combine(const Block& block, std::span<double> out) override {
    for (size_t i = 0; i < block.updates; ++i) {
      ASSIGN_OR_RETURN(const std::span<const double> values, block.read(i));
      const double weight = weights_[i];
      // A change that has overflowed is clipped to nothing, and zero times infinity is NaN.
      if (weight == 0) {
        if (i == 0) std::ranges::fill(out, 0);
      } else if (i == 0) {
        for (size_t j = 0; j < out.size(); ++j) out[j] = weight * values[j];
      } else {
        for (size_t j = 0; j < out.size(); ++j) out[j] += weight * values[j];
      }
    }
    if (rest_ > 0) {
      for (size_t j = 0; j < out.size(); ++j) out[j] += rest_ * block.global[j];
    }
    return absl::OkStatus();
  }

 private:
  std::vector<double> weights_;
  double rest_;
};

class TrimmedMean final : public Aggregator {
 public:
  explicit TrimmedMean(size_t dropped) : dropped_(dropped) {}

  absl::Status Combine(const Block& block, std::span<double> out) override {
    const size_t count = std::max(block.updates, 2 * dropped_ + 1);
    table_.resize(out.size() * count);
    for (size_t i = 0; i < count; ++i) {
      ASSIGN_OR_RETURN(const std::span<const double> values,
                       i < block.updates ? block.read(i) : block.global);
      for (size_t j = 0; j < out.size(); ++j) table_[j * count + i] = values[j];
    }
    for (size_t j = 0; j < out.size(); ++j) {
      const std::span<double> row = std::span(table_).subspan(j * count, count);
      std::ranges::sort(row);
      const std::span<double> kept = row.subspan(dropped_, count - 2 * dropped_);
      out[j] = std::accumulate(kept.begin(), kept.end(), 0.0) / static_cast<double>(kept.size());
    }
    return absl::OkStatus();
  }

 private:
  size_t dropped_;
  std::vector<double> table_;
};

// Lowers the largest weight to the second largest. A worker's count of rows is only a claim, and
// with this cap no worker outweighs all the others.
void CapLargestWeight(std::vector<double>& weights) {
  if (weights.size() < 2) return;
  std::vector<double> sorted = weights;
  std::ranges::sort(sorted);
  if (const double second = sorted[sorted.size() - 2]; second > 0)
    *std::ranges::max_element(weights) = second;
}

}  // namespace

size_t DroppedAtEachEnd(const v1::Aggregator& settings, size_t updates) {
  if (updates < 2) return 0;
  const size_t most = std::max<size_t>((updates - 1) / 2, 1);
  if (settings.has_median() || settings.has_norm_clip()) return most;
  if (!settings.has_trimmed_mean()) return 0;
  const double share = settings.trimmed_mean().trim() * static_cast<double>(updates);
  return std::clamp<size_t>(static_cast<size_t>(share + 1e-9), 1, most);
}

std::unique_ptr<Aggregator> MakeTrimmedMean(size_t dropped) {
  return std::make_unique<TrimmedMean>(dropped);
}

absl::StatusOr<std::unique_ptr<Aggregator>> MakeAggregator(const v1::Aggregator& settings,
                                                           std::vector<double> weights,
                                                           const MeasureDistances& measure) {
  if (settings.has_median() || settings.has_trimmed_mean()) {
    if (weights.size() > 1) return MakeTrimmedMean(DroppedAtEachEnd(settings, weights.size()));
    return absl::InvalidArgumentError(
        "only one shard of the round has samples, so the aggregator has nothing to compare it "
        "with. Give more shards samples, or use the mean.");
  }
  if (settings.has_norm_clip()) CapLargestWeight(weights);
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= total;
  double rest = 0;
  if (settings.has_norm_clip()) {
    // Shrinking a change moves that share of the update's weight to the global model.
    ASSIGN_OR_RETURN(const std::vector<double> distances, measure());
    for (size_t i = 0; i < weights.size(); ++i) {
      const double kept = std::min(1.0, settings.norm_clip().max_norm() / distances[i]);
      rest += weights[i] * (1 - kept);
      weights[i] *= kept;
    }
  }
  return std::make_unique<WeightedSum>(std::move(weights), rest);
}

}  // namespace regatta
