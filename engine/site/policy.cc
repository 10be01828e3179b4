#include "engine/site/policy.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/base/file.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/job/privacy_budget.h"
#include "common/job/readings.h"
#include "common/job/section.h"
#include "common/job/traits.h"
#include "common/json/read_message.h"
#include "common/results/job_upload.h"

namespace regatta {
namespace {

using Names = google::protobuf::RepeatedPtrField<std::string>;

bool Lists(const Names& names, std::string_view name) {
  return std::ranges::count(names, name) > 0;
}

// After a symbolic link, ".." may lead anywhere.
bool ClimbsUp(const Path& path) { return std::ranges::count(path, Path("..")) > 0; }

// The path without "." and without a final slash. The data folder itself gives an empty path.
Path Plain(const Path& path) { return (path / "x").lexically_normal().parent_path(); }

// An empty list or a null could mean "none" or "any", and the two are too far apart to guess.
absl::Status CheckNothingEmpty(const Json& rules, const std::string& path) {
  for (const auto& [key, value] : rules.items()) {
    if (value.is_null() || (value.is_array() && value.empty() && key != "scripts")) {
      return absl::InvalidArgumentError(JoinPath(path, key) +
                                        ": is empty. Fill it in, or remove it to allow anything.");
    }
    if (value.is_object()) RETURN_IF_ERROR(CheckNothingEmpty(value, JoinPath(path, key)));
  }
  return absl::OkStatus();
}

void CheckNames(const Section& root, const v1::SitePolicy& policy) {
  std::vector<std::string> kinds;
  const auto& choice = *v1::Model::descriptor()->real_oneof_decl(0);
  kinds.reserve(choice.field_count());
  for (int i = 0; i < choice.field_count(); ++i) kinds.emplace_back(choice.field(i)->name());
  for (const std::string& model : policy.models()) {
    root.Require(std::ranges::count(kinds, model) > 0, "models",
                 Quoted(model) + " is no kind of model. " + SuggestChoice(model, kinds));
  }
  for (const std::string& user : policy.users())
    root.Require(!user.empty(), "users", "a name is empty.");
  const auto is_digits = [](std::string_view text) {
    return text.size() == 64 && text.find_first_not_of("0123456789abcdef") == std::string::npos;
  };
  for (const std::string& script : policy.scripts()) {
    std::string_view rest = script;
    root.Require(absl::ConsumePrefix(&rest, "sha256:") ? is_digits(rest)
                                                       : CheckId(rest).ok() && !is_digits(rest),
                 "scripts",
                 Quoted(script) + R"( is neither a name from --script nor the whole "sha256:..." )"
                                  "that `worker digest JOB.json` prints.");
  }
  for (const std::string& path : policy.paths()) {
    root.Require(!path.empty() && !ClimbsUp(path) && path.find_first_of("*{") == std::string::npos,
                 "paths",
                 Quoted(path) + R"( must name a file or a folder, without "..", "*" or "{".)");
  }
}

std::string RuleAgainstScript(const v1::SitePolicy& policy, const v1::JobSpec& job) {
  const v1::Model& model = job.model();
  if (!IsScript(job) || HasJobFiles(job)) return "";
  const std::string name = model.has_huggingface() ? "huggingface" : model.script().name();
  return Lists(policy.scripts(), name) ? "" : "scripts: " + Quoted(name) + " is not listed";
}

std::string RuleAgainstPaths(const v1::SitePolicy& policy, const v1::Assignment& assignment,
                             const IsInDataFolder& is_there) {
  if (policy.paths().empty()) return "";
  const v1::Model& model = assignment.job().model();
  std::vector<std::string> paths = DataPathsOf(assignment.job());
  if (model.has_huggingface()) paths.push_back(model.huggingface().name());
  for (const std::string& given : paths) {
    const Path path =
        absl::StrReplaceAll(given, {{kShardPlaceholder, absl::StrCat(assignment.slot())}});
    // Hugging Face's libraries look on their hub for a name that the data folder lacks.
    if (model.has_huggingface() && path.is_relative() && !ClimbsUp(path) && !is_there(path))
      continue;
    const auto holds = [&](const Path& allowed) {
      return allowed.is_absolute() == path.is_absolute() && LiesWithin(Plain(path), Plain(allowed));
    };
    if (ClimbsUp(path) || std::ranges::none_of(policy.paths(), holds))
      return "paths: " + Quoted(path.string()) + " is not within those that are listed";
  }
  return "";
}

std::string RuleAgainstColumns(const v1::SitePolicy& policy, const v1::JobSpec& job) {
  if (policy.columns().empty() || DataPathsOf(job).empty()) return "";
  // Any other source could read a table whole, as text.
  const v1::Data::Csv& table = job.data().csv();
  if (table.features().empty() || !table.has_label())
    return "columns: a job must use data.csv, and name its features and its label";
  const auto folded = [](std::string_view name) {
    return CaseFolded(absl::StripAsciiWhitespace(name));
  };
  Names used = table.features();
  *used.Add() = table.label();
  for (const std::string& column : used) {
    if (std::ranges::count(policy.columns(), folded(column), folded) == 0)
      return "columns: " + Quoted(column) + " is not listed";
  }
  return "";
}

// A job could use these to pick out the rows that have one value, and see whether it then fails.
bool RewritesCells(const v1::JobSpec& job) {
  return !job.data().csv().replace().empty() || !LabelMapOf(job).empty();
}

std::string RuleAgainstPrivacy(const v1::SitePolicy::Demands& wanted, const v1::Privacy& given) {
  if (wanted.has_secure_aggregation() && !given.has_secure_aggregation())
    return "privacy: a job must have privacy.secure_aggregation";
  if (given.secure_aggregation().threshold() < wanted.secure_aggregation().threshold()) {
    return absl::StrCat("privacy: the threshold of secure_aggregation must be at least ",
                        wanted.secure_aggregation().threshold());
  }
  if (wanted.has_differential() && !given.has_differential())
    return "privacy: a job must have privacy.differential";
  return "";
}

}  // namespace

absl::StatusOr<v1::SitePolicy> ParsePolicy(std::string_view bytes) {
  ASSIGN_OR_RETURN(const std::string text, DecodeText(bytes));
  if (absl::StripAsciiWhitespace(text).empty())
    return absl::InvalidArgumentError("the file is empty. The least policy is {}.");
  ASSIGN_OR_RETURN(const Json json, ParseDocument(text));
  v1::SitePolicy policy;
  RETURN_IF_ERROR(ReadMessage(json, policy));
  if (!json.is_object()) return absl::InvalidArgumentError("it must hold a JSON object.");
  RETURN_IF_ERROR(CheckNothingEmpty(json, ""));
  absl::Status error;
  const Section root(policy, error);
  CheckNames(root, policy);
  const v1::SitePolicy::Demands& wanted = policy.privacy();
  root.Require(
      !policy.has_privacy() || wanted.has_secure_aggregation() || wanted.has_differential(),
      "privacy", "give it secure_aggregation, differential or both, or remove it.");
  if (wanted.has_differential()) {
    const Section differential = root.Enter("privacy").Enter("differential");
    differential.Require(differential.Has("max_epsilon"), "max_epsilon",
                         "is needed. Without it, a job could ask for next to no noise.");
    differential.Check("max_epsilon", kPositive);
    differential.Number("delta", kDefaultDelta, {.low = 1e-30, .high = 0.1});
  }
  RETURN_IF_ERROR(error);
  return policy;
}

std::string RuleAgainst(const v1::SitePolicy& policy, const v1::Assignment& assignment,
                        const IsInDataFolder& is_there) {
  const v1::JobSpec& job = assignment.job();
  if (!policy.users().empty() && !Lists(policy.users(), assignment.owner())) {
    return assignment.owner().empty() ? "users: the job has no owner"
                                      : "users: " + Quoted(assignment.owner()) + " is not listed";
  }
  if (!policy.models().empty() && !Lists(policy.models(), KindOf(job.model())))
    return "models: " + Quoted(KindOf(job.model())) + " is not listed";
  for (const std::string& rule :
       {RuleAgainstScript(policy, job), RuleAgainstPaths(policy, assignment, is_there),
        RuleAgainstColumns(policy, job)}) {
    if (!rule.empty()) return rule;
  }
  if (policy.has_privacy() && RewritesCells(job))
    return "privacy: a job must not have replace or label_map in its data";
  return RuleAgainstPrivacy(policy.privacy(), job.privacy());
}

std::string RuleAgainstCode(const v1::SitePolicy& policy, std::string_view digest) {
  if (Lists(policy.scripts(), digest)) return "";
  return absl::StrCat("scripts: the job's code has the digest ", digest, ", which is not listed");
}

std::string RuleAgainstCost(const v1::SitePolicy& policy, double cost) {
  const v1::SitePolicy::Demands::Differential& cap = policy.privacy().differential();
  if (!cap.has_max_epsilon()) return "";
  if (EpsilonOf(cost, cap.delta()) <= cap.max_epsilon()) return "";
  return absl::StrFormat(
      "privacy: another round would take the site's epsilon over all jobs past its max_epsilon of "
      "%g. A job with more noise costs less, or the site can raise its cap",
      cap.max_epsilon());
}

}  // namespace regatta
