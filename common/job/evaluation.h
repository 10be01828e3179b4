// The figures of an evaluation, the same wherever they are worked out or shown.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "regatta/v1/hub.pb.h"
#include "regatta/v1/job.pb.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

struct EvaluationSums {
  uint64_t samples = 0;
  double loss = 0;
  std::optional<uint64_t> correct;
  std::vector<v1::ClientResult> clients;
  // The clients whose loss is NaN or infinite, and which are in none of the sums.
  uint32_t unsound = 0;

  // `Part` is a TaskResult or a Contribution.
  template <typename Part>
  void Add(const v1::JobSpec& job, uint32_t shard, const std::string& worker, const Part& part) {
    Add(job, shard, worker,
        {part.samples(),
         part.loss_sum(),
         part.has_correct() ? std::optional(part.correct()) : std::nullopt,
         {}});
  }
  void Add(const v1::JobSpec& job, uint32_t shard, const std::string& worker,
           const EvaluationSums& part);
  bool empty() const { return samples == 0 && unsound == 0; }
};

// `sums` is not empty. The loss is NaN if more clients' are than `workers.min` lets the job spare.
v1::EvalResult ResultOf(const v1::JobSpec& job, const EvaluationSums& sums, uint64_t round);

// Whether `eval` is of trained weights, and has a lower loss than `best`, which may be empty.
bool IsBetter(const v1::EvalResult& eval, const v1::EvalResult& best);

// Whether a mesh has stored this round only for being its best so far.
bool IsUnscheduled(const v1::JobSpec& job, const v1::MeshProgress& progress);

// Why a job with this last evaluation has not succeeded. Empty if it has.
std::string WhyUnsound(const v1::EvalResult& eval);

// What the job's result lacks, such as "shard 1 (clinic-b) had no part in 3 rounds". Empty if
// nothing.
std::string DescribeLeftOut(const v1::JobStatus& status);

// "accuracy 98.50%" or "perplexity 12.30".
std::string DescribeScore(const v1::EvalResult& eval);
std::string DescribeScore(const v1::ClientResult& client);
// "round 3: accuracy 98.50%, loss 0.0451 on 10000 test samples".
std::string DescribeEvaluation(const v1::EvalResult& eval);

}  // namespace regatta
