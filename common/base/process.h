// Child processes and this process's signals.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/base/file.h"

namespace regatta {

struct ChildOptions {
  // The program is looked up in PATH. No shell is involved.
  std::vector<std::string> command;
  // NAME=VALUE entries that override this process's.
  std::vector<std::string> environment = {};
  // Pairs of (our descriptor, the child's number for it). They are applied in this order.
  std::vector<std::pair<int, int>> descriptors = {};
  Path working_folder = {};
  // Keeps the terminal's Ctrl-C from reaching the child. Its whole group is killed with it.
  bool own_group = false;
};

// A process that cannot outlive its owner: the destructor kills it, and so does the kernel when
// the thread that started it ends.
class Child {
 public:
  static absl::StatusOr<std::unique_ptr<Child>> Start(const ChildOptions& options);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  // Its wait status, if it has ended or does so within `limit`.
  std::optional<int> Await(absl::Duration limit);
  void Signal(int signal) const;
  // Whether it is running or waiting for a disk, or has run since the last call.
  bool IsWorking();
  pid_t pid() const { return pid_; }

 private:
  Child(pid_t pid, bool leads_group) : pid_(pid), leads_group_(leads_group) {}

  pid_t pid_;
  bool leads_group_;
  std::optional<int> status_;
  std::string usage_;
};

// The letter that ps shows for a process, such as 'T' if it is stopped. 'X' if there is none.
char StateOfProcess(pid_t pid);

// "exited with code 1", or "was killed by signal 9 (Killed)".
std::string DescribeExit(int wait_status);

// Ends the process without its exit handlers. gRPC's threads outlive main, and would free what
// OpenSSL's handler and static destructors are freeing.
[[noreturn]] void FlushAndExit(int code);

// The folder of the running program.
Path ProgramFolder();

std::string HostName();
// The login name of this process's user.
std::string UserName();

// The cores that this process may use.
unsigned UsableCores();

// Turns SIGINT and SIGTERM into something to wait for, ignores SIGPIPE, detaches stderr, and makes
// room for many open files and threads. Create it before any thread.
class StopSignals {
 public:
  StopSignals();

  // The next signal, or 0 if none comes within `limit`.
  int Await(absl::Duration limit);
  // Waits for a signal, however long that takes.
  void AwaitStop();
  // Readable while a signal is pending.
  int descriptor() const { return fd_.get(); }

 private:
  Descriptor fd_;
};

}  // namespace regatta
