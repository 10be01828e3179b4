#include "worker/training/snapshot.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <iostream>

#include "common/base/status_macros.h"
#include "common/base/time.h"
#include "worker/training/bundle.h"
#include "worker/training/state.h"

namespace regatta {
namespace {

constexpr absl::Duration kShortestPeriod = absl::Milliseconds(250);
constexpr int kPeriodOverCost = 50;
// For the cost of the first snapshot, before any has been timed.
constexpr double kAssumedBytesPerSecond = 1e9;

}  // namespace

Snapshot::Snapshot(Path path, const std::string& key, State live)
    : path_(std::move(path)), live_(std::move(live)) {
  live_.insert(live_.begin(), {"task/key", at::empty({std::ssize(key)}, at::kByte)});
  std::ranges::copy(key, BytesOf(live_[0]).begin());
  const auto bytes = static_cast<double>(TotalBytes(LayoutOf(live_)));
  due_ = MonotonicNow() +
         std::max(kShortestPeriod, kPeriodOverCost * absl::Seconds(bytes / kAssumedBytesPerSecond));
}

absl::Status Snapshot::Load() {
  ASSIGN_OR_RETURN(TensorReader reader, TensorReader::OpenStored(path_));
  RETURN_IF_ERROR(CheckSameLayout(LayoutOf(live_), reader.layout()));
  const State stored = AllocateOnHost(reader.layout());
  for (size_t i = 0; i < stored.size(); ++i) {
    RETURN_IF_ERROR(reader.Read(i, BytesOf(stored[i])).status());
    if (i == 0 && !stored[0].value.equal(live_[0].value))
      return absl::NotFoundError("another task's");
  }
  return LoadState(BundleOf(stored), live_);
}

void Snapshot::Restore() {
  if (Load().ok()) std::cerr << "going on from this worker's snapshot of the task\n";
}

absl::Status Snapshot::Save() const {
  RETURN_IF_ERROR(MakePrivateFolders(path_.parent_path()));
  const ScratchPath fresh(path_.string() + ".new");
  RETURN_IF_ERROR(WriteState(live_, fresh.path()).status());
  // Renaming over a file makes ext4 write it out. This way, most snapshots never leave memory.
  Discard(path_);
  return Rename(fresh.path(), path_);
}

void Snapshot::SaveIfDue() {
  const absl::Time start = MonotonicNow();
  if (start < due_) return;
  const absl::Status saved = Save();
  const absl::Time end = MonotonicNow();
  due_ = end + std::max(kShortestPeriod, kPeriodOverCost * (end - start));
  if (saved.ok()) return;
  due_ = absl::InfiniteFuture();
  std::cerr << "no snapshot, so a restart would repeat this task: " << saved.message() << '\n';
}

}  // namespace regatta
