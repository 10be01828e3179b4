// The part of ResolveJob that checks `model.script`, and refuses what a script does for itself.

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

void ResolveScriptSource(const Section& section, v1::Model::Script& script) {
  section.Choose();
  if (script.has_name()) {
    const absl::Status valid = CheckId(script.name());
    section.Require(valid.ok(), "name", valid.message());
    section.Forbid({"files"}, "nothing travels with a script that is only named. Use path.");
  }
  if (script.has_path()) ResolveScriptPath(section, "path", *script.mutable_path());
  section.Require(std::cmp_less(script.files_size(), kMaxScriptFiles), "files",
                  absl::StrCat("a job has at most ", kMaxScriptFiles, " files."));
  for (std::string& path : *script.mutable_files()) ResolveScriptPath(section, "files", path);
  section.Require(script.config().ByteSizeLong() <= kMaxConfigBytes, "config",
                  "may have at most 64 KiB. Put more in a file, and list that in files.");
  for (const auto& [key, value] : script.config().fields()) {
    section.Require(IsPlainJson(value, 1), "config",
                    absl::StrCat("its numbers must be finite, and it may nest at most ",
                                 kMaxConfigDepth, " deep, unlike ", Quoted(key), "."));
  }
  if (script.config().ByteSizeLong() <= kMaxConfigBytes) ResolveFloats(section, script);
}

}  // namespace

void ResolveScript(const Section& root, v1::JobSpec& job) {
  const Section model = root.Enter("model");
  ResolveScriptSource(model.Enter("script"), *job.mutable_model()->mutable_script());
  constexpr std::string_view kOwn =
      "a script's job has none. Remove it, and do that in the script.";
  root.Forbid({"optimizer", "loss", "precision"}, kOwn);
  model.Forbid({"lora", "pretrained"}, kOwn);
  model.Require(!job.model().activation_checkpointing(), "activation_checkpointing", kOwn);
  const Section data = root.Enter("data");
  for (const std::string& name : data.Given())
    data.Require(name == "partition" || name == "limit", name, kOwn);
  root.Enter("evaluation").Forbid({"holdout"}, kOwn);
  root.Enter("strategy")
      .Require(job.strategy().fedavg().proximal_mu() == 0, "fedavg.proximal_mu", kOwn);
}

}  // namespace regatta
