#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "engine/mesh/rendezvous.h"

namespace regatta {

// The key-value store of a launch, which a caller lends the engine: c10d's TCPStore.
class LaunchStore {
 public:
  virtual ~LaunchStore() = default;

  virtual absl::Status Set(const std::string& key, const std::string& value) = 0;
  // Nothing if the key has no value. With `wait`, it waits for a value instead.
  virtual absl::StatusOr<std::optional<std::string>> Get(const std::string& key, bool wait) = 0;
};

// A rendezvous for the ranks of one launch. Rank 0 returns once all the others have come, or fails
// after `timeout`. A wait cannot be cancelled.
//
// Anyone who reaches the store can write to it. So every value is signed with `secret`, and no
// value is believed without that signature.
absl::StatusOr<std::shared_ptr<Rendezvous>> OpenSignedRendezvous(std::unique_ptr<LaunchStore> store,
                                                                 int rank, int size,
                                                                 absl::Duration timeout,
                                                                 std::string secret);

}  // namespace regatta
