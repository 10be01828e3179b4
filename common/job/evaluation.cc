#include "common/job/evaluation.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"
#include "common/job/output_counts.h"
#include "common/job/traits.h"

namespace regatta {

namespace {

// `Result` is an EvalResult or a ClientResult.
template <typename Result>
Result ResultWith(const v1::JobSpec& job, uint64_t samples, NamedFigures figures) {
  Result result;
  result.set_samples(samples);
  result.set_loss(LossAmong(figures));
  if (IsLanguageModel(job)) {
    result.set_perplexity(std::exp(result.loss()));
    figures[kPerplexityMetric] = result.perplexity();
  }
  if (figures.contains(kAccuracyMetric)) result.set_accuracy(figures.at(kAccuracyMetric));
  *result.mutable_metrics() = std::move(figures);
  return result;
}

template <typename Result>
bool IsUnsound(const Result& result) {
  return HasLoss(result) && !std::isfinite(result.loss());
}

// In the order of their names.
void AppendFigures(const NamedFigures& figures, const std::vector<std::string_view>& except,
                   std::vector<std::string>& texts) {
  for (const auto& [name, value] : std::map<std::string, double>(figures.begin(), figures.end())) {
    if (std::ranges::count(except, name) == 0)
      texts.push_back(absl::StrFormat("%s %.4g", name, value));
  }
}

template <typename Result>
void AppendOtherFigures(const Result& result, std::vector<std::string>& texts) {
  AppendFigures(result.metrics(),
                {kLossMetric, kAccuracyMetric, result.has_perplexity() ? kPerplexityMetric : ""},
                texts);
}

template <typename Result>
std::string OtherFiguresOf(const Result& result) {
  std::vector<std::string> texts;
  AppendOtherFigures(result, texts);
  return absl::StrJoin(texts, ", ");
}

// Gives at least one text. The first is the score that DescribeScore shows.
template <typename Result>
std::vector<std::string> FigureTexts(const Result& result) {
  if (IsUnsound(result)) return {"loss NaN"};
  std::vector<std::string> texts;
  if (result.has_perplexity()) {
    texts.push_back(absl::StrFormat("perplexity %.2f", result.perplexity()));
  } else if (result.has_accuracy()) {
    texts.push_back(absl::StrFormat("accuracy %.2f%%", 100 * result.accuracy()));
  }
  if (HasLoss(result)) texts.push_back(absl::StrFormat("loss %.4f", result.loss()));
  AppendOtherFigures(result, texts);
  if (texts.empty()) texts.emplace_back("no figures");
  return texts;
}

}  // namespace

MetricSums SumsOf(const v1::JobSpec& job, const v1::TaskResult& result) {
  MetricSums sums(result.metrics().begin(), result.metrics().end());
  if (IsScript(job) || sums.contains(kLossMetric)) return sums;
  const auto samples = static_cast<double>(result.samples());
  AddToMean(result.loss_sum(), samples, sums[kLossMetric]);
  if (result.has_correct()) {
    AddToMean(static_cast<double>(result.correct()), samples * LabelsPerSample(job),
              sums[kAccuracyMetric]);
  }
  return sums;
}

void EvaluationSums::Add(const Plan& plan, uint32_t shard, const std::string& worker,
                         const v1::TaskResult& part) {
  const MetricSums sums = SumsOf(plan.job(), part);
  NamedFigures figures = FiguresOf(sums);
  if (plan.has_owners && !HasScarceClass(part.outputs()))
    AddFigures(plan.job(), part.outputs(), figures);
  auto own = ResultWith<v1::ClientResult>(plan.job(), part.samples(), std::move(figures));
  if (part.samples() == 0 || own.metrics().empty()) return;
  if (plan.has_owners && IsUnsound(own)) {
    ++unsound;
  } else {
    samples += part.samples();
    fit.Update(AddMetrics(sums, metrics));
    fit.Update(AddCounts(part.outputs(), outputs));
  }
  if (!plan.has_owners) return;
  own.set_shard(shard);
  own.set_worker(worker);
  clients.push_back(std::move(own));
}

void EvaluationSums::AddTotal(const v1::JobSpec& job, const v1::TaskResult& total) {
  samples += total.samples();
  fit.Update(AddMetrics(SumsOf(job, total), metrics));
  fit.Update(AddCounts(total.outputs(), outputs));
}

v1::EvalResult ResultOf(const Plan& plan, const EvaluationSums& sums, uint64_t round) {
  const v1::JobSpec& job = plan.job();
  NamedFigures figures = FiguresOf(sums.metrics);
  AddFigures(job, sums.outputs, figures);
  if (sums.samples == 0 || sums.unsound > job.workers().count() - job.workers().min())
    figures[kLossMetric] = NAN;
  auto eval = ResultWith<v1::EvalResult>(job, sums.samples, std::move(figures));
  eval.set_round(round);
  eval.set_judged_by(job.evaluation().best().metric());
  eval.set_higher_is_better(job.evaluation().best().mode() == "max");
  eval.mutable_clients()->Assign(sums.clients.begin(), sums.clients.end());
  return eval;
}

bool IsUnscheduled(const v1::JobSpec& job, const v1::MeshProgress& progress) {
  const uint64_t every = job.checkpoint().every_rounds();
  return progress.best_eval().round() == progress.round() && every > 0 &&
         progress.round() % every != 0;
}

std::string WhyUnsound(const v1::EvalResult& eval) {
  if (!IsUnsound(eval)) return "";
  const auto client = std::ranges::find_if(
      eval.clients(), [](const v1::ClientResult& one) { return IsUnsound(one); });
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
    if (IsUnsound(client))
      parts.push_back("the evaluation of " + name(client.shard(), client.worker()) + " is NaN");
  }
  if (!status.evaluation_withheld().empty()) {
    parts.push_back(absl::StrCat("an evaluation was withheld by ",
                                 absl::StrJoin(status.evaluation_withheld(), ", "),
                                 ", for too few rows"));
  }
  return absl::StrJoin(parts, "; ");
}

std::string DescribeSpent(const v1::PrivacySpent& spent) {
  return absl::StrFormat("epsilon %.4g at delta %g, after %s%s", spent.epsilon(), spent.delta(),
                         Counted(spent.rounds(), "round"),
                         spent.exhausted() ? ", and max_epsilon allows no more" : "");
}

std::string DescribeScore(const v1::EvalResult& eval) { return FigureTexts(eval)[0]; }
std::string DescribeScore(const v1::ClientResult& client) { return FigureTexts(client)[0]; }

std::string DescribeFigures(const v1::EvalResult& eval) {
  return absl::StrJoin(FigureTexts(eval), ", ");
}

std::string DescribeOtherFigures(const v1::EvalResult& eval) { return OtherFiguresOf(eval); }
std::string DescribeOtherFigures(const v1::ClientResult& client) { return OtherFiguresOf(client); }

std::string DescribeTraining(double loss, const NamedFigures& figures) {
  std::vector<std::string> texts;
  if (!std::isnan(loss)) texts.push_back(absl::StrFormat("loss %.4f", loss));
  AppendFigures(figures, {kLossMetric}, texts);
  return absl::StrJoin(texts, ", ");
}

std::string DescribeEvaluation(const v1::EvalResult& eval) {
  return absl::StrCat("round ", eval.round(), ": ", DescribeFigures(eval),
                      IsUnsound(eval) ? "" : " on " + Counted(eval.samples(), "test sample"));
}

}  // namespace regatta
