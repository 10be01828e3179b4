#include "coordinator/cli/follow.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/job/traits.h"
#include "coordinator/cli/reports.h"

namespace regatta {
namespace {

constexpr absl::Duration kLinePeriod = absl::Seconds(10);
// Every job waits for a moment as it starts, which is not worth a line.
constexpr absl::Duration kWaitWorthALine = absl::Seconds(1);

class Display {
 public:
  ~Display() { Erase(); }

  void Print(const std::string& line) {
    Erase();
    std::cerr << line;
    printed_ = MonotonicNow();
  }

  void Show(const v1::JobStatus& status) {
    const std::string activity = FormatActivity(status);
    if (winsize size{}; ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 20) {
      Erase();
      std::cerr << Printable(activity, size.ws_col - 8U);
      drawn_ = true;
    }
    // A reason to wait gets a line of its own on a terminal too, where it may not have fitted.
    const bool waiting = !status.waiting_for().empty();
    const bool newly = waiting && !wait_printed_;
    // Without a terminal, the time left gets a line now and then, however many others there are.
    const absl::Time since = status.has_seconds_left() && !newly ? shown_ : printed_;
    if ((newly || !drawn_) && MonotonicNow() - since >= (newly ? kWaitWorthALine : kLinePeriod)) {
      Print(activity + "\n");
      shown_ = printed_;
      wait_printed_ = true;
    }
    wait_printed_ &= waiting;
    if (!status.advice().empty() && !std::exchange(advised_, true)) {
      Print("Advice: " + Printable(status.advice()) + "\n");
    }
  }

 private:
  void Erase() {
    if (std::exchange(drawn_, false)) std::cerr << "\r\033[K";
  }

  bool drawn_ = false;
  bool wait_printed_ = false;
  bool advised_ = false;
  // When any line was last printed, and when a line with the job's activity was.
  absl::Time printed_ = MonotonicNow();
  absl::Time shown_ = printed_;
};

}  // namespace

absl::StatusOr<v1::JobStatus> FollowJob(const CoordinatorClient& client, const std::string& job_id,
                                        Canceller& canceller, bool rounds_only) {
  Display display;
  v1::ReadLogRequest unread;
  unread.set_job_id(job_id);
  const auto print = [&](const v1::LogEntry& entry) {
    if (!rounds_only || entry.kind() == "committed" || entry.kind() == "evaluated" ||
        entry.kind() == "data")
      display.Print(FormatEntry(entry));
  };
  return client.Watch(job_id, canceller, [&](const v1::JobStatus& status) {
    // What cannot be read now is read with the next status.
    client.ReadLog(unread, print).IgnoreError();
    // Only a caller (see RunOptions) uses `rounds_only`. It is its job's only worker, so do not
    // tell the user to start one.
    if (!rounds_only || status.waiting_for().empty()) display.Show(status);
  });
}

absl::Status OutcomeOf(const v1::JobStatus& status) {
  if (status.state() == v1::JOB_STATE_SUCCEEDED) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat("job ", status.id(), " ", StateName(status.state()), ": ", status.reason()));
}

}  // namespace regatta
