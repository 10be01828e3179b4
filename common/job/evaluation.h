// The figures of an evaluation, the same wherever they are worked out or shown.
#pragma once

#include <cstdint>
#include <string>

#include "regatta/v1/job.pb.h"
#include "regatta/v1/status.pb.h"

namespace regatta {

struct EvaluationSums {
  uint64_t samples = 0;
  double loss = 0;
  uint64_t correct = 0;

  // `Part` is a TaskResult or a Contribution.
  template <typename Part>
  void Add(const Part& part) {
    samples += part.samples();
    loss += part.loss_sum();
    correct += part.correct();
  }
};

// There must be samples.
v1::EvalResult ResultOf(const v1::JobSpec& job, const EvaluationSums& sums, uint64_t round);

// "accuracy 98.50%" or "perplexity 12.30".
std::string DescribeScore(const v1::EvalResult& eval);
// "round 3: accuracy 98.50%, loss 0.0451 on 10000 test samples".
std::string DescribeEvaluation(const v1::EvalResult& eval);

}  // namespace regatta
