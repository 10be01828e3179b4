#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/base/file.h"
#include "common/rpc/listeners.h"
#include "regatta/v1/hub.pb.h"

namespace regatta {

struct ServerOptions {
  ListenOptions ports;
  Path state_dir;
  // Empty for an embedded lighthouse, which then has `heartbeat_timeout`.
  std::string lighthouse;
  absl::Duration heartbeat_timeout;
  // The file with the token to show to a standalone lighthouse. The default is the token in the
  // credentials' folder.
  std::string lighthouse_token_file = {};
};

// A whole coordinator, serving until it is destroyed.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(ServerOptions options);
  virtual ~Server() = default;

  virtual std::string address() const = 0;
  // Lets rounds in flight finish, and begins no others.
  virtual void BeginShutdown() = 0;
  // Whether stopping now would lose no work.
  virtual bool Quiet() = 0;
  // Which of this job's files the coordinator would let the worker remove.
  virtual std::vector<v1::JobRelease> Releases(const std::string& worker_id,
                                               const std::string& job_id) = 0;
  // A digest of the data, including every site's, as of the job's last stored round. Empty if no
  // round is stored yet.
  virtual std::string DataDigest(const std::string& job_id) = 0;
};

}  // namespace regatta
