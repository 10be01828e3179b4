#include "common/job/resolve.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/deal.h"
#include "common/job/resolve_parts.h"
#include "common/job/schedule.h"
#include "common/job/section.h"
#include "common/job/traits.h"
#include "protos/request_limits.h"

namespace regatta {
namespace {

constexpr size_t kMaxTextBytes = 256;
constexpr int kMaxLabels = 64;
constexpr double kMaxWorkers = 4096;
constexpr double kMaxReplicas = 512;
constexpr double kMaxSyncEvery = 100000;

void ResolveSgd(const Section& sgd, double lr) {
  sgd.Number("lr", lr, kNotNegative);
  const double momentum = sgd.Number("momentum", 0, kNotNegative);
  const double dampening = sgd.Number("dampening", 0, {.high = 1});
  sgd.Number("weight_decay", 0, kNotNegative);
  sgd.Require(!sgd.Flag("nesterov", false) || (momentum > 0 && dampening == 0), "nesterov",
              "needs a momentum above 0 and no dampening.");
}

struct AdamDefaults {
  double lr;
  double beta2;
  double eps;
};

constexpr AdamDefaults kFedAdam{.lr = 0.01, .beta2 = 0.99, .eps = 1e-3};

void ResolveAdam(const Section& adam, const v1::Adam& settings, AdamDefaults defaults,
                 double weight_decay) {
  adam.Number("lr", defaults.lr, kNotNegative);
  adam.Numbers("betas", {0.9, defaults.beta2}, kBelowOne);
  adam.Require(settings.betas_size() == 2, "betas", "needs two numbers, such as [0.9, 0.999].");
  adam.Number("eps", defaults.eps, kPositive);
  adam.Number("weight_decay", weight_decay, kNotNegative);
  adam.Flag("amsgrad", false);
}

// `Settings` is v1::Optimizer or v1::OuterOptimizer.
template <typename Settings>
void ResolveOptimizer(const Section& optimizer, const Settings& settings, const std::string& kind,
                      double sgd_lr, AdamDefaults adam) {
  if (kind == "sgd") ResolveSgd(optimizer.Enter(kind), sgd_lr);
  if (kind == "adam") ResolveAdam(optimizer.Enter(kind), settings.adam(), adam, 0);
  if (kind == "adamw") ResolveAdam(optimizer.Enter(kind), settings.adamw(), adam, 0.01);
}

void ResolveInnerOptimizer(const Section& optimizer, const v1::JobSpec& job) {
  const std::string kind = optimizer.Choose("adamw");
  // PyTorch's default rate would undo what pretrained weights have learnt. Adapters start afresh.
  const double lr = job.model().has_pretrained() && !job.model().has_lora() ? 5e-5 : 1e-3;
  ResolveOptimizer(optimizer, job.optimizer(), kind, lr, {.lr = lr, .beta2 = 0.999, .eps = 1e-8});
  optimizer.Check("clip_grad_norm", kPositive);
  if (!optimizer.Has("schedule")) return;
  const std::string shape = optimizer.Enter("schedule").Choose();
  if (shape.empty()) return;
  const Section schedule = optimizer.Enter("schedule").Enter(shape);
  schedule.Number("warmup_steps", 0, {.high = kCount.high});
  const double peak = PeakRate(job.optimizer());
  if (shape == "cosine")
    schedule.Number("min_lr", IsPersonalized(job) ? peak / 10 : 0, {.high = peak});
}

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
  fedavg.Word("weighting", {"samples", "uniform"});
  ResolveAggregator(fedavg.Enter("aggregator"));
  if (fedavg.Has("outer_optimizer")) {
    // With a rate of 1 and no momentum, SGD is plain averaging.
    const Section outer = fedavg.Enter("outer_optimizer");
    ResolveOptimizer(outer, settings.outer_optimizer(), outer.Choose(), 1, kFedAdam);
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

void ResolveLocalSteps(const Section& settings, const v1::JobSpec& job) {
  settings.Number("rounds", 1, kCount);
  settings.Number("sync_every", 100, {.low = 1, .high = kMaxSyncEvery});
  if (RunsUserCode(job)) settings.Default("transport", "hub");
  settings.Word("transport", {"mesh", "hub"});
  if (!job.strategy().has_diloco()) return;
  const Section outer = settings.Enter("outer_optimizer");
  const std::string kind = outer.Choose("sgd");
  if (kind == "sgd") {
    const Section sgd = outer.Enter(kind);
    const double momentum = sgd.Number("momentum", 0.9, kNotNegative);
    // Nesterov's form is defined only with momentum, and without dampening.
    sgd.Flag("nesterov",
             momentum > 0 && job.strategy().diloco().outer_optimizer().sgd().dampening() == 0);
  }
  ResolveOptimizer(outer, job.strategy().diloco().outer_optimizer(), kind, 0.7, kFedAdam);
}

void ResolveStrategy(const Section& strategy, const v1::JobSpec& job) {
  const std::string kind = strategy.Choose();
  if (kind == "local_sgd" || kind == "diloco") ResolveLocalSteps(strategy.Enter(kind), job);
  if (kind == "single" || kind == "ddp" || kind == "fsdp") {
    const Section settings = strategy.Enter(kind);
    settings.Number(settings.Has("steps") ? "steps" : "epochs", 1, kCount);
    if (kind == "fsdp") settings.Word("shard", {"full", "gradients", "optimizer"});
  }
  strategy.Require(!SharesOneStream(job) || !job.data().partition().has_dirichlet(), kind,
                   "it deals the samples afresh in each round, so it has no dirichlet shards. "
                   "Use fedavg with local_steps.");
  if (kind == "fedavg") ResolveFedAvg(strategy.Enter(kind), job);
  strategy.Require(
      !job.model().has_torchscript() || job.strategy().fsdp().shard() != "full", "fsdp.shard",
      R"("full" gathers a model block by block, and a TorchScript module runs as one. Use "gradients" or "optimizer".)");
  strategy.Require(
      !job.model().has_external() || kind == "fedavg" || (SyncEvery(job) > 0 && !IsMesh(job)), kind,
      "an external model trains under fedavg, or under local_sgd or diloco on the hub.");
  if (kind == "single") {
    strategy.Require(!IsBalanced(job), "single",
                     "one worker has nothing to balance. Remove data.partition.");
  }
}

void CheckSlots(const Section& section, const v1::Workers& workers, int count) {
  section.Require(workers.devices_size() <= 1 || workers.devices_size() == count, "devices",
                  absl::StrCat("has ", workers.devices_size(), " patterns. Give one, or one for ",
                               "each of the ", count, " workers."));
  for (const std::string& pattern : workers.devices()) {
    section.Text("devices", pattern, kMaxTextBytes);
    section.Require(std::ranges::any_of(pattern, absl::ascii_isalnum), "devices",
                    Quoted(pattern) + R"( is not a pattern such as "cuda" or "A100".)");
  }
  section.Require(workers.ids().empty() || workers.ids_size() == count, "ids",
                  absl::StrCat("has ", Counted(workers.ids_size(), "id"), ". Give one for each of ",
                               "the ", count, " workers."));
  std::set<std::string_view> seen;
  for (const std::string& id : workers.ids()) {
    const absl::Status valid = CheckId(id);
    section.Require(valid.ok(), "ids", valid.message());
    section.Require(seen.insert(id).second, "ids", Quoted(id) + " appears twice.");
  }
  section.Require(workers.labels_size() <= kMaxLabels, "labels",
                  absl::StrCat("may have at most ", kMaxLabels, " entries."));
  for (const auto& [key, value] : workers.labels()) {
    section.Text("labels", key, kMaxTextBytes);
    section.Text("labels", value, kMaxTextBytes);
    section.Require(!absl::StrContains(key, '='), "labels", "a key must not hold '='.");
  }
}

void ResolveWorkers(const Section& workers, const v1::JobSpec& job) {
  const v1::Workers& settings = job.workers();
  const auto listed =
      std::max<int64_t>({1, settings.ids_size(), settings.devices_size(), settings.processes()});
  workers.Number("count", static_cast<double>(listed), {.low = 1, .high = kMaxWorkers});
  const uint32_t count = settings.count();
  workers.Require(count == 1 || !job.strategy().has_single(), "count",
                  "the single strategy runs on one worker. Use ddp or fedavg for more.");
  workers.Require(count <= kMaxReplicas || !IsMesh(job), "count",
                  absl::StrCat("a mesh has at most ", kMaxReplicas, " workers. Use the hub."));
  workers.Require(IsScript(job) || !settings.has_processes(), "processes",
                  "only a script trains several shards in one process. Remove it.");
  workers.Check("processes", {.low = 1, .high = static_cast<double>(count)});
  const uint32_t seats = SeatsOf(job);
  workers.Require(
      seats == count || !(IsLocal(job) || IsBalanced(job)), "processes",
      "under the local and balanced partitions, each shard needs a process of its own. "
      "Use the default partition, and pass run.batches a function from shard to dataset.");
  workers.Number("min", HasOwners(job) ? seats : (seats + 1) / 2,
                 {.low = 1, .high = static_cast<double>(seats)});
  CheckSlots(workers, settings, static_cast<int>(seats));
}

void ResolveTimeouts(const Section& timeouts, const v1::JobSpec& job) {
  timeouts.Duration("join", absl::Seconds(30), absl::ZeroDuration());
  if (SharesOneStream(job) || IsMesh(job)) {
    timeouts.Require(!timeouts.Has("round"), "round",
                     "this job omits no stragglers, so its rounds have no deadline. Remove it.");
  } else {
    timeouts.Duration("round", absl::Hours(24), absl::Milliseconds(1));
  }
  timeouts.Duration("stall", absl::Minutes(10), absl::Seconds(1));
}

void ResolveCheckpoint(const Section& checkpoint, const v1::JobSpec& job) {
  if (checkpoint.Has("interval") || (IsMesh(job) && !checkpoint.Has("every_rounds"))) {
    checkpoint.Duration("interval", absl::Minutes(1), absl::ZeroDuration());
  } else {
    checkpoint.Number("every_rounds", 1, kCount);
  }
  checkpoint.Number("keep", 3, {.low = 1, .high = 10000});
}

void ResolveEvaluation(const Section& evaluation, const v1::JobSpec& job) {
  evaluation.Number("every_rounds", 1, {.high = kCount.high});
  evaluation.Check("max_batches", kCount);
  if (IsScript(job)) return;
  const v1::Data& data = job.data();
  const bool own_split = data.has_builtin() || data.has_idx() || data.tokens().has_test_path() ||
                         data.text().has_test_path() || data.csv().has_test_path() ||
                         data.hdf5().has_test_path() || data.hdf5().has_test_inputs() ||
                         data.image_folder().has_test_path() ||
                         data.sample_folder().has_test_path();
  if (!own_split) {
    evaluation.Number("holdout", 0.2, kBelowOne);
  } else {
    evaluation.Require(!evaluation.Has("holdout"), "holdout",
                       "this data has its own test split. Remove it.");
  }
}

}  // namespace

absl::Status CheckAggregator(const v1::JobSpec& job) {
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
  if (ShardsPerRound(job) < 3) {
    return refuse(absl::StrCat("it needs three updates to outvote a bad one, and a round has ",
                               ShardsPerRound(job),
                               ". Raise workers.count or fraction, or use norm_clip."));
  }
  if (UpdatesNeeded(job) < 2)
    return refuse("with a workers.min of 1, one update could decide a round. Raise it.");
  return absl::OkStatus();
}

absl::Status ResolveJob(v1::JobSpec& job) {
  absl::Status error;
  const Section root(job, error);
  root.RejectUnknownFields();
  if (!job.has_name()) job.set_name("job");
  root.Text("name", job.name(), kMaxTextBytes);
  job.set_seed(job.seed());
  job.set_priority(job.priority());
  if (IsScript(job)) ResolveScript(root, job);
  ResolveModel(root.Enter("model"), job);

  if (job.model().has_external()) {
    root.Forbid({"loss"}, "the workers of an external model bring their own. Remove it.");
  } else if (!IsScript(job)) {
    root.Word("loss", {"cross_entropy", "mse", "bce", "model"});
    root.Require(job.loss() != "model" || job.model().has_torchscript(), "loss",
                 "only a torchscript module can give its own.");
    root.Require(job.loss() == "cross_entropy" || !IsLanguageModel(job), "loss",
                 R"(a language model's is "cross_entropy".)");
  }
  ResolveData(root.Enter("data"), job);
  if (!IsScript(job)) ResolveInnerOptimizer(root.Enter("optimizer"), job);
  const double batch = root.Number("batch_size", 128, kSize);
  root.Number("micro_batch_size", batch, {.low = 1, .high = batch});
  if (!IsScript(job)) root.Word("precision", {"auto", "fp32", "bf16", "fp16"});
  ResolveStrategy(root.Enter("strategy"), job);
  root.Word("compression", {"none", "bf16", "int8"});
  root.Require(job.compression() == "none" || job.strategy().has_fedavg() || SyncEvery(job) > 0,
               "compression", "only fedavg, local_sgd and diloco send changes to compress.");
  ResolveWorkers(root.Enter("workers"), job);
  if (job.model().has_lora()) ResolveAdapters(root, job);
  if (IsPersonalized(job)) ResolvePersonalized(root, job);
  ResolveTimeouts(root.Enter("timeouts"), job);
  ResolveCheckpoint(root.Enter("checkpoint"), job);
  ResolveEvaluation(root.Enter("evaluation"), job);
  if (error.ok()) CheckModelSize(root, job);
  if (error.ok() && job.ByteSizeLong() > kMaxJobBytes)
    return absl::InvalidArgumentError("a job may have at most 1 MiB. Shorten its lists.");
  return error;
}

}  // namespace regatta
