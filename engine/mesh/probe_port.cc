#include "engine/mesh/probe_port.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/rpc/sockets.h"

namespace regatta {
namespace {

// Time for one lost packet to be sent again.
constexpr absl::Duration kProbeTime = absl::Seconds(2);
constexpr int kPollMilliseconds = 5;

absl::StatusOr<std::string> HostFacingLighthouse(const std::string& server) {
  ASSIGN_OR_RETURN(const Address address, ParseAddress("the lighthouse", server));
  if (std::optional<std::string> host = HostFacing(address)) return *std::move(host);
  return absl::UnavailableError("there is no route to the lighthouse at " + server + ".");
}

Descriptor BeginProbe(const std::string& text) {
  const absl::StatusOr<Address> address = ParseAddress("", text);
  return address.ok() ? BeginConnecting(*address) : Descriptor();
}

}  // namespace

absl::StatusOr<std::unique_ptr<ProbePort>> ProbePort::Open(const std::string& host,
                                                           const std::string& lighthouse) {
  ASSIGN_OR_RETURN(const std::string own, host.empty() ? HostFacingLighthouse(lighthouse) : host);
  if (Descriptor socket = Listen({own, 0}); socket.valid()) {
    Address address = LocalEnd(socket);
    return std::unique_ptr<ProbePort>(new ProbePort(std::move(socket), std::move(address)));
  }
  return absl::FailedPreconditionError(
      absl::StrCat("--advertise: ", Quoted(own), " is not an address of this machine. Behind NAT, ",
                   R"(use "transport": "hub".)"));
}

ProbePort::ProbePort(Descriptor socket, Address address)
    : socket_(std::move(socket)), address_(std::move(address)), thread_([this] {
        while (true) {
          if (Descriptor(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC)).valid()) continue;
          if (errno == EINVAL) return;  // The socket has been shut down.
          absl::SleepFor(absl::Milliseconds(kPollMilliseconds));
        }
      }) {}

ProbePort::~ProbePort() {
  shutdown(socket_.get(), SHUT_RDWR);
  thread_.join();
}

absl::StatusOr<std::vector<size_t>> FindUnreachable(
    const std::vector<std::string>& addresses, const std::function<absl::Status()>& keep_waiting) {
  std::vector<Descriptor> sockets;
  std::vector<pollfd> pending;
  for (const std::string& address : addresses) {
    sockets.push_back(BeginProbe(address));
    pending.push_back({.fd = sockets.back().get(), .events = POLLOUT, .revents = 0});
  }
  std::vector<bool> reached(addresses.size());
  const absl::Time give_up = MonotonicNow() + kProbeTime;
  // The last look comes after the deadline, in case this process was itself paused.
  for (bool last = false;
       !last && std::ranges::any_of(pending, [](pollfd p) { return p.fd >= 0; });) {
    RETURN_IF_ERROR(keep_waiting());
    last = MonotonicNow() >= give_up;
    poll(pending.data(), pending.size(), kPollMilliseconds);
    for (size_t i = 0; i < pending.size(); ++i) {
      if (pending[i].revents == 0) continue;
      reached[i] = (pending[i].revents & POLLERR) == 0;
      pending[i].fd = -1;
    }
  }
  std::vector<size_t> unreachable;
  for (size_t i = 0; i < reached.size(); ++i) {
    if (!reached[i]) unreachable.push_back(i);
  }
  return unreachable;
}

}  // namespace regatta
