#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "regatta/internal/launch.pb.h"

namespace regatta {

// The secret's file within the results folder, unless --secret-file names another file.
inline constexpr const char* kSecretFile = ".secret";

// InvalidArgument unless the file is this user's, nobody else may read it, and the secret is long
// enough.
absl::StatusOr<std::string> ReadLaunchSecret(const std::string& path);

// The secret with which the ranks prove that they belong to the launch. Rank 0 makes the secret's
// file if there is none, and the others wait for it. Empty under --insecure.
absl::StatusOr<std::string> ObtainLaunchSecret(const internal::LaunchOrder& order);

}  // namespace regatta
