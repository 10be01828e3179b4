#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "common/security/tokens.h"

namespace regatta {

// Stands for /metrics and the status page, where a method is asked for.
inline constexpr std::string_view kReadPages = "/http/pages";

// A method is "/package.Service/Name". Only health checks need no token.
bool IsPublic(std::string_view method);

// PermissionDenied unless the role may call the method. Nobody may call one that is not listed.
absl::Status CheckRole(const Grant& grant, std::string_view method);

// PermissionDenied unless a user or an admin may download, change and delete a job of `owner`. A
// job without one belongs to every user.
absl::Status CheckMayUse(const Grant& grant, std::string_view job_id, std::string_view owner);

}  // namespace regatta
