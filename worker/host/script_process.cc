#include "worker/host/script_process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <fstream>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "engine/agent/message_socket.h"
#include "worker/daemon/caller.h"

namespace regatta {
namespace {

constexpr absl::Duration kExitPatience = absl::Seconds(5);
constexpr size_t kMaxStackBytes = 1 << 16;

// The host is a subreaper, so the children of each process that it kills become its own.
void KillDescendants() {
  const absl::Time give_up = MonotonicNow() + absl::Seconds(2);
  while (waitpid(-1, nullptr, WNOHANG) >= 0 && MonotonicNow() < give_up) {
    for (const Path& thread : EntriesOf("/proc/self/task")) {
      std::ifstream children(thread / "children");
      for (pid_t child = 0; children >> child;) kill(child, SIGKILL);
    }
    absl::SleepFor(absl::Milliseconds(1));
  }
}

}  // namespace

absl::StatusOr<std::pair<Descriptor, Descriptor>> ScriptProcess::MakeSockets() {
  std::array<Descriptor, 2> theirs;
  for (size_t i = 0; Descriptor* ours : {&socket_, &alarm_}) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
      return FileError(errno, "start", "the script");
    *ours = Descriptor(ends[0]);
    theirs[i++] = Descriptor(ends[1]);
  }
  return std::pair(std::move(theirs[0]), std::move(theirs[1]));
}

absl::StatusOr<std::unique_ptr<ScriptProcess>> ScriptProcess::Start(const std::string& python,
                                                                    const Path& script,
                                                                    const Path& working_folder) {
  std::unique_ptr<ScriptProcess> process(new ScriptProcess);
  ASSIGN_OR_RETURN(const auto theirs, process->MakeSockets());
  const Descriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  // With -m, a file of the working folder could stand in for the package.
  const char* start =
      "import sys; sys.path[:] = filter(None, sys.path); "
      " from regatta._loop.start import main; main()";
  ASSIGN_OR_RETURN(process->child_, Child::Start({.command = {python, "-u", "-c", start, script},
                                                  .descriptors = {{nothing.get(), STDIN_FILENO},
                                                                  {theirs.first.get(), 3},
                                                                  {theirs.second.get(), 4}},
                                                  .working_folder = working_folder}));
  process->pid_ = process->child_->pid();
  return process;
}

absl::StatusOr<std::unique_ptr<ScriptProcess>> ScriptProcess::Lend(int caller, int listener) {
  std::unique_ptr<ScriptProcess> process(new ScriptProcess);
  process->pid_ = MakerOf(caller);
  ASSIGN_OR_RETURN(const auto theirs, process->MakeSockets());
  const std::array<int, 3> sockets = {theirs.first.get(), theirs.second.get(), listener};
  const size_t bytes = (listener < 0 ? 2 : 3) * sizeof(int);
  char byte = 0;
  iovec data{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof sockets)> control{};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = control.data();
  message.msg_controllen = CMSG_SPACE(bytes);
  cmsghdr* rights = CMSG_FIRSTHDR(&message);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(bytes);
  std::memcpy(CMSG_DATA(rights), sockets.data(), bytes);
  if (sendmsg(caller, &message, MSG_NOSIGNAL) != 1)
    return FileError(errno, "reach", "the Python process");
  return process;
}

ScriptProcess::~ScriptProcess() {
  socket_ = Descriptor();
  if (child_ == nullptr) return;
  if (!interrupted_) child_->Await(kExitPatience);
  child_.reset();
  KillDescendants();
}

std::optional<int> ScriptProcess::Await(absl::Duration limit) {
  return child_ == nullptr ? std::nullopt : child_->Await(limit);
}

std::vector<std::string> ScriptProcess::Interrupt() {
  interrupted_ = true;
  send(alarm_.get(), "!", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
  // A child's main thread writes its stack from the signal's handler, even within native code.
  if (child_ != nullptr && !Await(absl::ZeroDuration())) syscall(SYS_tgkill, pid_, pid_, SIGURG);
  std::string stack;
  std::array<char, 4096> buffer{};
  pollfd wanted{.fd = alarm_.get(), .events = POLLIN, .revents = 0};
  while (stack.size() < kMaxStackBytes && poll(&wanted, 1, stack.empty() ? 1000 : 100) > 0) {
    const ssize_t got = recv(alarm_.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (got <= 0) break;
    stack.append(buffer.data(), got);
  }
  return absl::StrSplit(stack, '\n', absl::SkipEmpty());
}

}  // namespace regatta
