// Who a token stands for. Nothing here does I/O, and no error repeats a token or a line.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace regatta {

enum class Role { kWorker, kUser, kViewer, kAdmin };

std::string_view RoleName(Role role);

struct Grant {
  Role role = Role::kViewer;
  // A worker's name is its id, or a prefix of ids followed by '*'.
  std::string name;
  absl::Time expires = absl::InfiniteFuture();

  // Whether it may act as that worker.
  bool Covers(std::string_view worker_id) const;
  // PermissionDenied unless it Covers that worker.
  absl::Status CheckIs(std::string_view worker_id) const;
};

// By the token's SHA-256, in hexadecimal.
using Grants = std::map<std::string, Grant>;

// Random, with a prefix that tells it from a path.
std::string NewToken();
bool LooksLikeToken(std::string_view text);
absl::Status CheckHolderName(Role role, std::string_view name);

// Lines of "ROLE NAME sha256:DIGEST [EXPIRY]", and comments. InvalidArgument names the line.
absl::StatusOr<Grants> ParseGrants(std::string_view text);
std::string FormatGrants(const Grants& grants);

// Unauthenticated if the token is empty, unknown or expired.
absl::StatusOr<Grant> Identify(const Grants& grants, std::string_view token, absl::Time now);

}  // namespace regatta
