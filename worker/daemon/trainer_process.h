#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/agent/watchdog.h"
#include "worker/daemon/trainer_child.h"

namespace regatta {

// The daemon's handle on one trainer, or on one script's host. Destroying it kills the process.
class TrainerProcess {
 public:
  struct News {
    std::vector<std::string> output;
    // Lines for the job's log, even where `output` stays at the site.
    std::vector<std::string> notes;
    std::optional<v1::TaskFailure> failure;
    // Set, with the reason, once the trainer is of no more use.
    std::optional<std::string> end;
  };

  // `caller` is as for TrainerChild::StartHost.
  static absl::StatusOr<std::unique_ptr<TrainerProcess>> Start(
      const internal::TrainerConfig& config, const v1::Assignment& assignment, int caller,
      absl::Time now);

  const std::string& job_id() const { return job_id_; }
  bool keeps_output() const { return keeps_output_; }

  void Send(const v1::Assignment& assignment, const std::string& lighthouse);
  // If the process has asked for a flush, tells it that its output so far has reached the
  // coordinator.
  void ConfirmFlush();
  // Asks a host to end its script and then exit. Poll allows a few seconds for that. Returns false
  // for a trainer, which is simply destroyed.
  bool Retire(absl::Time now);
  bool retiring() const { return retire_by_.has_value(); }
  // Does not block, except briefly for a process that is exiting.
  News Poll(bool has_task, Watchdog::Limits limits, absl::Time now);

  const internal::Pulse& pulse() const { return pulse_; }
  // Poll has something to do when one of these descriptors is readable.
  std::vector<int> descriptors() const { return child_.descriptors(); }

 private:
  TrainerProcess(TrainerChild child, bool host, absl::Time now);
  std::string DescribeEnd();

  TrainerChild child_;
  bool host_;
  std::string job_id_;
  bool keeps_output_ = false;
  std::optional<absl::Time> retire_by_;
  internal::Order order_;
  Watchdog watchdog_;
  internal::Pulse pulse_;
  bool has_pulsed_ = false;
};

}  // namespace regatta
