#pragma once

#include <functional>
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
  // `watch` is called several times a second during a wait, and its error ends that. It is told
  // whether any bytes have moved since the last time.
  ScriptLink(int socket, std::function<absl::Status(bool moved)> watch)
      : socket_(socket), watch_(std::move(watch)) {}

  absl::StatusOr<internal::Call> Receive();
  // The raw bytes that follow a call.
  absl::Status Read(std::span<char> out);
  absl::Status Send(const internal::Answer& answer, std::vector<std::string_view> raw = {});

 private:
  absl::Status Await(short event);

  int socket_;
  std::function<absl::Status(bool moved)> watch_;
  bool moved_ = false;
};

}  // namespace regatta
