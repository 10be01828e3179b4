#include <algorithm>

#include "common/base/command_line.h"
#include "common/base/log.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "common/base/supervisor.h"
#include "common/rpc/client.h"
#include "common/rpc/listeners.h"
#include "lighthouse/service.h"
#include "lighthouse/torchft_service.h"

namespace regatta {
namespace {

struct Flags {
  ListenOptions ports{.listen = "127.0.0.1:29510"};
  absl::Duration heartbeat_timeout = kDefaultHeartbeatTimeout;
  // As torchft's own server spells them.
  std::string bind;
  std::optional<uint32_t> min_replicas;
  std::optional<uint32_t> join_timeout_ms;
  std::optional<uint32_t> quorum_tick_ms;
  std::optional<uint32_t> heartbeat_timeout_ms;
};

absl::Status Serve(Flags flags) {
  if (!flags.bind.empty()) {
    RETURN_IF_ERROR(ParseAddress("--bind", flags.bind).status());
    flags.ports.listen = flags.bind;
  }
  ASSIGN_OR_RETURN(const ListenOptions ports, flags.ports.Resolve());
  const absl::Duration timeout = flags.heartbeat_timeout_ms
                                     ? absl::Milliseconds(*flags.heartbeat_timeout_ms)
                                     : flags.heartbeat_timeout;
  RETURN_IF_ERROR(CheckHeartbeatTimeout(timeout));
  const absl::Duration tick = absl::Milliseconds(flags.quorum_tick_ms.value_or(100));
  if (tick == absl::ZeroDuration() || tick > timeout / 4) {
    return absl::InvalidArgumentError(
        "--quorum_tick_ms must be from 1 to a quarter of the heartbeat timeout.");
  }
  PrepareGrpc();
  StopSignals signals;
  ASSIGN_OR_RETURN(const std::unique_ptr<Guard> guard, Guard::Open(ports.credentials.token_file));
  LighthouseService own(timeout, *guard);
  TorchftService torchft({.min = std::max(flags.min_replicas.value_or(1), 1U),
                          .join_timeout = absl::Milliseconds(flags.join_timeout_ms.value_or(60000)),
                          .needs_majority = true},
                         timeout, tick);
  std::vector<grpc::Service*> services = own.services();
  services.push_back(&torchft);
  const Probes probes{.ready = [] { return absl::OkStatus(); },
                      .collect =
                          [&](Metrics& metrics) {
                            own.Collect(metrics);
                            torchft.Collect(metrics);
                          }};
  ASSIGN_OR_RETURN(const auto listeners, Listeners::Start(ports, services, probes, *guard));
  NotifySupervisor("READY=1");
  signals.AwaitStop();
  NotifySupervisor("STOPPING=1");
  LogInfo("stopping");
  own.Stop();
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  Flags flags;
  Command command("lighthouse",
                  "Tracks which workers are alive, each job's quorum, and which mesh steps commit. "
                  "It also serves torchft's clients.",
                  "  lighthouse --listen 127.0.0.1:29510\n"
                  "  coordinator serve --lighthouse 127.0.0.1:29510\n"
                  "  TORCHFT_LIGHTHOUSE=http://127.0.0.1:29510 torchrun train.py");
  flags.ports.AddTo(command);
  flags.ports.AddSecurityTo(command);
  command.AddLogFormat()
      .AddSetting("--heartbeat-timeout", &flags.heartbeat_timeout,
                  "How long a silent worker still counts as alive")
      .AddSetting("--bind", &flags.bind, "torchft's name for --listen")
      .AddSetting("--heartbeat_timeout_ms", &flags.heartbeat_timeout_ms,
                  "torchft's name for --heartbeat-timeout")
      .AddSetting("--min_replicas", &flags.min_replicas, "The smallest torchft quorum (default: 1)")
      .AddSetting("--join_timeout_ms", &flags.join_timeout_ms,
                  "How long to wait for live torchft replicas to ask (default: 60000)")
      .AddSetting("--quorum_tick_ms", &flags.quorum_tick_ms,
                  "How often to look for a torchft quorum between requests (default: 100)");
  return command.Run(argc, argv, [&] { return ExitCode(Serve(flags)); });
}

}  // namespace
}  // namespace regatta

int main(int argc, char** argv) { regatta::FlushAndExit(regatta::Main(argc, argv)); }
