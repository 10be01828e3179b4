#include "common/base/command_line.h"
#include "common/base/log.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "common/rpc/client.h"
#include "common/rpc/listeners.h"
#include "lighthouse/service.h"

namespace regatta {
namespace {

absl::Status Serve(const ListenOptions& options, absl::Duration heartbeat_timeout) {
  RETURN_IF_ERROR(CheckHeartbeatTimeout(heartbeat_timeout));
  StopSignals signals;
  QuietenGrpc();
  LighthouseService service(heartbeat_timeout);
  const Probes probes{.ready = [] { return absl::OkStatus(); },
                      .collect = [&](Metrics& metrics) { service.Collect(metrics); }};
  ASSIGN_OR_RETURN(const auto listeners, Listeners::Start(options, {&service}, probes));
  while (signals.Await(absl::Hours(1)) == 0) {
  }
  LogInfo("stopping");
  service.Stop();
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  ListenOptions options{.listen = "127.0.0.1:29510"};
  absl::Duration heartbeat_timeout = kDefaultHeartbeatTimeout;
  Command command("lighthouse", "Tracks which workers are alive, and each job's quorum.",
                  "  lighthouse --listen 127.0.0.1:29510\n"
                  "  coordinator serve --lighthouse 127.0.0.1:29510");
  options.AddTo(command);
  command.AddSetting("--heartbeat-timeout", &heartbeat_timeout,
                     "How long a silent worker still counts as alive");
  return command.Run(argc, argv, [&] { return ExitCode(Serve(options, heartbeat_timeout)); });
}

}  // namespace
}  // namespace regatta

int main(int argc, char** argv) { return regatta::Main(argc, argv); }
