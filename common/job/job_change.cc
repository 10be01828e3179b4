#include "common/job/job_change.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/job/job_file.h"
#include "common/json/document.h"
#include "common/json/print_message.h"
#include "common/json/read_message.h"

namespace regatta {
namespace {

constexpr size_t kMaxSettings = 256;
constexpr size_t kMaxDifferences = 32;
constexpr size_t kMaxValueBytes = 60;

// The settings whose defaults follow from others.
constexpr std::array kDerived = {"/micro_batch_size",
                                 "/workers/min",
                                 "/privacy/secure_aggregation/threshold",
                                 "/privacy/secure_aggregation/range",
                                 "/strategy/fedavg/weighting",
                                 "/workers/count",
                                 "/timeouts/round",
                                 "/checkpoint/every_rounds",
                                 "/checkpoint/interval",
                                 "/evaluation/holdout",
                                 "/evaluation/best/mode",
                                 "/optimizer/schedule/cosine/min_lr"};

// Settings whose files came with the job. They cannot change, since the coordinator cannot read the
// submitter's disk again.
constexpr std::array kUploaded = {"model.init_from",    "model.torchscript", "model.script.path",
                                  "model.script.files", "model.flower.app",  "model.flower.files"};

// Nothing that a job stores depends on these.
constexpr std::array kFree = {"name",
                              "priority",
                              "time_limit",
                              "timeouts",
                              "checkpoint",
                              "logging",
                              "evaluation.every_rounds",
                              "evaluation.metrics",
                              "evaluation.patience",
                              "workers.min",
                              "workers.devices",
                              "workers.labels",
                              "data.loader_threads",
                              "model.activation_checkpointing",
                              "model.flower.config",
                              "strategy.fedavg.aggregator",
                              "strategy.fedavg.weighting",
                              "strategy.fedavg.fraction",
                              "strategy.fedavg.proximal_mu",
                              "privacy.secure_aggregation.range",
                              "optimizer.schedule",
                              "optimizer.clip_grad_norm"};

bool Within(std::string_view path, std::string_view section) {
  return path == section || path.starts_with(absl::StrCat(section, "."));
}

std::string Text(const Json& value) { return Printable(PrintDocument(value), kMaxValueBytes); }

void AddChanges(const Json& before, const Json& after, const std::string& path,
                std::vector<SettingChange>& changes) {
  if (before == after) return;
  const auto opens = [](const Json& value) {
    return value.is_null() || (value.is_object() && !value.empty());
  };
  if ((!before.is_object() || !after.is_object()) && (!opens(before) || !opens(after)))
    return changes.push_back({path, Text(before), Text(after)});
  std::set<std::string> keys;
  for (const Json* side : {&before, &after}) {
    for (const auto& entry : side->items()) keys.insert(entry.key());
  }
  for (const std::string& key : keys) {
    AddChanges(before.contains(key) ? before[key] : Json(),
               after.contains(key) ? after[key] : Json(), JoinPath(path, key), changes);
  }
}

// Which tensors an optimiser remembers. `Settings` is v1::Optimizer or v1::OuterOptimizer.
template <typename Settings>
auto MemoriesOf(const Settings& settings) {
  return std::tuple(settings.kind_case(), settings.sgd().momentum() != 0,
                    settings.adam().amsgrad() || settings.adamw().amsgrad());
}

bool IsLength(const SettingChange& change) {
  const std::string_view field = std::string_view(change.path).substr(change.path.rfind('.') + 1);
  return Within(change.path, "strategy") && std::ranges::count(change.path, '.') == 2 &&
         (field == "rounds" || field == "epochs" || field == "steps");
}

// Why a job that has begun cannot follow the change. Empty if it can.
std::string WhyFixed(const Plan& before, const Plan& after, const SettingChange& change) {
  const v1::JobSpec& job = before.job();
  const std::string& path = change.path;
  if (std::ranges::any_of(kFree, std::bind_front(Within, path))) return "";
  if (IsLength(change))
    return change.before == "null" || change.after == "null" ? "its length keeps its unit" : "";
  if (Within(path, "optimizer")) {
    // Under `fedavg` a built-in model's optimiser starts afresh in each round.
    if (job.strategy().has_fedavg() && !IsScript(job)) return "";
    if (MemoriesOf(job.optimizer()) != MemoriesOf(after.job().optimizer()))
      return "its stored optimiser is of another kind";
    return !IsScript(job) || path.ends_with(".lr") ? "" : "its stored optimiser has that setting";
  }
  if (Within(path, absl::StrCat("strategy.", KindOf(job.strategy()), ".outer_optimizer"))) {
    const bool alike = before.outer_optimizer && after.outer_optimizer &&
                       MemoriesOf(*before.outer_optimizer) == MemoriesOf(*after.outer_optimizer);
    return alike ? "" : "its stored outer optimiser is of another kind";
  }
  if (Within(path, "privacy")) return "its sites have trained on those terms";
  if (Within(path, "model.script"))
    return "the script's stored optimisers and schedulers would keep their old settings";
  if (Within(path, "evaluation") || path == "class_weights")
    return "its later rounds could not be compared with its earlier ones";
  const bool by_epochs = before.work.epochs > 0 && after.work.epochs > 0 && !before.one_stream;
  const bool free = (path == "micro_batch_size" && !job.model().has_script()) ||
                    (path == "workers.ids" && !before.has_owners) ||
                    (path == "strategy.fedavg.local_epochs" && by_epochs && !IsScript(job)) ||
                    (path == "batch_size" && by_epochs && !IsScript(job));
  return free ? "" : "its stored rounds depend on that";
}

using Holders = std::vector<std::pair<size_t, const Json*>>;

// `holders` are the jobs that have the section at `path`, each with that section.
void AddDifferences(const Holders& holders, const std::string& path,
                    std::vector<std::map<std::string, std::string>>& found) {
  std::map<std::string, Holders> by_key;
  for (const auto& [job, section] : holders) {
    for (const auto& entry : section->items())
      by_key[entry.key()].emplace_back(job, &entry.value());
  }
  for (const auto& [key, values] : by_key) {
    const bool sections =
        std::ranges::all_of(values, [](auto one) { return one.second->is_object(); });
    const bool alike =
        sections || std::ranges::all_of(values, [first = values[0].second](auto one) {
          return *one.second == *first;
        });
    for (const auto& [job, value] : values) {
      if ((alike && values.size() == holders.size()) || found[job].size() == kMaxDifferences)
        continue;
      found[job][JoinPath(path, key)] = sections ? "{}" : Text(*value);
    }
    if (sections && values.size() > 1) AddDifferences(values, JoinPath(path, key), found);
  }
}

}  // namespace

std::string SettingChange::Describe() const {
  return absl::StrCat(path, " from ", before, " to ", after);
}

absl::StatusOr<v1::JobSpec> ApplySettings(const v1::JobSpec& job,
                                          const std::vector<std::string>& settings) {
  if (settings.size() > kMaxSettings)
    return absl::InvalidArgumentError(absl::StrCat("--set: give at most ", kMaxSettings, "."));
  const Json resolved = JsonOf(job, JsonStyle::kSettings);
  // A setting is taken for a default if the job would be the same without it.
  Json given = resolved;
  for (const char* place : kDerived) {
    const Json::json_pointer pointer(place);
    if (!given.contains(pointer)) continue;
    Json without = given;
    without[pointer.parent_pointer()].erase(pointer.back());
    const absl::StatusOr<v1::JobSpec> again = ParseJob(without.dump());
    if (again.ok() && JsonOf(*again, JsonStyle::kSettings) == resolved) given = std::move(without);
  }
  // `floats` follows from how the numbers of a script's config are written.
  for (const std::string& place : job.model().script().floats()) {
    Json& script = given["model"]["script"];
    Json& number = script["config"][Json::json_pointer(place)];
    number = number.get<double>();
    script.erase("floats");
  }
  return ParseJob(given.dump(), settings);
}

std::vector<SettingChange> ChangesBetween(const v1::JobSpec& before, const v1::JobSpec& after) {
  std::vector<SettingChange> changes;
  AddChanges(JsonOf(before, JsonStyle::kSettings), JsonOf(after, JsonStyle::kSettings), "",
             changes);
  return changes;
}

absl::Status CheckChanges(const Plan& before, const v1::JobSpec& after, bool begun) {
  const Plan next(after);
  const auto refuse = [](std::string_view path, std::string_view why) {
    return absl::InvalidArgumentError(absl::StrCat(path, ": ", why));
  };
  const auto refuse_now = [&](std::string_view path, std::string_view why) {
    return refuse(path,
                  absl::StrCat("cannot change now that the job has begun, as ", why,
                               R"(. Submit a new job with "init_from": "job:ID" in its model.)"));
  };
  if (KindOf(before.job().model()) != KindOf(after.model()))
    return refuse("model", "a job keeps its kind of model. Submit a new job.");
  if (begun && KindOf(before.job().strategy()) != KindOf(after.strategy()))
    return refuse_now("strategy", "its stored rounds depend on that");
  for (const SettingChange& change : ChangesBetween(before.job(), after)) {
    if (std::ranges::any_of(kUploaded, std::bind_front(Within, change.path)))
      return refuse(change.path, "its files were uploaded with the job. Submit a new job.");
    const bool scales =
        Within(change.path, "model.lora") || Within(change.path, "model.huggingface.lora");
    if (scales && after.model().has_init_from())
      return refuse(change.path, "the adapter in model.init_from depends on it. Submit a new job.");
    if (const std::string why = begun ? WhyFixed(before, next, change) : ""; !why.empty())
      return refuse_now(change.path, why);
  }
  return absl::OkStatus();
}

std::vector<std::map<std::string, std::string>> DifferingSettings(
    const std::vector<std::shared_ptr<const v1::JobSpec>>& jobs) {
  std::vector<Json> settings;
  settings.reserve(jobs.size());
  Holders all;
  for (const auto& job : jobs) {
    Json& own = settings.emplace_back(JsonOf(*job, JsonStyle::kSettings));
    // A listing shows the name and the priority anyway. The other two settings would only repeat
    // another difference.
    for (const char* shown : {"name", "priority"}) own.erase(shown);
    if (job->micro_batch_size() == job->batch_size()) own.erase("micro_batch_size");
    if (job->model().has_script()) own["model"]["script"].erase("floats");
    all.emplace_back(all.size(), &own);
  }
  std::vector<std::map<std::string, std::string>> found(jobs.size());
  AddDifferences(all, "", found);
  return found;
}

}  // namespace regatta
