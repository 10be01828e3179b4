// `fedavg`: each shard trains from the global weights, and the coordinator aggregates the results.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "common/job/deal.h"
#include "common/job/resolve.h"
#include "common/job/resolve_parts.h"
#include "common/job/strategy.h"

namespace regatta {
namespace {

void ResolveAggregator(const Section& aggregator) {
  const std::string kind = aggregator.Choose("mean");
  if (kind == "trimmed_mean") {
    aggregator.Enter(kind).Number("trim", 0.25, {.high = 0.5, .exclude_high = true});
  }
  if (kind == "norm_clip") {
    const Section clip = aggregator.Enter(kind);
    clip.Require(clip.Has("max_norm"), "max_norm", "is needed: the largest change to allow.");
    clip.Check("max_norm", kPositive);
  }
}

void ResolveFedAvg(const Section& fedavg, const v1::JobSpec& job) {
  const v1::Strategy::FedAvg& settings = job.strategy().fedavg();
  fedavg.Number("rounds", 1, kCount);
  if (fedavg.Has("local_steps")) {
    fedavg.Check("local_steps", kCount);
  } else {
    fedavg.Number("local_epochs", 1, kSize);
  }
  if (job.privacy().has_differential()) fedavg.Default("weighting", "uniform");
  fedavg.Word("weighting", {"samples", "uniform"});
  ResolveAggregator(fedavg.Enter("aggregator"));
  if (fedavg.Has("outer_optimizer")) {
    // With a rate of 1 and no momentum, SGD is plain averaging.
    ResolveOuterOptimizer(fedavg.Enter("outer_optimizer"), settings.outer_optimizer(), 1);
  }
  fedavg.Number("proximal_mu", 0, kNotNegative);
  fedavg.Number("fraction", 1, {.high = 1, .exclude_low = true});
  if (IsBalanced(job)) {
    fedavg.Require(settings.weighting() == "samples", "weighting",
                   "the balanced partition gives unequal shares, so it must be \"samples\".");
    fedavg.Require(settings.fraction() == 1, "fraction",
                   "the balanced partition trains every sample, so it must be 1.");
  }
}

void CompileFedAvg(const v1::JobSpec& job, Plan& plan) {
  const v1::Strategy::FedAvg& settings = job.strategy().fedavg();
  plan.rounds = settings.rounds();
  plan.work = {.epochs = settings.local_epochs(), .steps = settings.local_steps()};
  plan.compressible = true;
  if (settings.has_outer_optimizer()) plan.outer_optimizer = settings.outer_optimizer();
  plan.draws_shards = settings.fraction() < 1;
  if (!plan.draws_shards) return;
  // The allowance keeps 0.3 of 10 from rounding up to 4.
  const double share = settings.fraction() * job.workers().count();
  plan.shards_per_round = static_cast<size_t>(std::max(1.0, std::ceil(share - 1e-9)));
}

}  // namespace

const StrategyDefinition& FedAvgStrategy() {
  static constexpr StrategyDefinition kDefinition{.name = "fedavg",
                                                  .trains_external_models = true,
                                                  .resolve = ResolveFedAvg,
                                                  .compile = CompileFedAvg};
  return kDefinition;
}

absl::Status CheckAggregator(const Plan& plan) {
  const v1::JobSpec& job = plan.job();
  const v1::Aggregator& aggregator = job.strategy().fedavg().aggregator();
  if (!aggregator.has_median() && !aggregator.has_trimmed_mean()) return absl::OkStatus();
  const auto refuse = [&](std::string_view problem) {
    return absl::InvalidArgumentError(
        absl::StrCat("strategy.fedavg.aggregator.", KindOf(aggregator), ": ", problem));
  };
  if (aggregator.has_trimmed_mean() && aggregator.trimmed_mean().trim() == 0)
    return refuse(R"(a trim of 0 drops nothing. Raise it, or use {"mean": {}}.)");
  if (IsBalanced(job)) {
    return refuse(
        "under the balanced partition one worker may train a whole round. Use another partition.");
  }
  if (plan.shards_per_round < 3) {
    return refuse(absl::StrCat("it needs three updates to outvote a bad one, and a round has ",
                               plan.shards_per_round,
                               ". Raise workers.count or fraction, or use norm_clip."));
  }
  if (UpdatesNeeded(plan) < 2)
    return refuse("with a workers.min of 1, one update could decide a round. Raise it.");
  return absl::OkStatus();
}

}  // namespace regatta
