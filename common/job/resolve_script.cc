// The part of ResolveJob that checks `model.script` and the recipes, and refuses what they do for
// themselves.

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/base/text.h"
#include "common/job/resolve_parts.h"
#include "common/job/script_files.h"
#include "common/job/traits.h"

namespace regatta {
namespace {

// Every assignment carries the config.
constexpr size_t kMaxConfigBytes = 64 << 10;
// Each level is three messages deep, and protobuf parses a hundred.
constexpr int kMaxConfigDepth = 16;

bool IsPlainJson(const google::protobuf::Value& value, int depth) {
  if (depth > kMaxConfigDepth || !std::isfinite(value.number_value())) return false;
  const auto plain = [&](const google::protobuf::Value& inner) {
    return IsPlainJson(inner, depth + 1);
  };
  return std::ranges::all_of(value.list_value().values(), plain) &&
         std::ranges::all_of(value.struct_value().fields(),
                             [&](const auto& field) { return plain(field.second); });
}

// Takes the JSON pointers of the value's numbers out of `pointers`.
void EraseNumbers(const google::protobuf::Value& value, const std::string& pointer,
                  std::set<std::string>& pointers) {
  if (value.has_number_value()) pointers.erase(pointer);
  for (int at = 0; const google::protobuf::Value& item : value.list_value().values())
    EraseNumbers(item, absl::StrCat(pointer, "/", at++), pointers);
  for (const auto& [key, item] : value.struct_value().fields()) {
    EraseNumbers(item,
                 absl::StrCat(pointer, "/", absl::StrReplaceAll(key, {{"~", "~0"}, {"/", "~1"}})),
                 pointers);
  }
}

void ResolveFloats(const Section& section, v1::Model::Script& script) {
  std::set<std::string> pointers(script.floats().begin(), script.floats().end());
  script.mutable_floats()->Assign(pointers.begin(), pointers.end());
  size_t bytes = 0;
  for (const std::string& pointer : pointers) bytes += pointer.size();
  section.Require(bytes <= 4 * kMaxConfigBytes, "config",
                  "has too many numbers. Put them in a file, and list that in files.");
  google::protobuf::Value config;
  *config.mutable_struct_value() = script.config();
  EraseNumbers(config, "", pointers);
  if (!pointers.empty()) {
    section.Require(false, "floats",
                    Quoted(*pointers.begin()) + " is no number of config. Remove it.");
  }
}

// Leaves the path as the names of the job's files spell it.
void ResolveScriptPath(const Section& script, std::string_view field, std::string& path) {
  script.Text(field, path, kMaxPathBytes);
  std::vector<std::string> parts = absl::StrSplit(path, '/', absl::SkipEmpty());
  std::erase(parts, ".");
  const bool below =
      !path.starts_with('/') && !parts.empty() && std::ranges::count(parts, "..") == 0;
  script.Require(
      below, field,
      Quoted(path) +
          R"( must be a relative path below the job file's folder, such as "src/train.py". Move the job file above it.)");
  script.Require(path.find('\\') == std::string::npos, field,
                 Quoted(path) + " has a backslash. Write / between folders.");
  if (below) path = absl::StrJoin(parts, "/");
}

void ResolveFiles(const Section& section, google::protobuf::RepeatedPtrField<std::string>& files) {
  section.Require(std::cmp_less(files.size(), kMaxScriptFiles), "files",
                  absl::StrCat("a job has at most ", kMaxScriptFiles, " files."));
  for (std::string& path : files) ResolveScriptPath(section, "files", path);
}

void CheckSettings(const Section& section, std::string_view name,
                   const google::protobuf::Struct& settings) {
  section.Require(settings.ByteSizeLong() <= kMaxConfigBytes, name,
                  "may have at most 64 KiB. Put more in a file, and list that in files.");
  for (const auto& [key, value] : settings.fields()) {
    section.Require(IsPlainJson(value, 1), name,
                    absl::StrCat("its numbers must be finite, and it may nest at most ",
                                 kMaxConfigDepth, " deep, unlike ", Quoted(key), "."));
  }
}

void ResolveScriptSource(const Section& section, v1::Model::Script& script) {
  section.Choose();
  if (script.has_name()) {
    const absl::Status valid = CheckId(script.name());
    section.Require(valid.ok(), "name", valid.message());
    section.Forbid({"files"}, "nothing travels with a script that is only named. Use path.");
  }
  if (script.has_path()) ResolveScriptPath(section, "path", *script.mutable_path());
  ResolveFiles(section, *script.mutable_files());
  CheckSettings(section, "config", script.config());
  if (script.config().ByteSizeLong() <= kMaxConfigBytes) ResolveFloats(section, script);
}

// Refuses the settings that are for the user's own code to make. `own` is the error's text.
void ForbidTrainingSettings(const Section& root, const v1::JobSpec& job, std::string_view own) {
  const Section model = root.Enter("model");
  root.Forbid({"optimizer", "loss", "precision"}, own);
  model.Forbid({"lora", "pretrained"}, own);
  model.Require(!job.model().activation_checkpointing(), "activation_checkpointing", own);
  const Section data = root.Enter("data");
  for (const std::string& name : data.Given())
    data.Require(name == "partition" || name == "limit", name, own);
  root.Enter("evaluation").Forbid({"holdout"}, own);
  root.Enter("strategy")
      .Require(job.strategy().fedavg().proximal_mu() == 0, "fedavg.proximal_mu", own);
}

void ResolveDataset(const Section& data, const v1::JobSpec& job) {
  for (const std::string& name : data.Given()) {
    data.Require(
        name == "dataset" || name == "partition" || name == "limit" || name == "sequence_length",
        name, R"(model.huggingface reads its data from "dataset": {"path": ...}.)");
  }
  data.Require(!job.data().partition().has_dirichlet(), "partition",
               "text has no classes for dirichlet to split. Use local files.");
  data.Check("sequence_length", {.low = 2, .high = kSize.high});
  const Section dataset = data.Enter("dataset");
  const v1::Data::Dataset& source = job.data().dataset();
  CheckDataPath(dataset, "path", source.path(), job);
  if (source.has_test_path()) CheckDataPath(dataset, "test_path", source.test_path(), job);
  dataset.Default("split", "train");
  CheckDataPath(dataset, "split", source.split(), job);
  if (source.has_test_split()) CheckDataPath(dataset, "test_split", source.test_split(), job);
  if (source.has_name()) CheckDataPath(dataset, "name", source.name(), job);
  if (source.has_text()) dataset.Text("text", source.text(), kMaxPathBytes);
}

}  // namespace

void ResolveScript(const Section& root, v1::JobSpec& job) {
  ResolveScriptSource(root.Enter("model").Enter("script"), *job.mutable_model()->mutable_script());
  ForbidTrainingSettings(root, job,
                         "a script's job has none. Remove it, and do that in the script.");
}

void ResolveFlower(const Section& root, v1::JobSpec& job) {
  const Section section = root.Enter("model").Enter("flower");
  v1::Model::Flower& flower = *job.mutable_model()->mutable_flower();
  if (!flower.has_app() || flower.app() == "./") flower.set_app(".");
  if (flower.app() != ".") ResolveScriptPath(section, "app", *flower.mutable_app());
  ResolveFiles(section, *flower.mutable_files());
  CheckSettings(section, "config", flower.config());

  constexpr std::string_view kOwn =
      "a Flower app decides that for itself. Remove it, and use model.flower.config.";
  ForbidTrainingSettings(root, job, kOwn);
  // A resolved job has the defaults of these, and may be resolved again.
  const v1::Strategy::FedAvg& fedavg = job.strategy().fedavg();
  root.Require(!job.has_batch_size() || job.batch_size() == kDefaultBatch, "batch_size", kOwn);
  root.Require(!job.has_micro_batch_size() || job.micro_batch_size() == kDefaultBatch,
               "micro_batch_size", kOwn);
  const Section strategy = root.Enter("strategy");
  strategy.Require(job.strategy().has_fedavg(), "", R"(a Flower app trains under "fedavg".)");
  strategy.Require(fedavg.local_epochs() <= 1, "fedavg.local_epochs", kOwn);
  strategy.Require(!fedavg.has_local_steps(), "fedavg.local_steps", kOwn);
  root.Enter("evaluation").Forbid({"max_batches"}, kOwn);
  root.Enter("data").Forbid({"limit"}, kOwn);
  root.Enter("data").Require(!IsBalanced(job) && !job.data().partition().has_dirichlet(),
                             "partition",
                             "a Flower app splits its data by partition-id. Use strided or local.");
}

void ResolveHuggingFace(const Section& root, v1::JobSpec& job) {
  const Section model = root.Enter("model");
  const Section section = model.Enter("huggingface");
  const v1::Model::HuggingFace& source = job.model().huggingface();
  section.Text("name", source.name(), kMaxPathBytes);
  if (source.has_revision()) section.Text("revision", source.revision(), kMaxPathBytes);
  CheckSettings(section, "lora", source.lora());
  model.Forbid({"lora"}, "put it inside model.huggingface, with the fields of PEFT's LoraConfig.");
  model.Forbid({"pretrained"}, "model.huggingface.name says that. Remove it.");
  root.Forbid({"loss"}, "a language model's is the cross entropy. Remove it.");
  root.Enter("strategy")
      .Require(job.strategy().fedavg().proximal_mu() == 0, "fedavg.proximal_mu",
               "model.huggingface has no such term. Remove it.");
  ResolveDataset(root.Enter("data"), job);
}

}  // namespace regatta
