#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "engine/hub/tensors.h"

namespace regatta {

// A task's work so far, on the worker's own disk, so that a restart of the trainer, the worker or
// the coordinator costs moments rather than the round. It is only ever a short cut: without it, the
// task starts again and gives the same bytes.
class SnapshotFile {
 public:
  // For the job's log.
  static constexpr const char* kRestored = "going on from this worker's snapshot of the task";

  // `key` is equal only for tasks that take the same steps. `bytes` is about the size of one
  // snapshot, and `share` is the part of the time that snapshots may take.
  SnapshotFile(Path path, std::string key, uint64_t bytes, double share = 0.02);

  // The stored tensors, if they are intact and have this key.
  std::optional<HostTensors> Load() const;
  bool Due() const;
  // `began` is when the caller began to gather the tensors. An error is a line for the job's log,
  // and after one no further snapshot is due.
  absl::Status Save(const Layout& layout, const ChunkSource& source, absl::Time began);

 private:
  absl::Status Write(const Layout& layout, const ChunkSource& source) const;
  void Schedule(absl::Duration cost);

  Path path_;
  std::string key_;
  double share_;
  absl::Time due_;
};

}  // namespace regatta
