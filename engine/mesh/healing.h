// The two ends of peer.proto.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/tensor/stream.h"
#include "engine/mesh/rendezvous.h"

namespace regatta {

// A replica's committed state.
struct Remedy {
  std::string course;
  Layout layout;
  // By tensor. `owner` keeps them alive.
  std::vector<std::span<char>> bytes;
  std::shared_ptr<const void> owner;
};

// Where the two ends meet.
struct Appointment {
  std::shared_ptr<Rendezvous> rendezvous;
  std::string key;
};

// Serves a remedy in the background. Once it is destroyed nothing reads the tensors, so no peer
// gets a mixture of two versions.
class HealingSource {
 public:
  // `host` is numeric. Unavailable if it cannot listen there.
  static absl::StatusOr<std::unique_ptr<HealingSource>> Open(const std::string& host, Remedy remedy,
                                                             Appointment appointment);
  virtual ~HealingSource() = default;
};

// Fills the bytes of `into`, which has the layout to expect, and its course. It calls
// `keep_waiting` every few milliseconds, and gives up with its error. FailedPrecondition if the
// source has another layout. Unavailable if anything else goes wrong, or nothing arrives for
// `patience`.
absl::Status ReceiveRemedy(const Appointment& appointment, absl::Duration patience,
                           const std::function<absl::Status()>& keep_waiting, Remedy& into);

}  // namespace regatta
