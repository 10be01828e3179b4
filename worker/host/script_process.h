#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/process.h"

namespace regatta {

// One life of a script, with the two sockets that host.proto describes. It is a child of the host,
// or else the process that started the daemon, which is never signalled.
class ScriptProcess {
 public:
  static absl::StatusOr<std::unique_ptr<ScriptProcess>> Start(const std::string& python,
                                                              const Path& script,
                                                              const Path& working_folder);
  // Hands the sockets to the process at the other end of `caller`, and `listener` if there is one.
  static absl::StatusOr<std::unique_ptr<ScriptProcess>> Lend(int caller, int listener = -1);

  // Hangs up. A child has a few seconds to exit, and is then killed with all that it has started.
  ~ScriptProcess();

  int socket() const { return socket_.get(); }
  bool is_child() const { return child_ != nullptr; }
  bool Stopped() const { return StateOfProcess(pid_) == 'T'; }
  // A child's wait status, if it has ended or does so within `limit`.
  std::optional<int> Await(absl::Duration limit);
  // Raises the alarm, and gives the script's stack, innermost call first. A child then has no more
  // time to exit.
  std::vector<std::string> Interrupt();
  // A child gets no time to exit, as it may be waiting for a peer that has gone.
  void GiveUp() { interrupted_ = true; }
  pid_t pid() const { return pid_; }

 private:
  ScriptProcess() = default;
  // Gives the script's ends.
  absl::StatusOr<std::pair<Descriptor, Descriptor>> MakeSockets();

  Descriptor socket_;
  Descriptor alarm_;
  std::unique_ptr<Child> child_;
  pid_t pid_ = 0;
  bool interrupted_ = false;
};

}  // namespace regatta
