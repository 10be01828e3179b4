#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/process.h"
#include "regatta/internal/trainer.pb.h"
#include "worker/daemon/message_socket.h"
#include "worker/daemon/watchdog.h"

namespace regatta {

Path TrainerProgram();
// NAME=VALUE entries for it.
std::vector<std::string> TrainerEnvironment(const internal::TrainerConfig& config);
// Replaces this process by a trainer, whose arguments are `role` and the number of an open file
// that holds `order`. It returns only if that fails.
absl::Status BecomeTrainer(const char* role, const internal::TrainerConfig& config,
                           const google::protobuf::Message& order);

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
      const internal::TrainerConfig& config, absl::Time now);

  void Send(const v1::Assignment& assignment, const std::string& lighthouse);
  // Does not block, except briefly for a process that is exiting.
  News Poll(bool has_task, Watchdog::Limits limits, absl::Time now);

  const internal::Pulse& pulse() const { return pulse_; }
  // Poll has something to do when one of them is readable.
  std::vector<int> descriptors() const { return {socket_.descriptor(), output_.get()}; }

 private:
  TrainerProcess(std::unique_ptr<Child> child, Descriptor socket, Descriptor output,
                 absl::Time now);
  std::vector<std::string> ReadOutput();
  std::string DescribeEnd();

  std::unique_ptr<Child> child_;
  MessageSocket socket_;
  Descriptor output_;
  std::string partial_line_;
  std::string last_line_;
  Watchdog watchdog_;
  internal::Pulse pulse_;
};

}  // namespace regatta
