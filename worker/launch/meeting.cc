#include "worker/launch/meeting.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/base/process.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"
#include "common/rpc/sockets.h"

namespace regatta {
namespace {

using Order = internal::LaunchOrder;

constexpr const char* kLoopback = "127.0.0.1";
constexpr size_t kMaxNoticeBytes = 256;
constexpr int kConnectMilliseconds = 2000;
constexpr absl::Duration kRetry = absl::Milliseconds(50);
constexpr absl::Duration kSilentWait = absl::Seconds(10);

Path NoticePath(const Order& order) { return Path(order.out()) / ".master"; }
bool IsLoopback(const std::string& host) { return Address{host, 0}.IsLoopback(); }

bool SpansMachines(const Order& order) {
  return order.place().local_size() > 0 && order.place().local_size() < order.place().size();
}

// Returns `host` unless it is missing or loopback. Many machines resolve their own name to a
// loopback address.
std::string Outward(const std::optional<std::string>& host) {
  return host && !IsLoopback(*host) ? *host : OutwardHost().value_or(kLoopback);
}

bool Answers(const Address& address) {
  const Descriptor socket = BeginConnecting(address);
  pollfd wanted{.fd = socket.get(), .events = POLLOUT, .revents = 0};
  return socket.valid() && poll(&wanted, 1, kConnectMilliseconds) == 1 && wanted.revents == POLLOUT;
}

absl::Status Host(const Order& order, bool local, Meeting& meeting) {
  const bool by_notice = order.place().master_host().empty();
  if (by_notice) meeting.master.host = meeting.host;
  const char* anywhere = meeting.master.host.find(':') == std::string::npos ? "0.0.0.0" : "::";
  meeting.listener = Listen({local ? meeting.master.host : anywhere, meeting.master.port});
  if (!meeting.listener.valid()) {
    return absl::FailedPreconditionError(
        absl::StrCat("rank 0 cannot listen on port ", meeting.master.port, ": ",
                     std::strerror(errno), ". Choose another --master-port."));
  }
  meeting.master.port = LocalEnd(meeting.listener).port;
  if (!by_notice) return absl::OkStatus();
  meeting.notice = std::make_unique<ScratchPath>(NoticePath(order));
  const ScratchPath fresh(NoticePath(order).string() + ".new");
  RETURN_IF_ERROR(WriteWholeFile(fresh.path(), meeting.master.ToString()));
  return Publish(fresh.path(), NoticePath(order));
}

// Waits until rank 0 answers. An address that an earlier launch left in the notice file is passed
// over, as nobody answers there.
absl::Status Visit(const Order& order, Meeting& meeting) {
  const bool by_notice = order.place().master_host().empty();
  const std::string what = by_notice ? "rank 0's address in " + NoticePath(order).string()
                                     : "rank 0 at " + meeting.master.ToString();
  const absl::Time start = MonotonicNow();
  for (bool said = false; MonotonicNow() < start + FromProto(order.job().timeouts().stall());
       absl::SleepFor(kRetry)) {
    if (by_notice) {
      const std::string text = ReadWholeFile(NoticePath(order), kMaxNoticeBytes).value_or("");
      meeting.master = ParseAddress("", text).value_or(Address());
    }
    if (Answers(meeting.master)) return absl::OkStatus();
    if (MonotonicNow() > start + kSilentWait && !std::exchange(said, true)) {
      std::cerr << absl::StrCat("rank ", order.place().rank(), " is waiting for ", what, "\n");
    }
  }
  return absl::UnavailableError(absl::StrCat(
      "it waited in vain for ", what,
      ". Ranks on several machines need --open-mesh, and --master-addr unless they share --out."));
}

}  // namespace

absl::StatusOr<Meeting> Meet(const Order& order) {
  const internal::LaunchPlace& place = order.place();
  const std::string& named = place.master_host();
  const std::optional<std::string> master = NumericHost(named.empty() ? kLoopback : named);
  if (!master) {
    return absl::InvalidArgumentError("the master's address, " + Quoted(named) +
                                      ", is not known here. Give --master-addr.");
  }
  // A store that the launcher serves may be on another machine, even when all our ranks are on this
  // one.
  const bool all_here =
      place.local_size() == place.size() && (named.empty() || place.store_is_served());
  const bool local = all_here || (IsLoopback(*master) && !SpansMachines(order) &&
                                  (!order.open_mesh() || IsLoopback(named)));
  if (!local && !order.open_mesh()) {
    return absl::InvalidArgumentError(
        "ranks on several machines listen beyond loopback, where anyone can read or alter their "
        "tensors. Add --open-mesh if you trust the network.");
  }
  Meeting meeting{.master = {*master, static_cast<int>(place.master_port())}};
  const bool hosting = place.rank() == 0 && !place.store_is_served();
  if (!hosting) RETURN_IF_ERROR(Visit(order, meeting));
  if (!order.config().advertise().empty()) {
    const Descriptor own = Listen({order.config().advertise(), 0});
    if (!own.valid()) {
      return absl::InvalidArgumentError("--advertise: " + Quoted(order.config().advertise()) +
                                        " is not an address of this machine.");
    }
    meeting.host = LocalEnd(own).host;
  } else if (local) {
    meeting.host = kLoopback;
  } else {
    meeting.host =
        Outward(hosting && named.empty() ? NumericHost(HostName()) : HostFacing(meeting.master));
  }
  if (hosting) RETURN_IF_ERROR(Host(order, local, meeting));
  return meeting;
}

}  // namespace regatta
