#include "common/rpc/owner_gate.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <utility>

#include "common/rpc/peer_user.h"
#include "common/rpc/sockets.h"

namespace regatta {

OwnerGate::OwnerGate(Descriptor listener, Take take)
    : listener_(std::move(listener)), take_(std::move(take)), thread_([this] { Run(); }) {}

OwnerGate::~OwnerGate() {
  closing_.Raise();
  shutdown(listener_.get(), SHUT_RDWR);
  thread_.join();
}

void OwnerGate::Run() {
  while (!closing_.raised()) {
    Descriptor connection(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!connection.valid()) {
      // Open files may be short for a moment.
      closing_.Await(absl::Milliseconds(20));
      continue;
    }
    // If the user cannot be found, the connection is closed and not refused. A caller who is still
    // there then tries again.
    const std::optional<uid_t> user = UserAt(RemoteEnd(connection), LocalEnd(connection));
    if (!user) continue;
    const int on = 1;
    setsockopt(connection.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    take_(connection.Release(), *user == geteuid());
  }
}

}  // namespace regatta
