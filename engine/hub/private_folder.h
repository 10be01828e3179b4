#pragma once

#include <span>

#include "common/base/file.h"
#include "engine/hub/tensors.h"

namespace regatta {

// One client's or shard's private states of one job, each in a file that is named after its digest
// and round. The coordinator commits a state's name together with the round, and tells the worker
// which to use, so the two agree whoever crashes, and a rollback takes the private state back too.
//
// Invariant: a state is synced to the disk before its name is given out.
class PrivateFolder {
 public:
  explicit PrivateFolder(Path folder) : folder_(std::move(folder)) {}

  const Path& path() const { return folder_; }
  // A new name in the folder for a temporary file or folder. If that is left behind, KeepOnly
  // removes it.
  absl::StatusOr<Path> NewScratch() const;

  absl::StatusOr<uint32_t> Save(const Layout& layout, const ChunkSource& source,
                                uint64_t round) const;
  // DataLoss if it is missing or damaged.
  absl::StatusOr<TensorReader> Open(uint32_t name) const;
  bool IsIntact(uint32_t name) const;
  // Removes the states up to that round, except `names`. Later states stay, since the caller may be
  // a worker that was frozen, and has been superseded.
  void KeepOnly(std::span<const uint32_t> names, uint64_t up_to_round) const;

 private:
  // Makes the folder, which only its owner may read.
  absl::Status Prepare() const;

  Path folder_;
};

}  // namespace regatta
