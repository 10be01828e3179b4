// The rules of `worker --policy`. Nothing here does I/O.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

inline constexpr size_t kMaxPolicyBytes = 1 << 20;

// From a file's bytes, in the JSON of a job file. InvalidArgument names the rule at fault.
absl::StatusOr<v1::SitePolicy> ParsePolicy(std::string_view bytes);

// Each function below gives the rule that keeps a job out, with the reason, or an empty string if
// no rule does.

using IsInDataFolder = std::function<bool(const Path&)>;
// Checks all that can be told from the assignment itself.
std::string RuleAgainst(const v1::SitePolicy& policy, const v1::Assignment& assignment,
                        const IsInDataFolder& is_there);
// For a job that brings code, whose files have this digest.
std::string RuleAgainstCode(const v1::SitePolicy& policy, std::string_view digest);
// For a round after which all jobs together would have this cost, as in privacy_budget.h.
std::string RuleAgainstCost(const v1::SitePolicy& policy, double cost);

}  // namespace regatta
