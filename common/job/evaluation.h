// The figures of an evaluation, the same wherever they are worked out or shown.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/job/best_round.h"
#include "common/job/metric_sums.h"
#include "common/job/plan.h"
#include "regatta/v1/hub.pb.h"
#include "regatta/v1/job.pb.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

// All of a result's figures as named sums. A script gives only named sums, and an external model
// may do the same. A built-in model has its loss and accuracy in separate fields, which are added
// here.
MetricSums SumsOf(const v1::JobSpec& job, const v1::TaskResult& result);

struct EvaluationSums {
  uint64_t samples = 0;
  MetricSums metrics;
  v1::OutputCounts outputs;
  std::vector<v1::ClientResult> clients;
  // The clients whose loss is NaN or infinite, and which are in none of the sums.
  uint32_t unsound = 0;
  // Not OK if the parts cannot be added up.
  absl::Status fit;

  void Add(const Plan& plan, uint32_t shard, const std::string& worker, const v1::TaskResult& part);
  // Adds the sum over all the sites, as secure aggregation gives it. It counts as no client's
  // result.
  void AddTotal(const v1::JobSpec& job, const v1::TaskResult& total);
  bool empty() const { return samples == 0 && unsound == 0; }
};

// False if a script gave only figures other than a loss. `Result` is an EvalResult or a
// ClientResult. A result that an earlier release stored has a loss, and no named figures.
template <typename Result>
bool HasLoss(const Result& result) {
  return result.metrics().empty() || result.metrics().contains(kLossMetric);
}

// `sums` must not be empty. The loss is NaN if more clients have a NaN loss than `workers.min` lets
// the job spare.
v1::EvalResult ResultOf(const Plan& plan, const EvaluationSums& sums, uint64_t round);

// Whether a mesh has stored this round only for being its best so far.
bool IsUnscheduled(const v1::JobSpec& job, const v1::MeshProgress& progress);

// Why a job with this last evaluation has not succeeded. Empty if it has.
std::string WhyUnsound(const v1::EvalResult& eval);

// What the job's result lacks, such as "shard 1 (clinic-b) had no part in 3 rounds". Empty if
// nothing.
std::string DescribeLeftOut(const v1::JobStatus& status);

// "epsilon 2.94 at delta 1e-05, after 50 rounds".
std::string DescribeSpent(const v1::PrivacySpent& spent);

// "accuracy 98.50%" or "perplexity 12.30".
std::string DescribeScore(const v1::EvalResult& eval);
std::string DescribeScore(const v1::ClientResult& client);
// "accuracy 98.50%, loss 0.0451, f1 0.9712".
std::string DescribeFigures(const v1::EvalResult& eval);
// "f1 0.9712": the figures that have no field of their own in the message. Empty if there are none.
std::string DescribeOtherFigures(const v1::EvalResult& eval);
std::string DescribeOtherFigures(const v1::ClientResult& client);
// "loss 0.0451, lr 0.001". Empty if nothing was logged.
std::string DescribeTraining(double loss, const NamedFigures& figures);
// "round 3: accuracy 98.50%, loss 0.0451 on 10000 test samples".
std::string DescribeEvaluation(const v1::EvalResult& eval);

}  // namespace regatta
