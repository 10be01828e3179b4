#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/daemon/trainer_child.h"
#include "worker/daemon/watchdog.h"

namespace regatta {

// The daemon's hold on one trainer. Destroying it kills the process.
class TrainerProcess {
 public:
  struct News {
    std::vector<std::string> output;
    std::optional<v1::TaskFailure> failure;
    // Why the trainer is of no more use, if it is not.
    std::optional<std::string> end;
  };

  static absl::StatusOr<std::unique_ptr<TrainerProcess>> Start(
      const internal::TrainerConfig& config, absl::Duration stall, absl::Time now);

  void Send(const v1::Assignment& assignment, const std::string& lighthouse);
  // Does not block, except briefly for a process that is exiting.
  News Poll(bool has_task, Watchdog::Limits limits, absl::Time now);

  const internal::Pulse& pulse() const { return pulse_; }
  // Poll has something to do when one of them is readable.
  std::vector<int> descriptors() const { return child_.descriptors(); }

 private:
  TrainerProcess(TrainerChild child, absl::Time now);
  std::string DescribeEnd();

  TrainerChild child_;
  Watchdog watchdog_;
  internal::Pulse pulse_;
  bool has_pulsed_ = false;
};

}  // namespace regatta
