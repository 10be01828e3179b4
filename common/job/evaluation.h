// The figures of an evaluation, the same wherever they are worked out or shown.
#pragma once

#include <cstdint>
#include <string>

#include <optional>
#include <vector>
#include "regatta/v1/job.pb.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

struct EvaluationSums {
  uint64_t samples = 0;
  double loss = 0;
  std::optional<uint64_t> correct;
  std::vector<v1::ClientResult> clients;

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
};

// There must be samples.
v1::EvalResult ResultOf(const v1::JobSpec& job, const EvaluationSums& sums, uint64_t round);

// "accuracy 98.50%" or "perplexity 12.30".
std::string DescribeScore(const v1::EvalResult& eval);
std::string DescribeScore(const v1::ClientResult& client);
// "round 3: accuracy 98.50%, loss 0.0451 on 10000 test samples".
std::string DescribeEvaluation(const v1::EvalResult& eval);

}  // namespace regatta
