#include "worker/host/script_link.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>

#include "common/base/status_macros.h"

namespace regatta {
namespace {

constexpr int kWatchMilliseconds = 100;
// Room for the labels of 100 million samples.
constexpr uint32_t kMaxCallBytes = 512 << 20;

absl::Status HungUp() { return absl::UnavailableError("the script has hung up."); }

}  // namespace

absl::Status ScriptLink::Await(short event) {
  pollfd wanted{.fd = socket_, .events = event, .revents = 0};
  while (poll(&wanted, 1, kWatchMilliseconds) <= 0)
    RETURN_IF_ERROR(watch_(std::exchange(moved_, false)));
  moved_ = true;
  return absl::OkStatus();
}

absl::Status ScriptLink::Read(std::span<char> out) {
  while (!out.empty()) {
    const ssize_t got = recv(socket_, out.data(), out.size(), MSG_DONTWAIT);
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR)) return HungUp();
    if (got < 0) RETURN_IF_ERROR(Await(POLLIN));
    if (got > 0) out = out.subspan(got);
    moved_ |= got > 0;
  }
  return absl::OkStatus();
}

absl::StatusOr<internal::Call> ScriptLink::Receive() {
  RETURN_IF_ERROR(broken_);
  if (stray_ != nullptr) return *std::exchange(stray_, nullptr);
  uint32_t length = 0;
  RETURN_IF_ERROR(Read({reinterpret_cast<char*>(&length), sizeof length}));
  absl::Status garbled = absl::DataLossError(
      "the script's socket has had bytes that are no call. Use `run` from one thread, and leave "
      "descriptors alone that the script has not opened.");
  if (length > kMaxCallBytes) return garbled;
  std::string bytes(length, '\0');
  RETURN_IF_ERROR(Read(bytes));
  internal::Call call;
  if (!call.ParseFromString(bytes) || call.kind_case() == internal::Call::KIND_NOT_SET)
    return garbled;
  return call;
}

absl::Status ScriptLink::Send(internal::Answer answer, std::vector<std::string_view> raw) {
  if (!broken_.ok() || walked_away()) return broken_;
  for (const std::string_view bytes : raw) answer.set_raw_bytes(answer.raw_bytes() + bytes.size());
  const auto length = static_cast<uint32_t>(answer.ByteSizeLong());
  std::string head(reinterpret_cast<const char*>(&length), sizeof length);
  answer.AppendToString(&head);
  raw.insert(raw.begin(), head);
  std::vector<iovec> parts;
  for (const std::string_view bytes : raw) {
    if (!bytes.empty()) parts.push_back({const_cast<char*>(bytes.data()), bytes.size()});
  }
  for (std::span<iovec> rest = parts; !rest.empty();) {
    msghdr message{};
    message.msg_iov = rest.data();
    message.msg_iovlen = std::min<size_t>(rest.size(), IOV_MAX);
    const ssize_t sent = sendmsg(socket_, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) return HungUp();
    if (sent < 0) RETURN_IF_ERROR(Await(POLLOUT));
    for (size_t left = std::max<ssize_t>(sent, 0); left > 0;) {
      const size_t taken = std::min(left, rest[0].iov_len);
      rest[0] = {static_cast<char*>(rest[0].iov_base) + taken, rest[0].iov_len - taken};
      left -= taken;
      if (rest[0].iov_len == 0) rest = rest.subspan(1);
    }
  }
  return absl::OkStatus();
}

absl::Status ScriptLink::Break(const absl::Status& status) {
  broken_.Update(status);
  return broken_.ok() && !walked_away() ? absl::OkStatus()
                                        : absl::AbortedError("the script has left its loop.");
}

absl::StatusOr<internal::Done> ScriptLink::Ask(internal::Request request, const Nested& nested,
                                               std::vector<std::string_view> raw) {
  Reply next{{}, std::move(raw)};
  *next.answer.mutable_request() = std::move(request);
  for (absl::Status interruption;;) {
    RETURN_IF_ERROR(Break(Send(std::move(next.answer), std::move(next.raw))));
    absl::StatusOr<internal::Call> call = Receive();
    RETURN_IF_ERROR(Break(call.status()));
    if (call->has_done()) {
      RETURN_IF_ERROR(interruption);
      if (call->done().group_error().empty()) return std::move(*call->mutable_done());
      return absl::UnavailableError(call->done().group_error());
    }
    absl::StatusOr<std::optional<Reply>> served = std::nullopt;
    if (call->has_poll()) {
      served = Reply();
      if (keep_waiting_) interruption.Update(keep_waiting_());
    } else if (call->has_count_steps() && count_steps_) {
      Reply counted;
      counted.answer.set_steps(count_steps_(call->count_steps()));
      served = std::move(counted);
    } else if (nested) {
      served = nested(*call);
    }
    if (served.ok() && !served->has_value())
      stray_ = std::make_unique<internal::Call>(*std::move(call));
    interruption.Update(served.status());
    next = std::move(served).value_or(std::nullopt).value_or(Reply());
    next.answer.set_dropped(!interruption.ok());
  }
}

}  // namespace regatta
