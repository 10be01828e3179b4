// `personalized`: each client keeps a model of its own, and takes from the others as it trusts
// them.
#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/job/strategy.h"

namespace regatta {
namespace {

// Scoring and the trust matrix grow with the square of this.
constexpr uint32_t kMaxClients = 128;
// A client's predictions for all the reference samples must fit in one message.
constexpr uint64_t kMaxReferenceSamples = 8192;

bool AllEqual(const google::protobuf::RepeatedField<uint32_t>& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to()) == values.end();
}

void CheckTopics(const Section& oracle, const v1::JobSpec& job) {
  const auto& rows = job.strategy().personalized().trust().oracle().topics();
  oracle.Require(
      std::cmp_equal(rows.size(), job.workers().count()), "topics",
      absl::StrCat("needs a list of numbers for each of the ", job.workers().count(), " workers."));
  for (const google::protobuf::ListValue& row : rows) {
    double sum = 0;
    for (const google::protobuf::Value& share : row.values()) {
      sum += share.has_number_value() && share.number_value() >= 0 ? share.number_value() : NAN;
    }
    oracle.Require(
        row.values_size() == rows[0].values_size() && sum >= 1e-9 && sum <= 1e9, "topics",
        "the lists must be equally long, and have shares that are not negative and not all zero.");
  }
}

void ResolvePredictions(const Section& predictions, const v1::JobSpec& job) {
  const v1::Trust::Predictions& settings = job.strategy().personalized().trust().predictions();
  const v1::Data& data = job.data();
  predictions.Require(
      predictions.Number("batches", 4, kCount) * job.batch_size() <= kMaxReferenceSamples,
      "batches", absl::StrCat("times batch_size may be at most ", kMaxReferenceSamples, "."));
  predictions.Require(job.loss() == "cross_entropy", "",
                      "it compares probabilities, so the loss must be cross_entropy.");
  if (!settings.has_path()) {
    predictions.Require(
        !IsLocal(job) || data.has_tokens() || data.has_synthetic() || data.has_builtin(), "path",
        "is needed: public samples that every worker has.");
    return;
  }
  predictions.Text("path", settings.path(), kMaxPathBytes);
  predictions.Require(!absl::StrContains(settings.path(), kShardPlaceholder), "path",
                      "must be the same for every worker.");
  predictions.Require(!data.has_synthetic() && !data.has_builtin(), "path",
                      "this data has no files. Remove it.");
}

void ResolveTrust(const Section& trust, const v1::JobSpec& job) {
  const std::string kind = trust.Choose("validation");
  trust.Number("first_round", 1, kCount);
  if (kind == "oracle") CheckTopics(trust.Enter(kind), job);
  if (kind == "local" || kind == "uniform" || kind == "oracle") {
    trust.Forbid({"temperature", "top_k", "threshold"}, "this rule has no scores. Remove it.");
    return;
  }
  // Mixing makes the clients alike, so a soft rule gets softer each round and ends as an average.
  const bool by_loss = kind == "validation" &&
                       job.strategy().personalized().trust().validation().score() != "perplexity";
  trust.Number("temperature", by_loss ? 0.1 : 1, {.low = 1e-9});
  trust.Check("top_k", kCount);
  trust.Check("threshold", kFinite);
  if (kind == "predictions") ResolvePredictions(trust.Enter(kind), job);
  if (kind != "validation") return;
  trust.Enter(kind).Number("batches", 20, kSize);
  trust.Enter(kind).Word("score", {"loss", "perplexity"});
}

// Every shared tensor must exist on every client.
void CheckSharing(const Section& settings, const v1::JobSpec& job) {
  const v1::Lora& lora = job.model().lora();
  const std::string& share = job.strategy().personalized().share();
  const std::string& aggregation = job.strategy().personalized().aggregation();
  const bool products = aggregation == "flexlora" || aggregation == "hetlora";
  if (!job.model().has_lora()) {
    settings.Require(share == "all", "share",
                     R"(without model.lora there are no experts, so it must be "all".)");
    settings.Require(!products, "aggregation", "it combines adapters. Add model.lora.");
    return;
  }
  settings.Require(share.starts_with("expert_") || AllEqual(lora.experts()), "share",
                   R"(it shares every expert, so clients need equally many. Use "expert_0".)");
  settings.Require(share != "expert_01" || std::ranges::min(lora.experts()) >= 2, "share",
                   "every client needs at least two experts for it.");
  settings.Require(
      !products || !share.ends_with("lora"), "aggregation",
      absl::StrCat("it needs both factors of an adapter, and ", share, " shares one."));
  settings.Require(
      !job.model().has_init_from() || (share == "all" && AllEqual(lora.ranks())), "share",
      R"(model.init_from starts every client alike, which needs "all" and equal ranks.)");
  if (AllEqual(lora.ranks())) return;
  settings.Require(!aggregation.empty(), "trust",
                   R"(it cannot mix unequal ranks. Use an aggregation, such as "flexlora".)");
  settings.Require(std::ranges::max(lora.experts()) == 1 && (share == "all" || share == "ffalora"),
                   "share", R"(unequal ranks need one expert, and "all" or "ffalora".)");
}

void ResolvePersonalized(const Section& settings, const v1::JobSpec& job) {
  settings.Require(!IsScript(job), "",
                   "it is for the built-in models, and not for a script. Use fedavg.");
  settings.Number("rounds", 20, kCount);
  settings.Number("local_steps", 25, kCount);
}

void ResolveClients(const Section& root, const v1::JobSpec& job) {
  const Section settings = root.Enter("strategy").Enter("personalized");
  root.Enter("workers").Require(
      job.workers().count() <= kMaxClients, "count",
      absl::StrCat("a personalized job has at most ", kMaxClients, " clients."));
  settings.Require(!IsBalanced(job), "",
                   "each client has its own samples, so there is nothing to balance. Use another "
                   "data.partition.");
  settings.Word("share", {"all", "experts", "expert_0", "expert_01", "ffalora", "fedsalora"});
  if (settings.Choose("trust") == "trust") {
    ResolveTrust(settings.Enter("trust"), job);
  } else {
    settings.Word("aggregation", {"default", "flexlora", "hetlora"});
  }
  CheckSharing(settings, job);
  settings.Flag("export_private", false);
  const Bounds share{.high = 1, .exclude_low = true, .exclude_high = true};
  if (Validates(job)) settings.Number("validation_holdout", 0.1, share);
  settings.Require(Validates(job) || !settings.Has("validation_holdout"), "validation_holdout",
                   "nothing in this job validates. Remove it.");
}

void CompilePersonalized(const v1::JobSpec& job, Plan& plan) {
  plan.exchange = Exchange::kClientWeights;
  plan.rounds = job.strategy().personalized().rounds();
  plan.work = {.steps = job.strategy().personalized().local_steps()};
}

}  // namespace

const StrategyDefinition& PersonalizedStrategy() {
  static constexpr StrategyDefinition kDefinition{.name = "personalized",
                                                  .resolve = ResolvePersonalized,
                                                  .resolve_with_workers = ResolveClients,
                                                  .compile = CompilePersonalized};
  return kDefinition;
}

}  // namespace regatta
