// The variables that huggingface_hub reads, with its precedence and its defaults.
#pragma once

#include <string>

#include "absl/time/time.h"
#include "common/base/file.h"

namespace regatta {

struct HubSettings {
  // Without a final slash.
  std::string endpoint;
  Path cache;
  // May be empty. A secret: it belongs in no message.
  std::string token;
  // Where a login leaves the token.
  Path token_file;
  // The variable that forbids using the network, if one does.
  std::string offline_by;
  // How long the hub may be silent when asked about a file, and when sending one.
  absl::Duration describe_patience;
  absl::Duration download_patience;
  // Whether to wait for a hub that is busy or out of reach. With a cached copy, there is no need.
  bool retry = true;
};

HubSettings ReadHubSettings();

}  // namespace regatta
