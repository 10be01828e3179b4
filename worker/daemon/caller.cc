#include "worker/daemon/caller.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/process.h"
#include "common/base/text.h"
#include "engine/agent/message_socket.h"

namespace regatta {

pid_t MakerOf(int socket) {
  ucred maker{};
  socklen_t size = sizeof maker;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &maker, &size) == 0 ? maker.pid : 0;
}

absl::StatusOr<Caller> Caller::Meet(int descriptor) {
  // The socket moves above the descriptor numbers that are handed to child processes.
  constexpr int kLowest = 10;
  Caller caller;
  caller.pid_ = MakerOf(descriptor);
  absl::Status stranger =
      absl::InvalidArgumentError("--caller: only the Python package starts a worker so.");
  if (caller.pid_ == 0) return stranger;
  caller.socket_ = Descriptor(fcntl(descriptor, F_DUPFD_CLOEXEC, kLowest));
  MessageSocket first{Descriptor(descriptor)};
  first.Pump();
  if (!first.Receive(caller.introduction_)) return stranger;
  if (caller.introduction_.version() == REGATTA_VERSION) return caller;
  return absl::FailedPreconditionError(absl::StrCat(
      "the Python package is release ", Printable(caller.introduction_.version(), 40), ", and ",
      (ProgramFolder() / "worker").string(), " is ", REGATTA_VERSION, ". Install one release."));
}

bool Caller::Gone() const {
  pollfd wanted{.fd = socket_.get(), .events = POLLIN, .revents = 0};
  const char state = StateOfProcess(pid_);
  return poll(&wanted, 1, 0) > 0 || state == 'Z' || state == 'X';
}

absl::Duration Caller::StoppedFor(absl::Time now) {
  const bool stopped = StateOfProcess(pid_) == 'T';
  stopped_since_ = stopped ? std::min(stopped_since_, now) : absl::InfiniteFuture();
  return stopped ? now - stopped_since_ : absl::ZeroDuration();
}

}  // namespace regatta
