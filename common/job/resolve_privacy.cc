// A job's `privacy`, and the other settings that it rules out.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "common/job/privacy_budget.h"
#include "common/job/resolve_parts.h"

namespace regatta {
namespace {

constexpr double kFewestSites = 3;
// Shamir's scheme has no more points in a field of bytes.
constexpr double kMostSites = 255;
constexpr double kDefaultRange = 8;
// The same as Noise::kFurthest.
constexpr double kDeviationsOfRoom = 10;
// If a standard deviation spanned fewer integer steps than this, the rounded noise would not be
// Gaussian.
constexpr double kFewestStepsOfNoise = 16;
constexpr Bounds kModerate{.low = 1e-9, .high = 1e9};

void ResolveScales(const Section& section, const v1::JobSpec& job) {
  for (const auto& [name, scale] : job.privacy().differential().scales()) {
    section.Require(job.data().has_csv(), "scales", "only data.csv has columns. Remove it.");
    const auto is_number = [](const auto& value) {
      return value.has_number_value() && std::abs(value.number_value()) < 1e100;
    };
    section.Require(scale.values_size() == 2 && std::ranges::all_of(scale.values(), is_number) &&
                        scale.values(1).number_value() > 0,
                    "scales",
                    Quoted(name) + " needs a mean and a deviation above 0, such as [50, 15].");
  }
}

void ResolveDifferential(const Section& section, const v1::JobSpec& job,
                         const absl::Status& error) {
  section.Require(section.Has("clip_norm"), "clip_norm",
                  "is needed: the L2 norm to which each site shrinks its change.");
  section.Require(section.Has("noise_multiplier"), "noise_multiplier",
                  "is needed: the noise's deviation, as a multiple of clip_norm.");
  section.Check("clip_norm", kModerate);
  section.Check("noise_multiplier", {.low = 1e-6, .high = 1e6});
  section.Number("delta", kDefaultDelta, {.low = 1e-30, .high = 0.1});
  section.Check("max_epsilon", kPositive);
  ResolveScales(section, job);
  if (!error.ok()) return;
  section.Require(AffordsRounds(job, 1), "max_epsilon",
                  absl::StrFormat("one round already costs %.4g. Raise it, or noise_multiplier.",
                                  SpentBy(job, 1).epsilon()));
}

void ResolveMasks(const Section& section, const v1::JobSpec& job) {
  const v1::Privacy& privacy = job.privacy();
  const double count = job.workers().count();
  section.Require(count >= kFewestSites && count <= kMostSites, "",
                  "it takes a workers.count of 3 to 255. Of two sites, each could work out the "
                  "other's update.");
  // Any two sets of this many sites have a site in common, which will not help to open one round
  // for both sets.
  const double least = std::max(kFewestSites, std::floor(count / 2) + 1);
  section.Number("threshold", least, {.low = least, .high = std::max(least, count)});
  const double noise = NoiseDeviation(job);
  const double needed = privacy.differential().clip_norm() + kDeviationsOfRoom * noise;
  const double range = section.Number("range", std::max(kDefaultRange, needed), kModerate);
  if (!privacy.has_differential()) return;
  section.Require(range >= needed, "range",
                  absl::StrFormat("must leave room for the noise. Raise it above %.4g.", needed));
  section.Require(noise * 0x1p30 / (range * count) >= kFewestStepsOfNoise, "range",
                  absl::StrFormat("its steps are too coarse for so little noise. Lower it towards "
                                  "%.4g, or raise noise_multiplier.",
                                  needed));
}

void RefuseSingleUpdates(const Section& root, const v1::JobSpec& job) {
  const Section fedavg = root.Enter("strategy").Enter("fedavg");
  fedavg.Require(job.strategy().fedavg().aggregator().has_mean(), "aggregator",
                 "it needs each site's own update, and with privacy there is only their sum. Use "
                 R"({"mean": {}}.)");
  root.Require(job.compression() == "none", "compression",
               "with privacy, sites send integers that are summed as they are. Remove it.");
  root.Require(!IsBalanced(job), "data.partition",
               "under balanced, one worker may train a whole round, which privacy cannot hide. "
               R"(Use {"local": {}}.)");
  root.Require(IsLocal(job) || job.data().has_builtin() || job.data().has_synthetic(),
               "data.partition",
               R"(privacy is for sites with data of their own. Set it to {"local": {}}. Only )"
               "builtin and synthetic data may be pooled, for a trial.");
}

void RefuseFigures(const Section& root, const v1::JobSpec& job) {
  const Section evaluation = root.Enter("evaluation");
  if (job.privacy().has_differential()) {
    constexpr std::string_view kWithheld =
        "under privacy.differential, sites send no losses, counts or other figures. Remove it.";
    evaluation.Forbid({"best", "patience", "metrics"}, kWithheld);
    root.Require(!BalancesClasses(job), "class_weights",
                 "under privacy.differential, sites send no counts. Give the weights as a list.");
  }
  evaluation.Require(std::ranges::count(job.evaluation().metrics(), "auc") == 0, "metrics",
                     R"("auc" needs each site's scores, which masks cannot add up. Use f1.)");
}

}  // namespace

void ResolvePrivacy(const Section& root, const v1::JobSpec& job, const absl::Status& error) {
  const Section privacy = root.Enter("privacy");
  const v1::Privacy& settings = job.privacy();
  privacy.Require(settings.has_secure_aggregation() || settings.has_differential(), "",
                  "give it secure_aggregation, differential or both, or remove it.");
  privacy.Require(
      job.strategy().has_fedavg(), "",
      absl::StrCat("it needs the strategy fedavg, and not ", KindOf(job.strategy()), "."));
  if (!error.ok()) return;
  RefuseSingleUpdates(root, job);
  if (settings.has_differential()) {
    root.Enter("strategy")
        .Require(job.strategy().fedavg().weighting() == "uniform", "fedavg.weighting",
                 "under privacy.differential, every site weighs the same. Remove it.");
    ResolveDifferential(privacy.Enter("differential"), job, error);
  }
  if (settings.has_secure_aggregation()) ResolveMasks(privacy.Enter("secure_aggregation"), job);
}

void CheckPrivateJob(const Section& root, const v1::JobSpec& job) {
  if (IsLocal(job)) RefuseFigures(root, job);
  const uint32_t threshold = job.privacy().secure_aggregation().threshold();
  const std::string remedy = absl::StrCat(
      " than the threshold of privacy.secure_aggregation, which is ", threshold, ". Raise it.");
  root.Require(job.workers().min() >= threshold, "workers.min", "is lower" + remedy);
  root.Require(Plan(job).shards_per_round >= threshold, "strategy.fedavg.fraction",
               "it leaves fewer sites" + remedy);
}

}  // namespace regatta
