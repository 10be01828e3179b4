// The little of plain TCP that peers need to find one another, and servers to know their callers.
#pragma once

#include <optional>
#include <string>

#include "common/base/file.h"
#include "common/rpc/address.h"

namespace regatta {

// A host's numeric address. Gloo cannot mix IPv4 and IPv6, so a name that has both gives IPv4.
std::optional<std::string> NumericHost(const std::string& host);
// The numeric address of this machine from which `server` is reached.
std::optional<std::string> HostFacing(const Address& server);
// The first IPv4 address of this machine that is not loopback.
std::optional<std::string> OutwardHost();
// The name of the interface that has this numeric address.
std::optional<std::string> InterfaceOf(const std::string& host);

// Invalid, with errno set, if it cannot.
Descriptor Listen(const Address& address);
// The numeric addresses of a socket's two ends.
Address LocalEnd(const Descriptor& socket);
Address RemoteEnd(const Descriptor& socket);
// Starts to connect to a numeric address, without waiting. The result is invalid if that has failed
// already.
Descriptor BeginConnecting(const Address& address);

}  // namespace regatta
