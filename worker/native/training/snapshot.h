#pragma once

#include <string>

#include "engine/hub/snapshot_file.h"
#include "worker/native/models/model.h"

namespace regatta {

// A SnapshotFile of a learner's tensors.
class Snapshot {
 public:
  // `live` is all that the task's steps change.
  Snapshot(Path path, std::string key, State live);

  // Writes the stored values to the live tensors, if there are any for this key.
  void Restore();
  void SaveIfDue();

 private:
  State live_;
  SnapshotFile file_;
};

}  // namespace regatta
