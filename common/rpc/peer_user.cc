#include "common/rpc/peer_user.h"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/base/file.h"

namespace regatta {
namespace {

// One end of a connection, as the kernel has it.
struct SocketEnd {
  explicit SocketEnd(const Address& address) : port(address.port) {
    v4 = inet_pton(AF_INET, address.host.c_str(), words.data()) == 1;
    if (!v4) inet_pton(AF_INET6, address.host.c_str(), words.data());
  }

  // As /proc/net/tcp or tcp6 spells it. An IPv6 socket has an IPv4 address within a longer one.
  std::string Spelt(bool in_tcp6) const {
    if (!in_tcp6) return absl::StrFormat("%08X:%04X", words[0], port);
    const std::array<uint32_t, 4> all = v4 ? std::array{0U, 0U, htonl(0xffff), words[0]} : words;
    return absl::StrFormat("%08X%08X%08X%08X:%04X", all[0], all[1], all[2], all[3], port);
  }

  std::array<uint32_t, 4> words{};
  uint16_t port;
  bool v4;
};

struct SocketOwner {
  uid_t user = 0;
  uint64_t inode = 0;
};

// One look-up, however many sockets there are.
std::optional<SocketOwner> AskKernel(const SocketEnd& far, const SocketEnd& near) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header.nlmsg_len = sizeof request;
  request.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  request.header.nlmsg_flags = NLM_F_REQUEST;
  request.body.sdiag_family = far.v4 ? AF_INET : AF_INET6;
  request.body.sdiag_protocol = IPPROTO_TCP;
  request.body.idiag_states = ~0U;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = htons(far.port);
  id.idiag_dport = htons(near.port);
  std::ranges::copy(far.words, id.idiag_src);
  std::ranges::copy(near.words, id.idiag_dst);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  const Descriptor kernel(socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (send(kernel.get(), &request, sizeof request, 0) < 0 ||
      recv(kernel.get(), &reply, sizeof reply, MSG_DONTWAIT) != sizeof reply ||
      reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return std::nullopt;
  }
  // If the connection is gone, the kernel answers with whatever listens on that port.
  if (reply.body.id.idiag_dport != id.idiag_dport) return SocketOwner();
  return SocketOwner{reply.body.idiag_uid, reply.body.idiag_inode};
}

// Reads the list of every socket. Sandboxes such as gVisor offer nothing else.
SocketOwner SearchLists(const SocketEnd& far, const SocketEnd& near) {
  for (const bool tcp6 : {false, true}) {
    const std::string ends = absl::StrFormat(": %s %s ", far.Spelt(tcp6), near.Spelt(tcp6));
    std::ifstream list(tcp6 ? "/proc/self/net/tcp6" : "/proc/self/net/tcp");
    for (std::string line; (tcp6 || far.v4) && std::getline(list, line);) {
      if (line.find(ends) == std::string::npos) continue;
      const std::vector<std::string_view> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
      SocketOwner owner;
      if (fields.size() > 9 && absl::SimpleAtoi(fields[7], &owner.user) &&
          absl::SimpleAtoi(fields[9], &owner.inode) && owner.inode != 0)
        return owner;
    }
  }
  return {};
}

}  // namespace

std::optional<uid_t> UserAt(const Address& far, const Address& near) {
  const std::optional<SocketOwner> asked = AskKernel(SocketEnd(far), SocketEnd(near));
  const SocketOwner owner = asked ? *asked : SearchLists(SocketEnd(far), SocketEnd(near));
  return owner.inode == 0 ? std::nullopt : std::optional(owner.user);
}

bool IsOwnUser(const Address& far, const Address& near) { return UserAt(far, near) == geteuid(); }

}  // namespace regatta
