#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "common/base/time.h"
#include "worker/native/data/fetch.h"

namespace regatta {

// Whether an HTTP status says that the server is busy or unwell, and may soon be back.
bool IsPassingRefusal(int64_t code);

// Decides whether a request to the hub is worth repeating, and waits until it is.
class Retries {
 public:
  // Unless `wanted`, nothing is repeated. `tick` is called at least once a second during a wait.
  Retries(bool wanted, std::function<void()> tick) : wanted_(wanted), tick_(std::move(tick)) {}

  // Is given each outcome of the request. Returns true, after a pause, if the request should be
  // sent again.
  bool Await(const absl::StatusOr<HttpReply>& outcome);
  // Notes that the last try brought more of the file than any before, so earlier failures no longer
  // count.
  void NoteProgress();

 private:
  bool wanted_;
  std::function<void()> tick_;
  int failures_ = 0;
  bool answered_ = false;
  Backoff backoff_{absl::Seconds(1), absl::Seconds(8)};
};

}  // namespace regatta
