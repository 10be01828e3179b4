#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace regatta {

inline constexpr const char* kDefaultCoordinator = "localhost:29520";

struct Address {
  // A name, or an IPv4 or IPv6 address without brackets.
  std::string host;
  int port = 0;

  std::string ToString() const;
  bool IsLoopback() const;
};

// Parses HOST:PORT or [IPV6]:PORT. `flag` names the option in the error.
absl::StatusOr<Address> ParseAddress(std::string_view flag, std::string_view text);

// Like ParseAddress, for an address to listen on. That must be on loopback unless `open`.
absl::StatusOr<Address> ParseListenAddress(std::string_view flag, std::string_view text, bool open);

}  // namespace regatta
