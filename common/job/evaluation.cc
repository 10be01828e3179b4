#include "common/job/evaluation.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "common/job/traits.h"

namespace regatta {

v1::EvalResult ResultOf(const v1::JobSpec& job, const EvaluationSums& sums, uint64_t round) {
  const auto samples = static_cast<double>(sums.samples);
  v1::EvalResult eval;
  eval.set_loss(sums.loss / samples);
  if (IsLanguageModel(job)) {
    eval.set_perplexity(std::exp(eval.loss()));
  } else {
    eval.set_accuracy(static_cast<double>(sums.correct) / samples);
  }
  eval.set_samples(sums.samples);
  eval.set_round(round);
  return eval;
}

std::string DescribeScore(const v1::EvalResult& eval) {
  return eval.has_perplexity() ? absl::StrFormat("perplexity %.2f", eval.perplexity())
                               : absl::StrFormat("accuracy %.2f%%", 100 * eval.accuracy());
}

std::string DescribeEvaluation(const v1::EvalResult& eval) {
  return absl::StrFormat("round %d: %s, loss %.4f on %s", eval.round(), DescribeScore(eval),
                         eval.loss(), Counted(eval.samples(), "test sample"));
}

}  // namespace regatta
