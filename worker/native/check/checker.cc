#include "worker/native/check/checker.h"

#include <poll.h>
#include <sys/wait.h>

#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "worker/daemon/trainer_child.h"

namespace regatta {
namespace {

constexpr int kPollMilliseconds = 100;
// How long any one trial may take. The first includes loading LibTorch, perhaps over a network.
constexpr absl::Duration kSilence = absl::Minutes(4);

// Whether something else ended the trainer, such as the kernel for want of memory.
bool WasStopped(std::optional<int> status) {
  if (!status || !WIFSIGNALED(*status)) return false;
  return WTERMSIG(*status) == SIGKILL || WTERMSIG(*status) == SIGTERM ||
         WTERMSIG(*status) == SIGINT || WTERMSIG(*status) == SIGUSR1;
}

std::string WithoutFullStop(std::string_view text) {
  return Printable(absl::StripSuffix(text.substr(0, text.find('\n')), "."), 400);
}

}  // namespace

absl::StatusOr<CheckRecord> RunChecker(const internal::CheckOrder& order,
                                       const CheckWatchers& watchers) {
  ASSIGN_OR_RETURN(TrainerChild child, TrainerChild::Start({"check"}, order.config(), kSilence));
  child.socket().Send(order);
  CheckRecord record;
  for (absl::Time heard = MonotonicNow(); MonotonicNow() < heard + kSilence;) {
    if (watchers.interrupted()) return absl::CancelledError("interrupted.");
    pollfd wanted{.fd = child.socket().descriptor(), .events = POLLIN, .revents = 0};
    poll(&wanted, 1, kPollMilliseconds);
    const bool connected = child.socket().Pump();
    child.ReadOutput();
    for (internal::CheckNews news; child.socket().Receive(news); heard = MonotonicNow()) {
      if (news.has_begun()) record.unfinished = news.begun();
      if (news.has_done()) {
        record.unfinished.reset();
        watchers.on_trial(record.trials.emplace_back(news.done()));
      }
      if (news.has_error()) record.failure = WithoutFullStop(news.error());
      record.passing = news.passing();
      if (news.has_error() || news.finished()) return record;
    }
    if (connected) continue;
    // Ctrl-C reaches the trainer too.
    if (watchers.interrupted()) return absl::CancelledError("interrupted.");
    record.failure = WithoutFullStop(child.DescribeEnd());
    record.passing = WasStopped(child.AwaitEnd());
    return record;
  }
  record.failure = absl::StrCat("the trainer hung for ", absl::FormatDuration(kSilence));
  return record;
}

}  // namespace regatta
