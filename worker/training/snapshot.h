#pragma once

#include <string>

#include "absl/time/time.h"
#include "common/base/file.h"
#include "worker/models/model.h"

namespace regatta {

// A task's work so far, on the worker's own disk, so that a restart of the trainer, the worker or
// the coordinator costs moments rather than the round. It is only ever a short cut: without it, the
// task starts again and gives the same bytes.
class Snapshot {
 public:
  // `key` is equal only for tasks that take the same steps. `live` is all that those steps change.
  Snapshot(Path path, const std::string& key, State live);

  // Writes the stored values to the live tensors, if they are intact and have this key.
  void Restore();
  // Saves if the last time is long enough ago, which keeps the cost to about 2% of the time.
  void SaveIfDue();

 private:
  absl::Status Save() const;
  absl::Status Load();

  Path path_;
  // The first tensor holds the key.
  State live_;
  absl::Time due_;
};

}  // namespace regatta
