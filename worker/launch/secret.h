#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "regatta/internal/launch.pb.h"

namespace regatta {

// Within the results folder, unless --secret-file names another file.
inline constexpr const char* kSecretFile = ".secret";

// InvalidArgument unless the file is this user's, nobody else may read it, and it holds enough.
absl::StatusOr<std::string> ReadLaunchSecret(const std::string& path);

// What the ranks prove that they belong with. Rank 0 makes the one in the results folder, and the
// others wait for it. Empty under --insecure.
absl::StatusOr<std::string> ObtainLaunchSecret(const internal::LaunchOrder& order);

}  // namespace regatta
