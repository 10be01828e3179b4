#include "worker/host/command.h"

#include <fcntl.h>
#include <sys/prctl.h>

#include <csignal>

#include "common/base/command_line.h"
#include "common/base/heap.h"
#include "common/base/process.h"
#include "worker/daemon/caller.h"
#include "worker/host/host.h"

namespace regatta {

int HostScripts(int /*argc*/, char** /*argv*/) {
  if (MakerOf(kTrainerSocket) == 0)
    return ExitCode(absl::InvalidArgumentError("only `worker` starts a script's host."));
  // These signals may be sent to the whole process group. They are blocked rather than ignored,
  // because a script would inherit an ignored signal.
  sigset_t unwanted;
  sigemptyset(&unwanted);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) sigaddset(&unwanted, signal);
  pthread_sigmask(SIG_BLOCK, &unwanted, nullptr);
  // The host outlives a killed daemon for long enough to end the script. It also adopts the
  // script's orphaned processes.
  prctl(PR_SET_PDEATHSIG, 0);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  for (const int socket : {kTrainerSocket, kCallerSocket}) fcntl(socket, F_SETFD, FD_CLOEXEC);
  PrepareGrpc();
  TuneHeapForServing();
  DaemonLink daemon(DaemonLink::OnHangUp::kCancel);
  HubSession session(daemon);
  while (!daemon.hung_up()) {
    if (!session.busy()) session.Enter("idle");
    if (session.busy() || session.Begin(absl::Seconds(1))) Host(session).Run();
  }
  daemon.Join();
  FlushAndExit(kExitDone);
}

}  // namespace regatta
