#include "common/job/evaluation.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "common/job/traits.h"

namespace regatta {

namespace {

// `Result` is an EvalResult or a ClientResult.
template <typename Result>
Result FiguresOf(const v1::JobSpec& job, const EvaluationSums& sums) {
  const auto samples = static_cast<double>(sums.samples);
  Result result;
  result.set_samples(sums.samples);
  result.set_loss(sums.loss / samples);
  if (IsLanguageModel(job)) result.set_perplexity(std::exp(result.loss()));
  if (sums.correct)
    result.set_accuracy(static_cast<double>(*sums.correct) / (samples * LabelsPerSample(job)));
  return result;
}

template <typename Result>
std::string Describe(const Result& result) {
  if (result.has_perplexity()) return absl::StrFormat("perplexity %.2f", result.perplexity());
  return result.has_accuracy() ? absl::StrFormat("accuracy %.2f%%", 100 * result.accuracy())
                               : absl::StrFormat("loss %.4f", result.loss());
}

}  // namespace

void EvaluationSums::Add(const v1::JobSpec& job, uint32_t shard, const std::string& worker,
                         const EvaluationSums& part) {
  if (part.samples == 0) return;
  samples += part.samples;
  loss += part.loss;
  if (part.correct) correct = correct.value_or(0) + *part.correct;
  if (!HasOwners(job)) return;
  v1::ClientResult& client = clients.emplace_back(FiguresOf<v1::ClientResult>(job, part));
  client.set_shard(shard);
  client.set_worker(worker);
}

v1::EvalResult ResultOf(const v1::JobSpec& job, const EvaluationSums& sums, uint64_t round) {
  auto eval = FiguresOf<v1::EvalResult>(job, sums);
  eval.set_round(round);
  eval.mutable_clients()->Assign(sums.clients.begin(), sums.clients.end());
  return eval;
}

std::string DescribeScore(const v1::EvalResult& eval) { return Describe(eval); }
std::string DescribeScore(const v1::ClientResult& client) { return Describe(client); }

std::string DescribeEvaluation(const v1::EvalResult& eval) {
  const bool scored = eval.has_perplexity() || eval.has_accuracy();
  return absl::StrFormat("round %d: %sloss %.4f on %s", eval.round(),
                         scored ? DescribeScore(eval) + ", " : "", eval.loss(),
                         Counted(eval.samples(), "test sample"));
}

}  // namespace regatta
