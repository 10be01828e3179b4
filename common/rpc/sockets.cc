#include "common/rpc/sockets.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <vector>

namespace regatta {
namespace {

struct Endpoint {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  Descriptor Socket(int type) const {
    return Descriptor(socket(storage.ss_family, type | SOCK_CLOEXEC, 0));
  }
};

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

Address Numeric(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), static_cast<int>(std::strtol(port.data(), nullptr, 10))};
}

struct Interface {
  std::string name;
  std::string host;
  // IPv4, up, and not loopback.
  bool outward;
};

// One for each address.
std::vector<Interface> Interfaces() {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return {};
  std::vector<Interface> found;
  for (const ifaddrs* next = all; next != nullptr; next = next->ifa_next) {
    const int family = next->ifa_addr == nullptr ? AF_UNSPEC : next->ifa_addr->sa_family;
    if (family != AF_INET && family != AF_INET6) continue;
    const socklen_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    found.push_back({next->ifa_name, Numeric(next->ifa_addr, size).host,
                     family == AF_INET && (next->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP});
  }
  freeifaddrs(all);
  return found;
}

}  // namespace

std::optional<std::string> NumericHost(const std::string& host) {
  std::optional<Endpoint> found = Resolve({host, 0});
  if (!found) return std::nullopt;
  return Numeric(found->get(), found->size).host;
}

// Connecting a datagram socket sends nothing, and picks the route.
std::optional<std::string> HostFacing(const Address& server) {
  std::optional<Endpoint> far = Resolve(server);
  if (!far) return std::nullopt;
  const Descriptor socket = far->Socket(SOCK_DGRAM);
  if (connect(socket.get(), far->get(), far->size) != 0) return std::nullopt;
  return LocalEnd(socket).host;
}

std::optional<std::string> OutwardHost() {
  for (const Interface& interface : Interfaces()) {
    if (interface.outward) return interface.host;
  }
  return std::nullopt;
}

std::optional<std::string> InterfaceOf(const std::string& host) {
  for (const Interface& interface : Interfaces()) {
    if (interface.host == host) return interface.name;
  }
  return std::nullopt;
}

Descriptor Listen(const Address& address) {
  std::optional<Endpoint> near = Resolve(address);
  errno = EADDRNOTAVAIL;
  if (!near) return {};
  Descriptor socket = near->Socket(SOCK_STREAM);
  const int on = 1;
  setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const bool open =
      bind(socket.get(), near->get(), near->size) == 0 && listen(socket.get(), SOMAXCONN) == 0;
  return open ? std::move(socket) : Descriptor();
}

Address LocalEnd(const Descriptor& socket) {
  Endpoint own;
  getsockname(socket.get(), own.get(), &own.size);
  return Numeric(own.get(), own.size);
}

Address RemoteEnd(const Descriptor& socket) {
  Endpoint far;
  getpeername(socket.get(), far.get(), &far.size);
  return Numeric(far.get(), far.size);
}

Descriptor BeginConnecting(const Address& address) {
  std::optional<Endpoint> far = Resolve(address, AI_NUMERICHOST);
  if (!far) return {};
  Descriptor socket = far->Socket(SOCK_STREAM | SOCK_NONBLOCK);
  const bool begun = connect(socket.get(), far->get(), far->size) == 0 || errno == EINPROGRESS;
  return begun ? std::move(socket) : Descriptor();
}

}  // namespace regatta
