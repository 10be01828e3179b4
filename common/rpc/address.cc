#include "common/rpc/address.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace regatta {

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

bool Address::IsLoopback() const {
  if (in_addr v4{}; inet_pton(AF_INET, host.c_str(), &v4) == 1)
    return ntohl(v4.s_addr) >> 24 == 127;
  if (in6_addr v6{}; inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return absl::EqualsIgnoreCase(host, "localhost");
}

absl::StatusOr<Address> ParseAddress(std::string_view flag, std::string_view text) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const auto allowed = [bracketed](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(bracketed ? ".:%" : ".-_", c);
  };
  int port = 0;
  if (colon == std::string_view::npos || host.empty() || !std::ranges::all_of(host, allowed) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port < 0 || port > 65535) {
    return absl::InvalidArgumentError(absl::StrCat(
        flag, ": ", Quoted(text), " is not HOST:PORT, such as localhost:29520 or [::1]:29520."));
  }
  return Address{std::string(host), port};
}

absl::StatusOr<Address> ParseListenAddress(std::string_view flag, std::string_view text,
                                           bool open) {
  ASSIGN_OR_RETURN(Address address, ParseAddress(flag, text));
  if (!address.IsLoopback() && !open) {
    return absl::InvalidArgumentError(
        absl::StrCat(flag, ": ", address.ToString(),
                     " can be reached from other machines, and nothing would protect it. Give a "
                     "server --credentials, "
                     "open a worker's --http with --public-metrics, or add --insecure if you trust "
                     "the network."));
  }
  return address;
}

}  // namespace regatta
