#include "engine/hub/snapshot_file.h"

#include <fcntl.h>

#include <algorithm>
#include <cstdio>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/time.h"

namespace regatta {
namespace {

// A snapshot is assumed to cost at least this.
constexpr absl::Duration kLeastCost = absl::Milliseconds(5);
// For the cost of the first snapshot, before any has been timed.
constexpr double kAssumedBytesPerSecond = 1e9;
// The first tensor of a snapshot, which holds the task's key.
constexpr const char* kKeyTensor = "task/key";

}  // namespace

SnapshotFile::SnapshotFile(Path path, std::string key, uint64_t bytes, double share)
    : path_(std::move(path)), key_(std::move(key)), share_(share) {
  Schedule(absl::Seconds(static_cast<double>(bytes) / kAssumedBytesPerSecond));
}

void SnapshotFile::Schedule(absl::Duration cost) {
  due_ = MonotonicNow() + std::max(kLeastCost, cost) / share_;
}

bool SnapshotFile::Due() const { return MonotonicNow() >= due_; }

std::optional<HostTensors> SnapshotFile::Load() const {
  absl::StatusOr<TensorReader> file = TensorReader::OpenStored(path_);
  std::string key(key_.size(), '\0');
  HostTensors stored;
  if (!file.ok() || file->layout()[0].Bytes() != key.size() || !file->Read(0, key).ok() ||
      key != key_ || !stored.Read(*file).ok()) {
    return std::nullopt;
  }
  stored.layout.erase(stored.layout.begin());
  stored.values.erase(stored.values.begin());
  return stored;
}

absl::Status SnapshotFile::Write(const Layout& layout, const ChunkSource& source) const {
  TensorViews all;
  all.AddBytes(kKeyTensor, v1::TENSOR_ROLE_PARAMETER, key_);
  all.layout.insert(all.layout.end(), layout.begin(), layout.end());
  const auto read = [&](size_t tensor, uint64_t offset, std::span<char> out) {
    return tensor == 0 ? all.Source()(0, offset, out) : source(tensor - 1, offset, out);
  };
  RETURN_IF_ERROR(MakePrivateFolders(path_.parent_path()));
  const ScratchPath fresh(path_.string() + ".new");
  RETURN_IF_ERROR(WriteTensors(all.layout, read, fresh.path()).status());
  // Renaming over a file makes ext4 write it out, and removing the old file first would leave no
  // snapshot after a kill. With an exchange of the two names, most snapshots never leave memory. A
  // plain rename is still needed for the first snapshot, and on NFS, which cannot exchange names.
  if (renameat2(AT_FDCWD, fresh.path().c_str(), AT_FDCWD, path_.c_str(), RENAME_EXCHANGE) == 0)
    return absl::OkStatus();
  return Rename(fresh.path(), path_);
}

absl::Status SnapshotFile::Save(const Layout& layout, const ChunkSource& source, absl::Time began) {
  const absl::Status written = Write(layout, source);
  Schedule(written.ok() ? MonotonicNow() - began : absl::InfiniteDuration());
  return Prefixed("no snapshot, so a restart would repeat this task", written);
}

}  // namespace regatta
