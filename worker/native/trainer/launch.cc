#include "worker/native/trainer/launch.h"

#include <unistd.h>

#include <iostream>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/command_line.h"
#include "common/base/detached_stderr.h"
#include "common/base/text.h"
#include "worker/launch/command.h"
#include "worker/native/trainer/launched_rank.h"
#include "worker/native/training/runtime.h"

namespace regatta {
namespace {

int CodeFor(int signal) { return signal == SIGINT ? 128 + signal : kExitRequeue; }

// Launchers repeat their signals, so only a second Ctrl-C cuts a checkpoint short.
[[noreturn]] void WatchSignals(LaunchedRank& rank, std::atomic<int>& first) {
  const sigset_t signals = LaunchSignals();
  for (int signal = 0;;) {
    sigwait(&signals, &signal);
    const int earlier = first;
    if (earlier == 0) first = signal;
    if (!rank.Stop() || (earlier == SIGINT && signal == SIGINT)) _exit(CodeFor(signal));
  }
}

}  // namespace

void RunLaunchedRank(const char* descriptor) {
  internal::LaunchOrder order;
  if (int fd = -1; !absl::SimpleAtoi(descriptor, &fd) || !order.ParseFromFileDescriptor(fd)) {
    _exit(ExitCode(absl::InvalidArgumentError("only `worker launch` starts this program so.")));
  }
  std::signal(SIGPIPE, SIG_IGN);
  DetachStderr();
  // Gloo announces its group there.
  std::cout.setstate(std::ios::failbit);
  PrepareRuntime(static_cast<int>(order.config().threads()));
  LaunchedRank rank(order);
  std::atomic<int> signal = 0;
  std::thread([&] { WatchSignals(rank, signal); }).detach();

  absl::Status status = Catching([&] { return rank.Run(); });
  rank.LetGoOfResults();
  FlushStderr();
  std::cout.clear();
  std::cout << rank.last_words() << std::flush;
  // Threads of LibTorch and of the group may still be running, so nothing is destroyed.
  if (absl::IsCancelled(status)) _exit(CodeFor(signal));
  if (!status.ok() && order.place().size() > 1) {
    status = Prefixed(absl::StrCat("rank ", order.place().rank()), status);
  }
  const int code = ExitCode(status);
  FlushStderr();
  _exit(code);
}

}  // namespace regatta
