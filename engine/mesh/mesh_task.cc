#include "engine/mesh/mesh_task.h"

#include "common/base/status_macros.h"

namespace regatta {

absl::StatusOr<Path> SpoolOf(const HubSession& hub) {
  if (!hub.plan().sharded) return Path();
  // A mesh takes no snapshots, and the daemon removes that file when the job ends.
  Path spool = hub.daemon().config().snapshot_path();
  RETURN_IF_ERROR(MakePrivateFolders(spool.parent_path()));
  return spool;
}

absl::StatusOr<std::unique_ptr<MeshTask>> MeshTask::Open(HubSession& hub, Memory& memory,
                                                         Replicable& replicable,
                                                         std::function<absl::Status()> watch) {
  const internal::TrainerConfig& config = hub.daemon().config();
  if (memory.port == nullptr) {
    ASSIGN_OR_RETURN(memory.port, ProbePort::Open(config.advertise(), hub.work().lighthouse));
  }
  if (memory.held != nullptr && !memory.held->Suits(hub.assignment())) memory.held.reset();
  ASSIGN_OR_RETURN(Path spool, SpoolOf(hub));
  const Replica::Orders orders = Replica::OrdersOf(
      hub.assignment(), config.worker(), config.incarnation(), memory.port->address().ToString());
  return std::unique_ptr<MeshTask>(
      new MeshTask(hub, memory, replicable, std::move(watch), orders, std::move(spool)));
}

MeshTask::MeshTask(HubSession& hub, Memory& memory, Replicable& replicable,
                   std::function<absl::Status()> watch, const Replica::Orders& orders, Path spool)
    : hub_(hub),
      quorum_({.lighthouse = hub.work().lighthouse,
               .host = memory.port->address().host,
               .patience = FromProto(hub.job().timeouts().stall()),
               .draining = [&hub] { return hub.daemon().draining(); },
               .pausing = [&hub] { return hub.daemon().pausing(); }}),
      recorder_(hub, std::move(spool)),
      session_(orders, memory.held,
               {.quorum = quorum_,
                .archive = recorder_,
                .replicable = replicable,
                .tick =
                    [&hub, watch = std::move(watch)](absl::Duration rest) {
                      RETURN_IF_ERROR(hub.Rest(rest));
                      return watch();
                    },
                .enter = [&hub](std::string_view phase) { hub.Enter(phase); }}) {}

absl::Status MeshTask::Run() {
  const absl::Status ran = session_.Run();
  quorum_.Close();
  RETURN_IF_ERROR(ran);
  do {
    hub_.Enter("sending");
  } while (recorder_.storing() && hub_.work().canceller->Pause(kRetryPause));
  return hub_.Commit({});
}

}  // namespace regatta
