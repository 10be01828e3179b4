#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "regatta/internal/host.pb.h"

namespace regatta {

// The host's end of the socket on which a script makes its calls. Unavailable means that the script
// has hung up.
class ScriptLink {
 public:
  // An answer, and the raw bytes that follow it.
  struct Reply {
    internal::Answer answer;
    std::vector<std::string_view> raw = {};
  };
  // Serves a call that the script makes before it replies to a request. Returns nothing for a call
  // that does not belong there.
  using Nested = std::function<absl::StatusOr<std::optional<Reply>>(const internal::Call&)>;

  // `watch` is called several times a second during a wait, and an error from it ends the wait. Its
  // argument says whether any bytes have moved since its last call.
  ScriptLink(int socket, std::function<absl::Status(bool moved)> watch)
      : socket_(socket), watch_(std::move(watch)) {}

  absl::StatusOr<internal::Call> Receive();
  // Reads the raw bytes that follow a call.
  absl::Status Read(std::span<char> out);
  absl::Status Send(internal::Answer answer, std::vector<std::string_view> raw = {});

  // Sets what answers the call `poll`, which may come within any request. An error from
  // `keep_waiting` ends the script's wait.
  void OnPoll(std::function<absl::Status()> keep_waiting) {
    keep_waiting_ = std::move(keep_waiting);
  }
  // Sets what answers the call `count_steps`. That call too may come within any request, as the
  // body of the script's loop runs within one.
  void OnCountSteps(std::function<uint64_t(const internal::Declaration&)> count) {
    count_steps_ = std::move(count);
  }
  // Sends a request, and serves the script's calls until it replies. If `nested` fails, the script
  // is told `dropped`, and Ask returns that error once the script has replied. Unavailable: the
  // script's process group has failed. Aborted: the link is `broken`, or the script has
  // `walked_away`.
  absl::StatusOr<internal::Done> Ask(internal::Request request, const Nested& nested = nullptr,
                                     std::vector<std::string_view> raw = {});
  // Reads the raw bytes that follow the script's reply. Errors are as for Ask.
  absl::Status ReadReply(std::span<char> out) { return Break(Read(out)); }

  // If `status` is an error, breaks the link, so that every later call fails. Returns Aborted if
  // the link is broken or the script has walked away.
  absl::Status Break(const absl::Status& status);
  const absl::Status& broken() const { return broken_; }
  // Whether the script has left a request without a reply, as after an exception. Receive then
  // gives the call that the script made instead, and until then nothing is sent.
  bool walked_away() const { return stray_ != nullptr; }

 private:
  absl::Status Await(short event);

  int socket_;
  std::function<absl::Status(bool moved)> watch_;
  std::function<absl::Status()> keep_waiting_;
  std::function<uint64_t(const internal::Declaration&)> count_steps_;
  bool moved_ = false;
  absl::Status broken_;
  std::unique_ptr<internal::Call> stray_;
};

}  // namespace regatta
