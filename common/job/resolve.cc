#include "common/job/resolve.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/resolve_parts.h"
#include "common/job/section.h"
#include "common/job/strategy.h"
#include "protos/request_limits.h"

namespace regatta {
namespace {

constexpr size_t kMaxTextBytes = 256;
constexpr int kMaxLabels = 64;
constexpr double kMaxWorkers = 4096;
constexpr double kMaxReplicas = 512;

// Gives null if the job names no strategy.
const StrategyDefinition* ResolveStrategy(const Section& section, const v1::JobSpec& job) {
  section.Choose();
  const StrategyDefinition* strategy = StrategyOf(job);
  if (strategy == nullptr) return nullptr;
  strategy->resolve(section.Enter(strategy->name), job);
  section.Require(!job.model().has_external() || strategy->trains_external_models, strategy->name,
                  "an external model trains under fedavg, local_sgd, diloco or ddp.");
  return strategy;
}

void ResolveBatches(const Section& root, const Plan& plan) {
  // One sample of a pretrained language model may have thousands of tokens.
  const double batch =
      root.Number("batch_size", plan.job().model().has_huggingface() ? 8 : kDefaultBatch, kSize);
  const Bounds micro{.low = 1, .high = batch};
  // A job that sets `micro_batch_size` here promises that its script accumulates gradients. So the
  // setting has no default.
  if (plan.job().model().has_script() && plan.steps_together()) {
    root.Check("micro_batch_size", micro);
  } else {
    root.Number("micro_batch_size", batch, micro);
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

void ResolveWorkers(const Section& workers, const v1::JobSpec& job, const Plan& plan) {
  const v1::Workers& settings = job.workers();
  const auto listed =
      std::max<int64_t>({1, settings.ids_size(), settings.devices_size(), settings.processes()});
  workers.Number("count", static_cast<double>(listed), {.low = 1, .high = kMaxWorkers});
  const uint32_t count = settings.count();
  workers.Require(count == 1 || !plan.alone, "count",
                  "the single strategy runs on one worker. Use ddp or fedavg for more.");
  workers.Require(count <= kMaxReplicas || !plan.mesh, "count",
                  absl::StrCat("a mesh has at most ", kMaxReplicas, " workers. Use the hub."));
  workers.Require(IsScript(job) || !settings.has_processes(), "processes",
                  "only a script trains several shards in one process. Remove it.");
  workers.Check("processes", {.low = 1, .high = static_cast<double>(count)});
  const uint32_t seats = SeatsOf(job);
  workers.Require(seats == count || !plan.mesh, "processes",
                  "in a mesh, each worker needs a process of its own. Remove it.");
  workers.Require(
      seats == count || !(IsLocal(job) || IsBalanced(job)), "processes",
      "under the local and balanced partitions, each shard needs a process of its own. "
      "Use the default partition, and pass run.batches a function from shard to dataset.");
  CheckSlots(workers, settings, static_cast<int>(seats));
}

void ResolveFewestWorkers(const Section& workers, const v1::JobSpec& job, const Plan& plan) {
  const uint32_t seats = SeatsOf(job);
  const uint32_t usual = plan.has_owners || plan.joined_batch_shrinks ? seats : (seats + 1) / 2;
  workers.Number("min", IsMasked(job) ? job.privacy().secure_aggregation().threshold() : usual,
                 {.low = 1, .high = static_cast<double>(seats)});
}

void ResolveTimeouts(const Section& timeouts, const Plan& plan) {
  timeouts.Duration("join", absl::Seconds(30), absl::ZeroDuration());
  if (plan.one_stream || plan.mesh) {
    timeouts.Require(!timeouts.Has("round"), "round",
                     "this job omits no stragglers, so its rounds have no deadline. Remove it.");
  } else {
    timeouts.Duration("round", absl::Hours(24), absl::Milliseconds(1));
  }
  timeouts.Duration("stall", absl::Minutes(10), absl::Seconds(1));
}

void ResolveCheckpoint(const Section& checkpoint, const Plan& plan) {
  if (checkpoint.Has("interval") || (plan.mesh && !checkpoint.Has("every_rounds"))) {
    checkpoint.Duration("interval", absl::Minutes(1), absl::ZeroDuration());
  } else {
    checkpoint.Number("every_rounds", 1, kCount);
  }
  checkpoint.Number("keep", 3, {.low = 1, .high = 10000});
}

void ResolveLogging(const Section& logging, const Plan& plan) {
  logging.Check("every_steps", kCount);
  logging.Require(
      !logging.Has("every_steps") || plan.steps_together() || (plan.alone && plan.work.steps > 0),
      "every_steps",
      "this job keeps the figures of every round. Remove it, or count the job's length in the "
      "steps "
      "of single, or use ddp or fsdp.");
}

}  // namespace

absl::Status ResolveJob(v1::JobSpec& job) {
  absl::Status error;
  const Section root(job, error);
  root.RejectUnknownFields();
  if (!job.has_name()) job.set_name("job");
  root.Text("name", job.name(), kMaxTextBytes);
  job.set_seed(job.seed());
  job.set_priority(job.priority());
  if (job.model().has_script()) ResolveScript(root, job);
  if (job.model().has_flower()) ResolveFlower(root, job);
  if (job.model().has_huggingface()) ResolveHuggingFace(root, job);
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
  const StrategyDefinition* strategy = ResolveStrategy(root.Enter("strategy"), job);
  if (strategy == nullptr) return error;
  // This plan knows the kind of rounds, on which the rest depends, but not yet the workers.
  const Plan plan(job);
  root.Enter("strategy")
      .Require(!plan.one_stream || !job.data().partition().has_dirichlet(), strategy->name,
               "it deals the samples afresh in each round, so it has no dirichlet shards. "
               "Use fedavg with local_steps.");
  if (HasOptimizer(job)) ResolveInnerOptimizer(root.Enter("optimizer"), job, plan);
  ResolveBatches(root, plan);
  if (HasOptimizer(job)) root.Word("precision", {"auto", "fp32", "bf16", "fp16"});
  root.Word("compression", {"none", "bf16", "int8"});
  root.Require(job.compression() == "none" || plan.compressible, "compression",
               "only fedavg, local_sgd and diloco send changes to compress.");
  ResolveWorkers(root.Enter("workers"), job, plan);
  if (job.has_privacy()) ResolvePrivacy(root, job, error);
  ResolveFewestWorkers(root.Enter("workers"), job, plan);
  if (job.model().has_lora()) ResolveAdapters(root, job, plan);
  if (strategy->resolve_with_workers != nullptr) strategy->resolve_with_workers(root, job);
  ResolveTimeouts(root.Enter("timeouts"), plan);
  ResolveCheckpoint(root.Enter("checkpoint"), plan);
  ResolveEvaluation(root.Enter("evaluation"), job);
  if (job.has_class_weights()) ResolveClassWeights(root, job);
  if (job.has_logging()) ResolveLogging(root.Enter("logging"), plan);
  if (job.has_time_limit()) root.Duration("time_limit", absl::ZeroDuration(), absl::Seconds(1));
  if (error.ok() && job.has_privacy()) CheckPrivateJob(root, job);
  if (error.ok()) CheckModelSize(root, job, plan);
  if (error.ok() && job.ByteSizeLong() > kMaxJobBytes)
    return absl::InvalidArgumentError("a job may have at most 1 MiB. Shorten its lists.");
  return error;
}

}  // namespace regatta
