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

// The host's end of a script's calls. Unavailable means that the script has hung up.
class ScriptLink {
 public:
  // An answer, and the raw bytes that follow it.
  struct Reply {
    internal::Answer answer;
    std::vector<std::string_view> raw = {};
  };
  // Serves a call that comes within a request. Nothing for one that does not belong there.
  using Nested = std::function<absl::StatusOr<std::optional<Reply>>(const internal::Call&)>;

  // `watch` is called several times a second during a wait, and its error ends that. It is told
  // whether any bytes have moved since the last time.
  ScriptLink(int socket, std::function<absl::Status(bool moved)> watch)
      : socket_(socket), watch_(std::move(watch)) {}

  absl::StatusOr<internal::Call> Receive();
  // The raw bytes that follow a call.
  absl::Status Read(std::span<char> out);
  absl::Status Send(internal::Answer answer, std::vector<std::string_view> raw = {});

  // Decides the call `poll`, which may come within any request. Its error ends the script's wait.
  void OnPoll(std::function<absl::Status()> keep_waiting) {
    keep_waiting_ = std::move(keep_waiting);
  }
  // Answers the call `count_steps`, which may too, as the body of a loop runs within a request.
  void OnCountSteps(std::function<uint64_t(const internal::Declaration&)> count) {
    count_steps_ = std::move(count);
  }
  // Sends a request, and serves the script's calls until it replies. An error of `nested` is told
  // to the script as `dropped`, and is the result once it has replied. Unavailable: its group has
  // failed. Aborted: the link is `broken`, or the script has `walked_away`.
  absl::StatusOr<internal::Done> Ask(internal::Request request, const Nested& nested = nullptr,
                                     std::vector<std::string_view> raw = {});
  // The raw bytes that follow its reply. Errors are as for Ask.
  absl::Status ReadReply(std::span<char> out) { return Break(Read(out)); }

  // An error becomes the result of every later call, and gives Aborted.
  absl::Status Break(const absl::Status& status);
  const absl::Status& broken() const { return broken_; }
  // It has left a request without a reply, as after an exception. Receive gives the call that it
  // made instead, and until then nothing is sent.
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
