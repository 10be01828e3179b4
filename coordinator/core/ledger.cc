#include "coordinator/core/ledger.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/evaluation.h"
#include "common/job/traits.h"
#include "coordinator/core/clients.h"
#include "coordinator/core/next_tasks.h"

namespace regatta {
namespace {

// The `balanced` partition is suggested when a round reaches all three of these limits.
constexpr double kIdleShareForAdvice = 0.25;
constexpr double kSpeedRatioForAdvice = 1.5;
constexpr double kRoundSecondsForAdvice = 0.5;

// Whether a multiple of `every` lies in (from, to].
bool Passes(uint64_t every, uint64_t from, uint64_t to) {
  return every > 0 && to / every > from / every;
}

v1::RoundMetrics MetricsOf(const v1::JobSpec& spec, const std::vector<Outcome>& outcomes,
                           const v1::TaskResult* summed) {
  v1::RoundMetrics metrics;
  MetricSums total;
  if (summed != nullptr) {
    metrics.set_samples(summed->samples());
    total = SumsOf(spec, *summed);
  }
  for (const Outcome& outcome : outcomes) {
    const uint64_t samples = outcome.result.samples();
    const MetricSums own = SumsOf(spec, outcome.result);
    v1::UpdateMetrics& update = *metrics.add_updates();
    update.set_shard(outcome.shard);
    update.set_worker(outcome.worker);
    update.set_samples(samples);
    update.set_train_loss(LossAmong(FiguresOf(own)));
    update.mutable_ranges()->Assign(outcome.ranges.begin(), outcome.ranges.end());
    update.set_bytes_sent(outcome.result.bytes_sent());
    metrics.set_samples(metrics.samples() + samples);
    // Training has only means, which always add up.
    AddMetrics(own, total).IgnoreError();
  }
  NamedFigures figures = FiguresOf(total);
  metrics.set_train_loss(LossAmong(figures));
  // Only the user's own code has its loss among its named figures.
  if (!RunsUserCode(spec)) figures.erase(kLossMetric);
  *metrics.mutable_train_metrics() = std::move(figures);
  return metrics;
}

// Copies into `next` what the scripts reported with their updates: a request to stop, and which
// schedulers step with every batch.
void HeedScript(const std::vector<Outcome>& outcomes, Progress& next) {
  std::set<uint32_t> schedulers(next.batch_schedulers().begin(), next.batch_schedulers().end());
  for (const Outcome& outcome : outcomes) {
    next.set_stopped(next.stopped() || outcome.result.stop());
    schedulers.insert(outcome.result.batch_schedulers().begin(),
                      outcome.result.batch_schedulers().end());
  }
  next.mutable_batch_schedulers()->Assign(schedulers.begin(), schedulers.end());
}

// Whether updates are weighted by their shards' rows, rather than by the samples trained. Shares of
// one stream are weighted by samples. So are all shards if any worker does not report its rows,
// since the two measures cannot be mixed.
bool WeighsByRows(const Plan& plan, const std::vector<Outcome>& outcomes) {
  return !plan.one_stream && std::ranges::all_of(outcomes, [](const Outcome& outcome) {
    return !outcome.upload || outcome.result.shard_samples() > 0;
  });
}

// Adds the round to each worker's figures. Gives the share of their time that they idled.
double CreditWorkers(const std::vector<Outcome>& outcomes, double seconds, Progress& progress) {
  std::map<std::string_view, std::pair<uint64_t, double>> work;
  for (const Outcome& outcome : outcomes) {
    auto& [samples, busy] = work[outcome.worker];
    samples += outcome.result.samples();
    busy += absl::ToDoubleSeconds(outcome.busy);
  }
  double all_idle = 0;
  for (v1::JobWorker& worker : *progress.mutable_workers()) {
    const auto found = work.find(worker.id());
    if (found == work.end()) continue;
    const double idle = std::max(0.0, seconds - found->second.second);
    worker.set_samples(worker.samples() + found->second.first);
    worker.set_idle_seconds(worker.idle_seconds() + idle);
    all_idle += idle;
  }
  return all_idle / (seconds * static_cast<double>(work.size()));
}

bool StoppedUntrained(const Outcome& outcome) {
  const v1::TaskResult& result = outcome.result;
  return result.stop() &&
         (!outcome.upload || (result.has_weight_per_sample() && result.weight_per_sample() == 0));
}

}  // namespace

std::string Advise(const Plan& plan, std::vector<double> speeds, double seconds,
                   double idle_share) {
  std::erase(speeds, 0);
  const double ratio = speeds.empty() ? 1 : std::ranges::max(speeds) / std::ranges::min(speeds);
  if (!plan.job().data().partition().has_strided() || plan.personalized() ||
      seconds < kRoundSecondsForAdvice || idle_share < kIdleShareForAdvice ||
      ratio < kSpeedRatioForAdvice) {
    return "";
  }
  return absl::StrFormat(
      "Workers idled for %.0f%% of the last round, as the fastest is %.1f times as fast as the "
      R"(slowest. With "partition": {"balanced": {}} in "data", shares follow speed.)",
      100 * idle_share, ratio);
}

Commit CommitOfInitialization(const Plan& plan, const v1::DataSummary& data,
                              const TaskGroup& group) {
  const v1::JobSpec& spec = plan.job();
  Commit commit;
  commit.spec = spec;
  commit.updates = {{.upload = group.Outcomes()[0].upload}};
  *commit.progress.mutable_data() = data;
  if (IsScript(spec) || spec.has_privacy()) commit.progress.set_train_loss(NAN);
  commit.progress.set_evaluation_due(plan.personalized() && spec.evaluation().every_rounds() > 0);
  return commit;
}

Commit CommitOfTraining(const Plan& plan, const Progress& base, const TaskGroup& group,
                        const Roster& roster, absl::Duration elapsed,
                        absl::Duration since_checkpoint, const v1::TaskResult* total) {
  const v1::JobSpec& spec = plan.job();
  std::vector<Outcome> outcomes = group.Outcomes();
  const std::vector<uint32_t> omitted = group.Omitted();
  // If every script stopped without training its share, drop the updates, so that the outer
  // optimiser's momentum does not move the model once more.
  if (plan.sync_every > 0 && std::ranges::all_of(outcomes, StoppedUntrained)) {
    for (Outcome& outcome : outcomes) outcome.upload = nullptr;
  }
  const uint64_t round = NextRound(plan, base);
  const double seconds = absl::ToDoubleSeconds(elapsed);
  Commit commit{.spec = spec,
                .base = base,
                .updates = {},
                .progress = base,
                .metrics = MetricsOf(spec, outcomes, total)};
  Progress& next = commit.progress;
  std::vector<double> speeds;
  const bool by_rows = WeighsByRows(plan, outcomes);
  for (const Outcome& outcome : outcomes) {
    if (outcome.upload) {
      const uint64_t rows = std::max<uint64_t>(outcome.result.shard_samples(), 1);
      commit.updates.push_back(
          {outcome.upload, by_rows ? rows : outcome.result.samples(), outcome.shard, rows});
      if (IsScript(spec) && outcome.result.has_weight_per_sample())
        commit.updates.back().weight_per_sample = outcome.result.weight_per_sample();
    }
    speeds.push_back(outcome.result.samples_per_second());
    next.set_bytes_sent(next.bytes_sent() + outcome.result.bytes_sent());
  }
  commit.metrics.set_round(round);
  commit.metrics.set_seconds(seconds);
  commit.metrics.mutable_omitted_shards()->Assign(omitted.begin(), omitted.end());

  next.set_round(round);
  next.set_samples(base.samples() + commit.metrics.samples());
  // The hub trains every sample that it deals, so the position is just the count of samples, with
  // none left over for later.
  if (plan.one_stream) next.mutable_position()->set_cursor(next.samples());
  next.set_train_seconds(base.train_seconds() + seconds);
  next.set_train_loss(commit.metrics.train_loss());
  *next.mutable_train_metrics() = commit.metrics.train_metrics();
  next.set_omitted_shards(base.omitted_shards() + omitted.size());
  for (const uint32_t shard : omitted) {
    next.mutable_omissions()->Resize(static_cast<int>(spec.workers().count()), 0);
    ++(*next.mutable_omissions())[static_cast<int>(shard)];
  }
  next.set_outer_steps(base.outer_steps() + (commit.updates.empty() ? 0 : 1));
  const std::vector<v1::JobWorker> workers = roster.Report(base);
  next.mutable_workers()->Assign(workers.begin(), workers.end());
  next.set_advice(Advise(plan, speeds, seconds, CreditWorkers(outcomes, seconds, next)));

  if (IsScript(spec)) HeedScript(outcomes, next);
  const bool last = next.stopped() || round == TotalRounds(plan);
  next.set_finish_due(last && IsScript(spec));
  // A client writes its own model out as it evaluates.
  next.set_evaluation_due((base.data().test_samples() > 0 || plan.personalized()) &&
                          (last || Passes(spec.evaluation().every_rounds(), base.round(), round)));
  const v1::Checkpoint& checkpoint = spec.checkpoint();
  if (last || Passes(checkpoint.every_rounds(), base.round(), round) ||
      (checkpoint.has_interval() && since_checkpoint >= FromProto(checkpoint.interval()))) {
    next.set_checkpoint_round(round);
  }
  if (plan.personalized()) AddClients(outcomes, commit);
  if (IsScript(spec)) AddShardStates(plan, outcomes, commit);
  return commit;
}

EvaluationSums SumEvaluation(const Plan& plan, const std::vector<Outcome>& evaluated) {
  EvaluationSums sums;
  for (const Outcome& outcome : evaluated)
    sums.Add(plan, outcome.shard, outcome.worker, outcome.result);
  return sums;
}

Progress AsLastRound(const Plan& plan, Progress progress) {
  progress.set_finish_due(IsScript(plan.job()));
  progress.set_checkpoint_round(progress.round());
  for (internal::ClientStates& states : *progress.mutable_clients())
    states.set_checkpointed(!states.names().empty());
  return progress;
}

Progress WithEvaluation(const Plan& plan, Progress progress, const EvaluationSums& sums) {
  progress.set_evaluation_due(false);
  if (sums.empty()) return progress;
  *progress.mutable_eval() = ResultOf(plan, sums, progress.round());
  if (progress.round() == 0) *progress.mutable_initial_eval() = progress.eval();
  if (JudgeEvaluation(progress)) MarkBest(progress, progress);
  return IsOutOfPatience(plan.job(), progress) ? AsLastRound(plan, std::move(progress)) : progress;
}

void DescribeProgress(const Plan& plan, const Progress& progress, v1::JobStatus& status) {
  status.set_total_rounds(LastRound(plan, progress));
  status.set_round(progress.round());
  status.set_evaluations_without_gain(progress.evaluations_without_gain());
  status.set_stopped_early(IsOutOfPatience(plan.job(), progress) &&
                           progress.round() < TotalRounds(plan, CountersOf(progress)));
  status.set_checkpoint_round(progress.checkpoint_round());
  status.set_samples(progress.samples());
  status.set_bytes_sent(progress.bytes_sent());
  status.set_train_seconds(progress.train_seconds());
  status.set_train_loss(progress.train_loss());
  *status.mutable_train_metrics() = progress.train_metrics();
  status.set_omitted_shards(progress.omitted_shards());
  status.set_short_steps(progress.short_steps());
  status.set_advice(progress.advice());
  *status.mutable_workers() = progress.workers();
  status.clear_last_commit_time();
  status.clear_eval();
  if (progress.round() > 0) *status.mutable_last_commit_time() = progress.commit_time();
  if (progress.has_eval()) *status.mutable_eval() = progress.eval();
  if (progress.has_initial_eval()) *status.mutable_initial_eval() = progress.initial_eval();
  status.clear_best_eval();
  if (progress.has_best_eval()) *status.mutable_best_eval() = progress.best_eval();
  *status.mutable_trust() = progress.trust();
  status.clear_left_out();
  for (int shard = 0; shard < progress.omissions_size(); ++shard) {
    if (progress.omissions(shard) == 0) continue;
    v1::OmittedShard& omitted = *status.add_left_out();
    omitted.set_shard(shard);
    omitted.set_rounds(progress.omissions(shard));
    if (plan.has_owners && shard < progress.owners_size())
      omitted.set_worker(progress.owners(shard));
  }
}

std::string DescribeCommit(const Plan& plan, const Commit& commit) {
  if (!commit.base) return "the starting weights are stored";
  const v1::RoundMetrics& metrics = commit.metrics;
  const std::string samples = plan.job().privacy().has_differential()
                                  ? ""
                                  : Counted(metrics.samples(), "sample") + " from ";
  std::string text = absl::StrFormat(
      "round %d of %d: %s%s in %.1f s", metrics.round(), LastRound(plan, commit.progress), samples,
      Counted(commit.updates.size(), IsMasked(plan.job()) ? "masked update" : "update"),
      metrics.seconds());
  if (const std::string figures = DescribeTraining(metrics.train_loss(), metrics.train_metrics());
      !figures.empty())
    text += ", training " + figures;
  if (!metrics.omitted_shards().empty()) {
    text += "; omitted shards " + absl::StrJoin(metrics.omitted_shards(), ", ");
  }
  return text;
}

}  // namespace regatta
