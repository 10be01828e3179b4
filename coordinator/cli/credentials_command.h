#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace regatta {

struct CredentialsOptions {
  std::string folder;
  std::vector<std::string> hosts;
  std::vector<std::string> workers;
  std::vector<std::string> users;
  std::vector<std::string> admins;
  std::vector<std::string> viewers;
  std::vector<std::string> revoked;
  // How many days the new certificates and tokens last. A `token_days` of zero means for ever.
  double days = 825;
  double token_days = 0;
  absl::Duration overlap = absl::Hours(1);
};

// `coordinator credentials`: makes a cluster's folder of credentials, or adds to it. A token is
// accepted before its holder's file has it, so an interrupted run locks nobody out.
absl::Status MakeCredentials(const CredentialsOptions& options);

}  // namespace regatta
