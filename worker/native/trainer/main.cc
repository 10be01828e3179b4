// The trainer: the only program that loads LibTorch. A worker starts one for each job, and
// one to check its GPU. `worker launch` and `worker predict` become one.
#include <sched.h>
#include <sys/stat.h>

#include <csignal>
#include <cstdio>
#include <iostream>

#include "common/base/command_line.h"
#include "common/base/process.h"
#include "common/base/text.h"
#include "worker/native/text/withheld.h"
#include "worker/native/trainer/check.h"
#include "worker/native/trainer/describe.h"
#include "worker/native/trainer/launch.h"
#include "worker/native/trainer/predict.h"
#include "worker/native/trainer/task_runner.h"
#include "worker/native/training/runtime.h"

namespace regatta {
namespace {

void Attempt(TaskRunner& runner, HubSession& session) {
  const absl::Status status = Catching([&] { return runner.Run(); });
  if (status.ok() || absl::IsAborted(status)) return;
  v1::TaskFailure failure;
  failure.set_error(Printable(status.message(), 1900));
  if (failure.error().find(kWithheld) != std::string::npos)
    *failure.mutable_error() +=
        " To see all of this, run `worker describe` with the job at the site.";
  failure.set_permanent(absl::IsFailedPrecondition(status));
  failure.set_transient(runner.IsShortage(status));
  if (failure.permanent()) {
    for (const uint32_t name : runner.IntactPrivateStates()) failure.add_intact_states(name);
  }
  session.Fail(failure, /*fatal=*/absl::IsInternal(status));
}

// Keeps this thread, and all that it starts later, from preempting others when they wake. Gloo's
// thread spins while a sender holds a socket's lock, so if it preempted that sender it would spin
// for a whole time slice. A policy that the user has chosen stays.
void NeverPreempt() {
  const sched_param usual{};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &usual);
}

int Main() {
  if (struct stat facts{}; fstat(kTrainerSocket, &facts) != 0 || !S_ISSOCK(facts.st_mode)) {
    std::cerr << "error: only `worker` starts this program.\n";
    return kExitUsage;
  }
  // These signals may be sent to the whole process group, and what to do about them is the daemon's
  // choice.
  for (const int signal : {SIGINT, SIGTERM, SIGPIPE}) std::signal(signal, SIG_IGN);
  PrepareGrpc();
  // Gloo announces each new group on std::cout, so that stream is silenced. Our own lines go to
  // stderr.
  std::cout.setstate(std::ios::failbit);
  DaemonLink daemon(DaemonLink::OnHangUp::kExit);
  const internal::TrainerConfig& config = daemon.config();
  if (config.min_rows() > 0) WithholdData();
  PrepareRuntime(static_cast<int>(config.threads()));
  HubSession session(daemon);
  TaskRunner runner(session);
  while (true) {
    session.Enter("idle");
    if (session.Begin(absl::Hours(1))) Attempt(runner, session);
  }
}

}  // namespace
}  // namespace regatta

int main(int argc, char** argv) {
  // NCCL prints its log to stdout. That is a pipe here, so the lines would wait in a buffer.
  setlinebuf(stdout);
  regatta::NeverPreempt();
  if (argc == 3 && std::string_view(argv[1]) == "launch") regatta::RunNativeRank(argv[2]);
  if (argc == 3 && std::string_view(argv[1]) == "predict") return regatta::RunPrediction(argv[2]);
  if (argc == 3 && std::string_view(argv[1]) == "describe") return regatta::RunDescription(argv[2]);
  if (argc == 2 && std::string_view(argv[1]) == "check") regatta::RunCheck();
  return regatta::Main();
}
