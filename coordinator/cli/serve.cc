#include "coordinator/cli/serve.h"

#include <sys/stat.h>

#include "common/base/log.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "common/base/supervisor.h"
#include "common/base/time.h"
#include "coordinator/service/server.h"
#include "lighthouse/membership.h"

namespace regatta {

absl::Status Serve(const ServeOptions& options) {
  const bool has_timeout = options.heartbeat_timeout != absl::InfiniteDuration();
  if (has_timeout && !options.lighthouse.empty()) {
    return absl::InvalidArgumentError(
        "with --lighthouse, set --heartbeat-timeout on that program.");
  }
  umask(S_IRWXG | S_IRWXO);
  StopSignals signals;
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server,
                   Server::Start({.ports = options.ports,
                                  .state_dir = options.state_dir,
                                  .lighthouse = options.lighthouse,
                                  .heartbeat_timeout = has_timeout ? options.heartbeat_timeout
                                                                   : kDefaultHeartbeatTimeout,
                                  .lighthouse_token_file = options.lighthouse_token_file}));
  LogInfo("state is in ", options.state_dir);
  NotifySupervisor("READY=1");
  signals.AwaitStop();
  NotifySupervisor("STOPPING=1");
  LogInfo("stopping once the rounds in flight are stored, or in ",
          absl::FormatDuration(options.grace));
  server->BeginShutdown();
  const absl::Time give_up = MonotonicNow() + options.grace;
  while (!server->Quiet() && MonotonicNow() < give_up &&
         signals.Await(absl::Milliseconds(20)) == 0) {
  }
  return absl::OkStatus();
}

}  // namespace regatta
