#include "worker/mesh/beacon.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"

namespace regatta {
namespace {

// Time for one lost packet to be sent again.
constexpr absl::Duration kProbeTime = absl::Seconds(2);
constexpr int kPollMilliseconds = 5;

struct Endpoint {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  Descriptor Socket(int type) const {
    return Descriptor(socket(storage.ss_family, type | SOCK_CLOEXEC, 0));
  }
};

// Gloo cannot join the two families, so a name that has both gives IPv4.
std::optional<Endpoint> Resolve(const Address& address, int flags = 0) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found) !=
      0) {
    return std::nullopt;
  }
  const addrinfo* best = found;
  for (const addrinfo* next = found; next != nullptr; next = next->ai_next) {
    if (best->ai_family != AF_INET && next->ai_family == AF_INET) best = next;
  }
  Endpoint endpoint{.size = best->ai_addrlen};
  std::memcpy(&endpoint.storage, best->ai_addr, endpoint.size);
  freeaddrinfo(found);
  return endpoint;
}

Address LocalEnd(const Descriptor& socket) {
  Endpoint own;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getsockname(socket.get(), own.get(), &own.size);
  getnameinfo(own.get(), own.size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), static_cast<int>(std::strtol(port.data(), nullptr, 10))};
}

// Connecting a datagram socket sends nothing, and picks the route.
absl::StatusOr<std::string> HostFacing(const std::string& server) {
  ASSIGN_OR_RETURN(const Address address, ParseAddress("the lighthouse", server));
  if (std::optional<Endpoint> far = Resolve(address)) {
    const Descriptor socket = far->Socket(SOCK_DGRAM);
    if (connect(socket.get(), far->get(), far->size) == 0) return LocalEnd(socket).host;
  }
  return absl::UnavailableError("there is no route to the lighthouse at " + server + ".");
}

// Invalid if it has failed already.
Descriptor BeginConnecting(const std::string& text) {
  const absl::StatusOr<Address> address = ParseAddress("", text);
  std::optional<Endpoint> far = address.ok() ? Resolve(*address, AI_NUMERICHOST) : std::nullopt;
  if (!far) return {};
  Descriptor socket = far->Socket(SOCK_STREAM | SOCK_NONBLOCK);
  const bool begun = connect(socket.get(), far->get(), far->size) == 0 || errno == EINPROGRESS;
  return begun ? std::move(socket) : Descriptor();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Beacon>> Beacon::Open(const std::string& host,
                                                     const std::string& lighthouse) {
  ASSIGN_OR_RETURN(const std::string own, host.empty() ? HostFacing(lighthouse) : host);
  if (std::optional<Endpoint> near = Resolve({own, 0})) {
    Descriptor socket = near->Socket(SOCK_STREAM);
    if (bind(socket.get(), near->get(), near->size) == 0 && listen(socket.get(), SOMAXCONN) == 0) {
      Address address = LocalEnd(socket);
      return std::unique_ptr<Beacon>(new Beacon(std::move(socket), std::move(address)));
    }
  }
  return absl::FailedPreconditionError(
      absl::StrCat("--advertise: ", Quoted(own), " is not an address of this machine. Behind NAT, ",
                   R"(use "transport": "hub".)"));
}

Beacon::Beacon(Descriptor socket, Address address)
    : socket_(std::move(socket)), address_(std::move(address)), thread_([this] {
        while (true) {
          if (Descriptor(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC)).valid()) continue;
          if (errno == EINVAL) return;  // The socket has been shut down.
          absl::SleepFor(absl::Milliseconds(kPollMilliseconds));
        }
      }) {}

Beacon::~Beacon() {
  shutdown(socket_.get(), SHUT_RDWR);
  thread_.join();
}

absl::StatusOr<std::vector<size_t>> ProbeBeacons(
    const std::vector<std::string>& addresses, const std::function<absl::Status()>& keep_waiting) {
  std::vector<Descriptor> sockets;
  std::vector<pollfd> pending;
  for (const std::string& address : addresses) {
    sockets.push_back(BeginConnecting(address));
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
