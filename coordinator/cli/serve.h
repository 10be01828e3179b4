#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/rpc/listeners.h"

namespace regatta {

struct ServeOptions {
  ListenOptions ports{.listen = "127.0.0.1:29520"};
  std::string state_dir;
  std::string lighthouse;
  std::string lighthouse_token_file;
  // Infinite stands for the default.
  absl::Duration heartbeat_timeout = absl::InfiniteDuration();
  absl::Duration grace = absl::Seconds(25);
};

// `coordinator serve`: runs until SIGTERM or SIGINT. It then waits until the rounds in flight are
// stored, the grace period has passed, or a second signal comes.
absl::Status Serve(const ServeOptions& options);

}  // namespace regatta
