// The trainer: the only program that loads LibTorch. A worker starts one for each job.
#include <c10/util/Exception.h>
#include <sys/stat.h>

#include <csignal>
#include <iostream>

#include "common/base/command_line.h"
#include "common/base/text.h"
#include "worker/trainer/task_runner.h"

namespace regatta {
namespace {

void Attempt(TaskRunner& runner, DaemonLink& daemon, const DaemonLink::Work& work) {
  absl::Status status;
  // After an exception, the device's state cannot be trusted, so a new trainer takes over.
  bool fatal = true;
  try {
    status = runner.Run(work);
    fatal = absl::IsInternal(status);
  } catch (const c10::Error& error) {
    status = absl::InternalError(error.what_without_backtrace());
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (status.ok() || absl::IsAborted(status)) return;
  v1::TaskFailure failure;
  *failure.mutable_ref() = work.assignment.task().ref();
  failure.set_error(Printable(status.message()));
  failure.set_permanent(absl::IsFailedPrecondition(status));
  daemon.Fail(failure, fatal);
}

int Main() {
  if (struct stat facts{}; fstat(kTrainerSocket, &facts) != 0 || !S_ISSOCK(facts.st_mode)) {
    std::cerr << "error: only `worker` starts this program.\n";
    return kExitUsage;
  }
  // These may be sent to the whole process group, and what to do about them is the daemon's choice.
  for (const int signal : {SIGINT, SIGTERM, SIGPIPE}) std::signal(signal, SIG_IGN);
  QuietenGrpc();
  // Gloo announces each new group there. Our own lines go to stderr.
  std::cout.setstate(std::ios::failbit);
  DaemonLink daemon;
  PrepareRuntime(static_cast<int>(daemon.config().threads()));
  TaskRunner runner(daemon);
  while (true) Attempt(runner, daemon, daemon.Next());
}

}  // namespace
}  // namespace regatta

int main() { return regatta::Main(); }
