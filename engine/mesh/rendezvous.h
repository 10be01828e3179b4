#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace regatta {

// The key-value store through which one process group forms. Get waits for its key. Set and Get are
// called from one thread at a time.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  virtual absl::Status Set(const std::string& key, const std::string& value) = 0;
  virtual absl::StatusOr<std::string> Get(const std::string& key) = 0;
  // The group has been abandoned.
  virtual void Cancel() = 0;
};

}  // namespace regatta
