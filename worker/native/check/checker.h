#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "worker/native/check/judge.h"

namespace regatta {

struct CheckWatchers {
  // Is asked several times a second whether to give up.
  std::function<bool()> interrupted = [] { return false; };
  std::function<void(const internal::Trial&)> on_trial = [](const internal::Trial&) {};
};

// Has a trainer run the order's trials in a child process, so that a crash or a hang is only
// recorded as a failure. Cancelled if the check was interrupted.
absl::StatusOr<CheckRecord> RunChecker(const internal::CheckOrder& order,
                                       const CheckWatchers& watchers);

}  // namespace regatta
