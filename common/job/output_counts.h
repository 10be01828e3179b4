// The figures of `evaluation.metrics`. Workers count, and the figures come from the sum of all
// their counts, so they are those of the joined test data. The definitions are scikit-learn's.
#pragma once

#include <array>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "common/job/metric_sums.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

inline constexpr std::array<std::string_view, 4> kClassMetrics = {"auc", "f1", "precision",
                                                                  "recall"};
inline constexpr std::array<std::string_view, 3> kTargetMetrics = {"mae", "rmse", "r2"};

// With more classes, a worker's scores would not fit in a message.
inline constexpr uint32_t kMaxAucClasses = 512;

// Counts one worker's test samples.
class OutputCounter {
 public:
  // `job` must outlive it. Real labels are standardised by `target`.
  OutputCounter(const v1::JobSpec& job, v1::Column target);

  // Each takes one sample's outputs and its label. There are as many outputs for every sample.
  void AddClass(std::span<const float> outputs, int64_t label);
  void AddTargets(std::span<const float> outputs, std::span<const double> targets);

  v1::OutputCounts Finish() &&;

 private:
  struct Scores {
    std::vector<float> positives;
    std::vector<float> negatives;
  };

  void Count(size_t index, bool actual, bool predicted, double score);

  const v1::JobSpec& job_;
  v1::Column target_;
  bool wants_classes_;
  bool wants_scores_;
  v1::OutputCounts counts_;
  // By class.
  std::vector<Scores> scores_;
};

// Adds `part` to `total`. FailedPrecondition if the two have different numbers of outputs.
absl::Status AddCounts(const v1::OutputCounts& part, v1::OutputCounts& total);

// Whether some class has so few of these samples that a figure would tell of single ones.
bool HasScarceClass(const v1::OutputCounts& counts);

// Adds the job's `evaluation.metrics` to `figures`. There is no "auc" unless some class has both
// positive and negative samples.
void AddFigures(const v1::JobSpec& job, const v1::OutputCounts& counts, NamedFigures& figures);

}  // namespace regatta
