#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/rpc/address.h"
#include "common/security/credentials.h"

namespace regatta {

// The arguments of the client commands. Each command uses some of them.
struct Arguments {
  std::string coordinator = kDefaultCoordinator;
  Credentials credentials;
  // A job file, a job's id or a worker's id.
  std::string subject;
  std::vector<std::string> overrides;
  std::string data_dir;
  bool json = false;
  bool wait = false;
  bool follow = false;
  std::string worker;
  std::string out;
  std::optional<uint32_t> round;
  bool best = false;
  bool overwrite = false;
  std::string priority;
  // Filters for `list`. `audit` uses `owner` and `name` too, for its --user and --job.
  std::vector<std::string> states;
  std::string owner;
  std::string name;
};

// What is asked for goes to stdout, and progress to stderr.
namespace commands {

// Replaces a `subject` that is a job's name, or the start of its id, with the id.
absl::Status Identify(Arguments& arguments, bool only_looking);

absl::Status Validate(const Arguments& arguments);
absl::Status Submit(const Arguments& arguments);
absl::Status Status(const Arguments& arguments);
absl::Status Watch(const Arguments& arguments);
absl::Status Wait(const Arguments& arguments);
absl::Status Events(const Arguments& arguments);
absl::Status Logs(const Arguments& arguments);
absl::Status Pause(const Arguments& arguments);
absl::Status Resume(const Arguments& arguments);
absl::Status Priority(const Arguments& arguments);
absl::Status Cancel(const Arguments& arguments);
absl::Status Delete(const Arguments& arguments);
absl::Status Download(const Arguments& arguments);
absl::Status List(const Arguments& arguments);
absl::Status Workers(const Arguments& arguments);
absl::Status ShowAudit(const Arguments& arguments);
absl::Status Drain(const Arguments& arguments);
absl::Status Evict(const Arguments& arguments);

}  // namespace commands
}  // namespace regatta
