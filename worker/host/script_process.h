#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/process.h"

namespace regatta {

// A running script, with the two sockets that host.proto describes. The script is either a child of
// the host, or the process that started the daemon. The latter is never signalled.
class ScriptProcess {
 public:
  static absl::StatusOr<std::unique_ptr<ScriptProcess>> Start(const std::string& python,
                                                              const Path& script,
                                                              const Path& working_folder);
  // Hands the two sockets, and `listener` if there is one, to the process at the other end of
  // `caller`.
  static absl::StatusOr<std::unique_ptr<ScriptProcess>> Lend(int caller, int listener = -1);

  // Hangs up. A child has a few seconds to exit, and is then killed with all that it has started.
  ~ScriptProcess();

  int socket() const { return socket_.get(); }
  bool is_child() const { return child_ != nullptr; }
  bool Stopped() const { return StateOfProcess(pid_) == 'T'; }
  // A child's wait status, if it has ended or does so within `limit`.
  std::optional<int> Await(absl::Duration limit);
  // Writes to the alarm socket, and returns the script's stack, innermost call first. The
  // destructor then gives a child no time to exit.
  std::vector<std::string> Interrupt();
  // Makes the destructor kill a child at once, as the child may be waiting for a peer that has
  // gone.
  void GiveUp() { interrupted_ = true; }
  pid_t pid() const { return pid_; }

 private:
  ScriptProcess() = default;
  // Makes both socket pairs, and returns the script's ends.
  absl::StatusOr<std::pair<Descriptor, Descriptor>> MakeSockets();

  Descriptor socket_;
  Descriptor alarm_;
  std::unique_ptr<Child> child_;
  pid_t pid_ = 0;
  bool interrupted_ = false;
};

}  // namespace regatta
