#include "common/job/evaluation.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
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
  if (!std::isfinite(result.loss())) return "loss NaN";
  if (result.has_perplexity()) return absl::StrFormat("perplexity %.2f", result.perplexity());
  return result.has_accuracy() ? absl::StrFormat("accuracy %.2f%%", 100 * result.accuracy())
                               : absl::StrFormat("loss %.4f", result.loss());
}

}  // namespace

void EvaluationSums::Add(const v1::JobSpec& job, uint32_t shard, const std::string& worker,
                         const EvaluationSums& part) {
  if (part.samples == 0) return;
  if (HasOwners(job) && !std::isfinite(part.loss)) {
    ++unsound;
  } else {
    samples += part.samples;
    loss += part.loss;
    if (part.correct) correct = correct.value_or(0) + *part.correct;
  }
  if (!HasOwners(job)) return;
  v1::ClientResult& client = clients.emplace_back(FiguresOf<v1::ClientResult>(job, part));
  client.set_shard(shard);
  client.set_worker(worker);
}

v1::EvalResult ResultOf(const v1::JobSpec& job, const EvaluationSums& sums, uint64_t round) {
  auto eval = FiguresOf<v1::EvalResult>(job, sums);
  if (sums.unsound > job.workers().count() - job.workers().min()) {
    eval.set_loss(NAN);
    if (eval.has_perplexity()) eval.set_perplexity(NAN);
  }
  eval.set_round(round);
  eval.mutable_clients()->Assign(sums.clients.begin(), sums.clients.end());
  return eval;
}

bool IsBetter(const v1::EvalResult& eval, const v1::EvalResult& best) {
  return eval.round() > 0 && std::isfinite(eval.loss()) &&
         (best.round() == 0 || eval.loss() < best.loss());
}

bool IsUnscheduled(const v1::JobSpec& job, const v1::MeshProgress& progress) {
  const uint64_t every = job.checkpoint().every_rounds();
  return progress.best_eval().round() == progress.round() && every > 0 &&
         progress.round() % every != 0;
}

std::string WhyUnsound(const v1::EvalResult& eval) {
  if (std::isfinite(eval.loss())) return "";
  const auto client = std::ranges::find_if(
      eval.clients(), [](const v1::ClientResult& one) { return !std::isfinite(one.loss()); });
  return absl::StrCat("the evaluation of round ", eval.round(), " is NaN or infinite",
                      client == eval.clients().end() ? "" : " on worker " + client->worker(),
                      ". Look for huge values in the test data, or lower the learning rate.");
}

std::string DescribeLeftOut(const v1::JobStatus& status) {
  const auto name = [](uint32_t shard, const std::string& worker) {
    return absl::StrCat("shard ", shard, worker.empty() ? "" : " (" + worker + ")");
  };
  std::vector<std::string> parts;
  for (const v1::OmittedShard& omitted : status.left_out()) {
    parts.push_back(absl::StrCat(name(omitted.shard(), omitted.worker()), " had no part in ",
                                 Counted(omitted.rounds(), "round")));
  }
  for (const v1::ClientResult& client : status.eval().clients()) {
    if (!std::isfinite(client.loss()))
      parts.push_back("the evaluation of " + name(client.shard(), client.worker()) + " is NaN");
  }
  if (!status.evaluation_withheld().empty()) {
    parts.push_back(absl::StrCat("an evaluation was withheld by ",
                                 absl::StrJoin(status.evaluation_withheld(), ", "),
                                 ", for too few rows"));
  }
  return absl::StrJoin(parts, "; ");
}

std::string DescribeScore(const v1::EvalResult& eval) { return Describe(eval); }
std::string DescribeScore(const v1::ClientResult& client) { return Describe(client); }

std::string DescribeEvaluation(const v1::EvalResult& eval) {
  if (!std::isfinite(eval.loss())) return absl::StrCat("round ", eval.round(), ": loss NaN");
  const bool scored = eval.has_perplexity() || eval.has_accuracy();
  return absl::StrFormat("round %d: %sloss %.4f on %s", eval.round(),
                         scored ? DescribeScore(eval) + ", " : "", eval.loss(),
                         Counted(eval.samples(), "test sample"));
}

}  // namespace regatta
