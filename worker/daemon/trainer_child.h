// How the worker starts the trainer program and a script's host.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/process.h"
#include "engine/agent/message_socket.h"
#include "regatta/internal/trainer.pb.h"

namespace regatta {

Path TrainerProgram();

// The NAME=VALUE entries that let the trainer load PyTorch from where the wheel's console script
// found it.
std::vector<std::string> TrainerLibraryEnvironment();

// Replaces this process by a trainer, whose arguments are `role` and the number of an open file
// that holds `order`. `stall` is the job's `timeouts.stall`. It returns only if that fails.
absl::Status BecomeTrainer(const char* role, const internal::TrainerConfig& config,
                           const google::protobuf::Message& order,
                           absl::Duration stall = absl::InfiniteDuration());

// A trainer or a script's host, with a socket to it, and a pipe from its output. Destroying it
// kills the process, and whatever a host has started.
class TrainerChild {
 public:
  static absl::StatusOr<TrainerChild> Start(const std::vector<std::string>& arguments,
                                            const internal::TrainerConfig& config,
                                            absl::Duration stall);
  // `caller` is the socket of a Caller, or -1.
  static absl::StatusOr<TrainerChild> StartHost(const internal::TrainerConfig& config, int caller);

  MessageSocket& socket() { return socket_; }
  // The child has sent something when one of these descriptors is readable.
  std::vector<int> descriptors() const { return {socket_.descriptor(), output_.get()}; }
  bool IsWorking() { return child_->IsWorking(); }
  // The lines that the child has written since the last call. Does not block.
  std::vector<std::string> ReadOutput();

  // Call these two only once the socket has closed. They block briefly. AwaitEnd returns the wait
  // status.
  std::optional<int> AwaitEnd() { return child_->Await(absl::Seconds(1)); }
  std::string DescribeEnd();

 private:
  static absl::StatusOr<TrainerChild> Spawn(ChildOptions options);
  TrainerChild(std::unique_ptr<Child> child, Descriptor socket, Descriptor output)
      : child_(std::move(child)), socket_(std::move(socket)), output_(std::move(output)) {}

  std::unique_ptr<Child> child_;
  MessageSocket socket_;
  Descriptor output_;
  bool host_ = false;
  std::string partial_line_;
  std::string last_line_;
};

}  // namespace regatta
